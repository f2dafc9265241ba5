"""The commands, as functions. Each takes its command's options as keyword arguments."""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, TypeVar

from autoprec.core.devices import Hardware
from autoprec.core.errors import AutoprecError, OutOfTime
from autoprec.core.files import shown
from autoprec.core.options import Method, Options
from autoprec.core.progress import Progress
from autoprec.core.records import validate
from autoprec.core.results import (
    BaselineCheck,
    CheckResult,
    DiagnoseResult,
    JobResult,
    SuiteResult,
    TuneResult,
    worst_status,
)
from autoprec.core.suite import REPORTS, BrokenJob, Job, is_yaml, load_suite
from autoprec.hardware.catalogue import find_gpu
from autoprec.reporting.progress import ProgressDisplay, in_notebook
from autoprec.reporting.text import check_text, diagnose_text, suite_text, tune_text
from autoprec.trials.worker import warm_up
from autoprec.workload.definition import Workload

PathLike = str | os.PathLike[str]
Item = TypeVar("Item")
Answer = TypeVar("Answer")

_ENTRIES_AT_ONCE_ON_A_CLUSTER = 16


def tune(model: PathLike | Workload, *, progress: bool = True, **options: Any) -> Any:
    """Find the fastest recipe that passes, and save its baseline.

    The result's attributes are the keys of `--json`. A suite's result has one in each of `jobs`.
    """
    source, parsed = _source(model), _options(options)
    if isinstance(source, Path) and is_yaml(source):
        jobs = load_suite(source, {name: getattr(parsed, name) for name in parsed.model_fields_set})
        clustered = any(isinstance(job, Job) and job.options.cluster for job in jobs)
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
    workload: Workload | None = None,
    progress: bool = True,
    **options: Any,
) -> CheckResult:
    """Re-run saved baselines, or a suite's, on today's code. Default: all under `reports/`.

    `workload` stands in for the model file, for a baseline that was tuned from Python.
    """
    if fixed := sorted(options.keys() & {*Method.model_fields, "out"}):
        raise AutoprecError(f"check takes {fixed[0]} from the baseline; tune again to change it")
    parsed = _options(options)
    from autoprec.regression.discovery import find_baselines

    found = find_baselines([Path(path) for path in baselines])

    def check_one(entry: Path | BrokenJob, display: Progress) -> BaselineCheck:
        if isinstance(entry, BrokenJob):
            return BaselineCheck(baseline=entry.name, status="error", error=entry.error)
        warm_up()
        from autoprec.regression.check import check_baseline

        try:
            return check_baseline(
                entry, parsed, display, strict=strict, update=update, workload=workload
            )
        except AutoprecError as error:
            return BaselineCheck(baseline=shown(entry), status="error", error=str(error))

    def title(entry: Path | BrokenJob) -> str:
        return entry.resolve().parent.name if isinstance(entry, Path) else entry.name

    results = _each(check_one, found, title, progress, side_by_side=bool(parsed.cluster))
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
    model: PathLike | Workload,
    *,
    scan: bool = False,
    replay: PathLike | None = None,
    progress: bool = True,
    **options: Any,
) -> DiagnoseResult:
    """Say where and why one `precision` goes wrong, with a tested fix."""
    source, parsed = _source(model), _options(options)
    with _display(source.name, progress) as display:
        warm_up()
        from autoprec.tuning.diagnose import diagnose

        result = diagnose(
            source, parsed, display, scan=scan, replay=Path(replay) if replay else None
        )
    return _inline(result, diagnose_text)


def probe(*, target: str | None = None, device: str | None = None) -> Hardware:
    """Say what this machine, or a `target` from the catalogue, supports."""
    if target is not None:
        if device is not None:
            raise AutoprecError("give a --target or a --device, not both")
        return find_gpu(target).describe()
    warm_up()
    from autoprec.trials.pool import probe_machine

    return probe_machine(_options({"device": device}).device)


def _tune(
    source: Path | Workload,
    options: Options,
    display: Progress,
    name: str | None = None,
    reports: Path = REPORTS,
) -> TuneResult:
    warm_up()  # the workers' import of torch overlaps with this process's
    from autoprec.reporting.html import report_html
    from autoprec.tuning.tune import tune

    return tune(source, options, display, report_html, name=name, reports=reports)


def _tune_job(job: Job | BrokenJob, display: Progress) -> JobResult:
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


def _source(model: PathLike | Workload) -> Path | Workload:
    if not isinstance(model, str | os.PathLike | Workload):
        raise AutoprecError(
            f"expected a model file's path or an autoprec.Workload, not a {type(model).__name__}"
        )
    return model if isinstance(model, Workload) else Path(model)


def _options(given: dict[str, Any]) -> Options:
    def plain(value: Any) -> Any:
        is_device = type(value).__name__ == "device"
        return str(value) if is_device or isinstance(value, os.PathLike) else value

    return validate(Options, {name: plain(v) for name, v in given.items() if v not in (None, ())})
