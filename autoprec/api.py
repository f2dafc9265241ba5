"""The commands, as functions. Each takes its command's options as keyword arguments."""

import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from autoprec.core.errors import AutoprecError, OutOfTime
from autoprec.core.files import shown
from autoprec.core.records import validate
from autoprec.hardware.catalogue import find_gpu
from autoprec.hardware.devices import Hardware
from autoprec.jobs import notebook
from autoprec.jobs.options import EstimateOptions, Method, Options, Permits
from autoprec.jobs.progress import Progress
from autoprec.jobs.results import (
    BaselineCheck,
    CheckResult,
    DiagnoseResult,
    EstimateResult,
    JobResult,
    SuiteResult,
    TuneResult,
    worst_status,
)
from autoprec.jobs.script import Script
from autoprec.jobs.suite import REPORTS, BrokenJob, SuiteJob, is_yaml, load_suite
from autoprec.jobs.workload import Workload
from autoprec.process.forking import warm_up
from autoprec.reporting.display import ProgressDisplay, in_notebook
from autoprec.reporting.estimates import estimate_text
from autoprec.reporting.text import check_text, diagnose_text, suite_text, tune_text

if TYPE_CHECKING:
    import torch

PathLike = str | os.PathLike[str]
Item = TypeVar("Item")
Answer = TypeVar("Answer")

_ENTRIES_AT_ONCE_ON_A_CLUSTER = 16


def tune(
    model: PathLike | Workload | Sequence[PathLike],
    *,
    target: str | None = None,
    precision: str | Sequence[str] | None = None,
    objective: Literal["speed", "memory"] | None = None,
    compile: bool | None = None,
    tolerance: float | str | None = None,
    maximize: str | Sequence[str] | None = None,
    minimize: str | Sequence[str] | None = None,
    metric_tolerance: float | str | None = None,
    pin: str | Sequence[str] | None = None,
    steps: int | None = None,
    val_batches: int | None = None,
    trial_batch: int | None = None,
    seed: int | None = None,
    trials: int | None = None,
    clip_norm: float | None = None,
    accumulate: int | None = None,
    checkpoint: PathLike | None = None,
    out: PathLike | None = None,
    device: "str | torch.device | None" = None,
    allow_network: str | Sequence[str] | None = None,
    keep: PathLike | Sequence[PathLike] | None = None,
    budget: float | str | None = None,
    hang_timeout: float | str | None = None,
    workers: int | None = None,
    cluster: str | None = None,
    progress: bool = True,
    **other: object,
) -> TuneResult | SuiteResult:
    """Find the fastest recipe that trains as fp32 does, and save its baseline.

    An option left at None takes a suite's value, or else the default given here.

    Args:
        model: A script's command as a list of words, a model file, a suite, or a `Workload`.
        target: Answer for this GPU, such as "t4", with emulated arithmetic and estimated speed.
        precision: The modes to choose among. Default: all.
        objective: What "best" means. Default: "speed".
        compile: Try `torch.compile` too. Default: only where your code compiles.
        tolerance: The allowed gap to fp32, as a share of what fp32 learns. Default: 0.01.
        maximize: Names of metrics that a script prints or logs, to hold against fp32's.
        minimize: The same, for those where lower is better.
        metric_tolerance: The allowed drop in `evaluate`. For a script's metric, a share of its
            value. Default: 0.01.
        pin: Knobs that must not change, such as "lr".
        steps: Optimizer steps in a trial. Default: 60.
        val_batches: Batches in a validation. Default: 16.
        trial_batch: The samples of each batch that trials take. Default: all, unless a CPU would
            be slow to stand in for the target.
        seed: Default: 0.
        trials: Explore this many Optuna trials, even if an early one passes.
        clip_norm: The gradient clipping that your training already does.
        accumulate: Batches per optimizer step in your training. Default: 1.
        checkpoint: A file to start training from.
        out: The folder to write to. Default: `reports/<model>-<device>/`.
        device: The real device to run on. Default: the best one present.
        allow_network: Hosts that trials may talk to freely, each as "HOST" or "HOST:PORT".
        keep: Paths under which what trials write is kept, such as a data set's cache.
        budget: A wall-clock limit, in seconds or such as "10m".
        hang_timeout: A trial that makes no progress for this long has hung. Default: "10m".
        workers: How many trials to run side by side. Default: 1.
        cluster: The address of a Dask scheduler to run them on.
        progress: Whether to show progress on stderr.

    Returns:
        An object whose attributes are the keys of `--json`, such as `status` and `recipe`. A
        suite's has one of those for each of its `jobs`.

    Raises:
        AutoprecError: For bad input, an unknown option included.

    Example:
        >>> result = autoprec.tune("model.py", target="t4", precision="fp16-mixed")
        >>> result.status, str(result.recipe.precision)
        ('recommended', 'fp16-mixed')
    """
    parsed = _options(_given(locals()))
    source = _source(model)
    if isinstance(source, Path) and is_yaml(source):
        jobs = load_suite(source, {name: getattr(parsed, name) for name in parsed.model_fields_set})
        clustered = any(isinstance(job, SuiteJob) and job.options.cluster for job in jobs)
        results = _each(_tune_job, jobs, lambda job: job.name, progress, side_by_side=clustered)
        suite = SuiteResult(status=worst_status(results), jobs=tuple(results))
        return _inline(suite, suite_text)
    with _display(source.name, progress) as display:
        result = _tune(source, parsed, display)
    return _inline(result, tune_text)


def check(
    *baselines: PathLike,
    strict: bool = False,
    update: bool = False,
    adopt: PathLike | None = None,
    workload: Workload | None = None,
    device: "str | torch.device | None" = None,
    allow_network: str | Sequence[str] | None = None,
    keep: PathLike | Sequence[PathLike] | None = None,
    budget: float | str | None = None,
    hang_timeout: float | str | None = None,
    workers: int | None = None,
    cluster: str | None = None,
    progress: bool = True,
    **other: object,
) -> CheckResult:
    """Re-run saved baselines on today's code.

    Args:
        baselines: Baselines, their folders, or suites. Default: all under `reports/`.
        strict: Fail on whatever could not be checked.
        update: Re-record the evidence of each recipe that still passes.
        adopt: The file of a run's repairs. They are checked, and then added to the baseline.
        workload: Stands in for the model file, for a baseline that was tuned from Python.
        device, allow_network, keep, budget, hang_timeout, workers, cluster, progress: As for
            `tune`. Its other options come from the baseline.

    Returns:
        An object whose attributes are the keys of `--json`, such as `status` and `checks`.

    Raises:
        AutoprecError: For bad input, or if there is no baseline to check.

    Example:
        >>> autoprec.check("reports/model-t4", strict=True).status
        'passed'
    """
    given = _given(locals())
    if fixed := sorted(other.keys() & {*Method.model_fields, "out"}):
        raise AutoprecError(f"check takes {fixed[0]} from the baseline; tune again to change it")
    if wrong := [path for path in baselines if not isinstance(path, str | os.PathLike)]:
        raise AutoprecError(f"expected each baseline's path, not a {type(wrong[0]).__name__}")
    parsed = _options(given)
    from autoprec.jobs.baseline import load_recipe
    from autoprec.regression.finding import find_baselines

    found = find_baselines([Path(path) for path in baselines])
    repairs = load_recipe(adopt) if adopt else None
    if repairs and len(found) != 1:
        raise AutoprecError("name the one baseline that is to adopt these repairs")

    def check_one(entry: Path | BrokenJob, display: Progress) -> BaselineCheck:
        if isinstance(entry, BrokenJob):
            return BaselineCheck(baseline=entry.name, status="error", error=entry.error)
        warm_up()
        from autoprec.regression.check import check_baseline

        unset = (name for name in Permits.model_fields if not getattr(parsed, name))
        options = parsed.replace(**{name: getattr(found[entry], name) for name in unset})
        try:
            return check_baseline(
                entry,
                options,
                display,
                strict=strict,
                update=update or bool(repairs),
                repairs=repairs,
                workload=workload,
            )
        except AutoprecError as error:
            return BaselineCheck(baseline=shown(entry), status="error", error=str(error))

    def title(entry: Path | BrokenJob) -> str:
        return entry.resolve().parent.name if isinstance(entry, Path) else entry.name

    results = _each(check_one, list(found), title, progress, side_by_side=bool(parsed.cluster))
    if len(results) == 1 and results[0].error:
        raise AutoprecError(results[0].error)
    result = CheckResult(
        status=worst_status(results),
        checks=tuple(row for one in results for row in one.checks),
        findings=tuple(finding for one in results for finding in one.findings),
        baselines=tuple(results),
        training_steps=sum(one.training_steps for one in results),
    )
    return _inline(result, check_text)


def diagnose(
    model: PathLike | Workload | Sequence[PathLike],
    *,
    scan: bool = False,
    replay: PathLike | None = None,
    target: str | None = None,
    precision: str | Sequence[str] | None = None,
    tolerance: float | str | None = None,
    maximize: str | Sequence[str] | None = None,
    minimize: str | Sequence[str] | None = None,
    metric_tolerance: float | str | None = None,
    pin: str | Sequence[str] | None = None,
    steps: int | None = None,
    val_batches: int | None = None,
    trial_batch: int | None = None,
    seed: int | None = None,
    clip_norm: float | None = None,
    accumulate: int | None = None,
    checkpoint: PathLike | None = None,
    device: "str | torch.device | None" = None,
    allow_network: str | Sequence[str] | None = None,
    keep: PathLike | Sequence[PathLike] | None = None,
    budget: float | str | None = None,
    hang_timeout: float | str | None = None,
    workers: int | None = None,
    cluster: str | None = None,
    progress: bool = True,
    **other: object,
) -> DiagnoseResult:
    """Say where and why one precision goes wrong, with a fix that has been tested.

    Args:
        model: A script's command as a list of words, a model file, or a `Workload`.
        precision: The one mode to examine. Required, unless `replay` is given.
        scan: Instead of training, list the batches of the whole data set nearest to overflow.
        replay: Instead of training, explain this step that the guard saved.

    The other arguments are those of `tune`.

    Returns:
        An object whose attributes are the keys of `--json`, such as `findings` and `fix`.

    Raises:
        AutoprecError: For bad input.

    Example:
        >>> result = autoprec.diagnose("model.py", target="t4", precision="fp16-mixed")
        >>> result.status, result.findings
        ('healthy', ())
    """
    parsed = _options(_given(locals()))
    source = _source(model)
    if (scan or replay) and not isinstance(source, Script):  # any sample may be the one
        parsed = parsed.replace(trial_batch=parsed.trial_batch or sys.maxsize)
    with _display(source.name, progress) as display:
        warm_up()
        from autoprec.search.diagnose import diagnose

        result = diagnose(
            source, parsed, display, scan=scan, replay=Path(replay) if replay else None
        )
    return _inline(result, diagnose_text)


def estimate(
    model: PathLike | Workload | Sequence[PathLike],
    *,
    target: str | Sequence[str] | None = None,
    precision: str | Sequence[str] | None = None,
    batch_size: int | None = None,
    compile: bool = False,
    total_steps: int | None = None,
    price: float | None = None,
    allow_network: str | Sequence[str] | None = None,
    keep: PathLike | Sequence[PathLike] | None = None,
    progress: bool = True,
    **other: object,
) -> EstimateResult:
    """Estimate a step's speed and memory on GPUs that you do not have, with no training.

    Args:
        model: A script's command as a list of words, a model file, or a `Workload`.
        target: The GPUs, such as "t4". Default: all in the catalogue.
        precision: The modes. Default: all.
        batch_size: Default: that of your data.
        compile: Under `torch.compile`. Default: only where your code compiles.
        total_steps: Adds the hours that this many optimizer steps take.
        price: Of one GPU-hour. Adds their cost.
        allow_network, keep, progress: As for `tune`.

    Returns:
        An object whose attributes are the keys of `--json`, such as `estimates`.

    Raises:
        AutoprecError: For bad input, or if your own code fails.

    Example:
        >>> result = autoprec.estimate("model.py", target=["t4", "a100"], precision="fp16-mixed")
        >>> [(one.target, one.fits) for one in result.estimates]
        [('t4', True), ('a100', True)]
    """
    given = {"target": target, "precision": precision, "batch_size": batch_size, "compile": compile}
    rest = {"total_steps": total_steps, "price": price}
    permits = {"allow_network": allow_network, "keep": keep}
    options, source = validate(EstimateOptions, given | rest | permits | other), _source(model)
    if isinstance(source, Path) and is_yaml(source):
        raise AutoprecError(f"estimate takes a model file or a command, and not {shown(source)}")
    with _display(source.name, progress) as display:
        warm_up()
        from autoprec.cost.estimate import estimate

        result = estimate(source, options, display)
    return _inline(result, estimate_text)


def probe(*, target: str | None = None, device: "str | torch.device | None" = None) -> Hardware:
    """Say which precisions this machine, or a GPU from the catalogue, supports.

    Args:
        target: A GPU's name, such as "t4".
        device: A real device. Default: the best one present.

    Returns:
        An object whose attributes are the keys of `--json`, such as `name` and `precisions`.

    Example:
        >>> autoprec.probe(target="t4").precisions["bf16-mixed"]
        'unaccelerated'
    """
    if target is not None:
        if device is not None:
            raise AutoprecError("give a --target or a --device, not both")
        return find_gpu(target).describe()
    warm_up()
    from autoprec.process.pool import probe_machine

    return probe_machine(_options({"device": device}).device)


def _tune(
    source: Path | Workload | Script,
    options: Options,
    display: Progress,
    name: str | None = None,
    reports: Path = REPORTS,
) -> TuneResult:
    warm_up()  # the workers' import of torch overlaps with this process's
    from autoprec.reporting.html import report_html
    from autoprec.search.tune import tune

    return tune(source, options, display, report_html, name=name, reports=reports)


def _tune_job(job: SuiteJob | BrokenJob, display: Progress) -> JobResult:
    if isinstance(job, BrokenJob):
        return JobResult(name=job.name, status="error", error=job.error)
    try:
        result = _tune(job.model, job.options, display, job.name, job.reports)
    except AutoprecError as error:
        return JobResult(name=job.name, status="error", error=str(error))
    except OutOfTime as error:
        return JobResult(name=job.name, status="inconclusive", error=str(error))
    return JobResult(name=job.name, status=result.status, result=result)


def _each(
    work: Callable[[Item, Progress], Answer],
    items: Sequence[Item],
    title: Callable[[Item], str],
    progress: bool,
    *,
    side_by_side: bool,
) -> list[Answer]:
    stop = threading.Event()

    def one(item: Item) -> Answer:
        with _display(title(item), progress, live=not side_by_side) as display:
            display.stop = stop
            return work(item, display)

    if not side_by_side:
        return [one(item) for item in items]
    with ThreadPoolExecutor(_ENTRIES_AT_ONCE_ON_A_CLUSTER) as threads:
        try:
            return list(threads.map(one, items))
        finally:
            stop.set()


@contextmanager
def _display(title: str, wanted: bool, *, live: bool = True) -> Iterator[Progress]:
    if not wanted:
        yield Progress()
        return
    with closing(ProgressDisplay(title, live=live)) as display:
        yield display


def _inline(result: Answer, render: Callable[[Answer], str]) -> Answer:
    if in_notebook():
        print(render(result))
    return result


def _source(model: PathLike | Workload | Sequence[PathLike]) -> Path | Workload | Script:
    if isinstance(model, list | tuple):
        return Script.here(model)
    if isinstance(model, str | os.PathLike) and Path(model).suffix == notebook.SUFFIX:
        return Script.here([model])
    if not isinstance(model, str | os.PathLike | Workload):
        raise AutoprecError(
            "expected a command's words, a model file's path or an autoprec.Workload, not a "
            + type(model).__name__
        )
    return model if isinstance(model, Workload) else Path(model)


def _given(arguments: dict[str, Any]) -> dict[str, Any]:
    """The options among a command's arguments. Unknown ones are kept, to be refused by name."""
    known = {name: value for name, value in arguments.items() if name in Options.model_fields}
    return {**known, **arguments["other"]}


def _options(given: dict[str, Any]) -> Options:
    def plain(value: Any) -> Any:
        is_device = type(value).__name__ == "device"
        return str(value) if is_device or isinstance(value, os.PathLike) else value

    def is_given(value: Any) -> bool:
        return value is not None and not (isinstance(value, tuple) and not value)

    return validate(Options, {name: plain(v) for name, v in given.items() if is_given(v)})
