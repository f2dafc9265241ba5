"""`check`: hold today's code to one saved baseline."""

import shlex
import time
from pathlib import Path
from typing import Literal

from autoprec.core.errors import AutoprecError, OutOfTime
from autoprec.core.files import located, relative, shown
from autoprec.hardware.devices import Hardware
from autoprec.jobs.baseline import FORMAT, Baseline, load_baseline, save_baseline
from autoprec.jobs.options import Method, Options
from autoprec.jobs.progress import Progress
from autoprec.jobs.results import BaselineCheck, Check
from autoprec.jobs.workload import Workload
from autoprec.process.executor import Executor, Source, open_executor
from autoprec.process.pool import probe_machine
from autoprec.recipes.fp8_settings import INSTALL_TORCHAO, has_torchao
from autoprec.recipes.recipe import Recipe
from autoprec.regression.gates import OTHER_ESTIMATOR, Gates, Observed
from autoprec.regression.observe import observe
from autoprec.search.tester import evidence_of, figures_of
from autoprec.trials.setup import Purpose
from autoprec.verdict.findings import Finding


def check_baseline(
    path: Path,
    run_options: Options,
    progress: Progress,
    *,
    strict: bool = False,
    update: bool = False,
    repairs: Recipe | None = None,
    workload: Workload | None = None,
) -> BaselineCheck:
    """Of `run_options`, only where and how long to run counts; the method is the baseline's."""
    name, baseline = shown(path), load_baseline(path)
    if repairs:
        baseline = _with_repairs(baseline, repairs, name)
    source: Source | None = workload or baseline.source(path)
    if source is None:
        raise AutoprecError(
            f"{name} was tuned from Python and has no model file; "
            "check it with autoprec.check(path, workload=...)"
        )
    method = baseline.options
    if method.checkpoint:
        method = method.replace(checkpoint=str(located(method.checkpoint, path.parent)))
    options = run_options.replace(**dict(method))
    result = BaselineCheck(
        baseline=name,
        status="inconclusive",
        precision=baseline.recipe.precision,
        hardware=baseline.hardware.name,
    )
    now, out_of_time, executor = Observed(), False, None
    try:
        if baseline.recipe.precision.uses_fp8 and not has_torchao():
            raise _CannotRun(f"{baseline.recipe.precision} needs torchao: {INSTALL_TORCHAO}")
        options, emulated = _where_to_run(baseline, options)
        with open_executor(source, options, emulated, progress, Purpose.CHECK) as executor:
            if executor.hardware.precisions[baseline.recipe.precision] == "unavailable":
                raise _CannotRun(
                    f"the {executor.hardware.name} cannot run {baseline.recipe.precision}"
                )
            observe(executor, baseline, now)
    except _CannotRun as reason:
        now.obstacle = str(reason)
    except OutOfTime:
        now.obstacle, out_of_time = "the budget ran out", True

    checks = list(Gates(name, baseline, now, against_saved=not update))
    if strict:
        checks = [_strictly(check) for check in checks]
    status = _status(checks, undecided=out_of_time or not now.complete)
    result = result.replace(status=status, checks=tuple(checks), findings=_findings(now))
    if executor:
        notes = (*_notes(baseline, executor), *(now.soak.caveats if now.soak else ()))
        notes += () if update else _unlisted_calls(baseline, now)
        result = result.replace(
            numerics=executor.numerics, training_steps=executor.passes, notes=notes
        )
        if update and status == "passed":
            _update(path, baseline, executor, now)
            result = result.replace(updated=True)
    if status == "failed":
        still_passes = _status(
            list(Gates(name, baseline, now, against_saved=False)), undecided=False
        )
        drifted = _status(list(Gates(name, baseline, now, against_saved=True)), undecided=False)
        if still_passes == "failed":
            result = result.replace(mend=_tune_command(path, source, method))
        elif drifted == "failed":
            result = result.replace(mend=shlex.join(["autoprec", "check", "--update", name]))
    return result.replace(seconds=time.monotonic() - progress.started)


class _CannotRun(Exception):
    pass


def _with_repairs(baseline: Baseline, repairs: Recipe, name: str) -> Baseline:
    own = baseline.recipe
    if repairs.precision is not own.precision and not own.precision.uses_fp8:
        raise AutoprecError(
            f"these repairs are for {repairs.precision}, but {name} has {own.precision}"
        )
    healed = own.with_repairs_of(repairs)
    added = (f"{n} in fp32: a run needed it." for n in healed.keep_fp32 if n not in own.keep_fp32)
    return baseline.replace(recipe=healed, changes=(*baseline.changes, *added))


def _where_to_run(baseline: Baseline, options: Options) -> tuple[Options, Hardware | None]:
    """The options with a device, and the GPU to emulate if the real one is not here."""
    saved = baseline.hardware
    if saved.kind == "cpu":
        return options.replace(device=options.device or "cpu"), None
    if options.device not in (None, "cpu") or (options.cluster and baseline.numerics == "native"):
        return options, None
    if baseline.numerics == "native" and probe_machine(options.device).name == saved.name:
        return options, None
    if saved.kind != "cuda":
        raise _CannotRun(f"there is no {saved.name} here, and only CUDA GPUs can be emulated")
    return options, saved


def _strictly(check: Check) -> Check:
    """An upgrade of autoprec is no regression, so it must not fail a build."""
    if check.status != "skipped" or check.reason == OTHER_ESTIMATOR:
        return check
    return check.replace(status="failed", reason=f"not checked (--strict): {check.reason}")


def _status(checks: list[Check], *, undecided: bool) -> Literal["passed", "failed", "inconclusive"]:
    statuses = {check.status for check in checks}
    if "failed" in statuses:
        return "failed"
    return "inconclusive" if undecided or "inconclusive" in statuses else "passed"


def _findings(now: Observed) -> tuple[Finding, ...]:
    runs = [run for run in (now.fp32_failure, now.soak) if run and run.diagnosis]
    found = [finding for run in runs if run.diagnosis for finding in run.diagnosis.findings]
    return (*(now.paired.findings if now.paired else ()), *found)


def _notes(baseline: Baseline, executor: Executor) -> tuple[str, ...]:
    saved, now = baseline.versions.by_name(), executor.profile.versions.by_name()
    notes = [
        f"{name} changed from {saved.get(name) or 'none'} to {now.get(name) or 'none'}."
        for name in saved | now
        if saved.get(name) != now.get(name)
    ]
    if executor.emulated and baseline.numerics == "native":
        notes.append(f"No {baseline.hardware.name} is in use here, so its arithmetic was emulated.")
    elif executor.hardware.name != baseline.hardware.name:
        notes.append(
            f"Saved on the {baseline.hardware.name}; checked on the {executor.hardware.name}."
        )
    return (*notes, *(() if executor.emulated else executor.hardware.warnings))


def _unlisted_calls(baseline: Baseline, now: Observed) -> tuple[str, ...]:
    calls = now.paired.pair.reference.calls if now.paired else None
    unlisted = set(calls or ()) - set(baseline.calls or ())
    # `run` finds a training call again by itself, unless it is of another module.
    modules = {call.module for call in baseline.calls or unlisted if call.gradients}
    if baseline.recipe.is_plain_fp32 or all(c.gradients and c.module in modules for c in unlisted):
        return ()
    return (
        "The baseline does not list every call that feeds the loss today, and `run` may leave such "
        "a call unreduced. `check --update` lists them.",
    )


def _update(path: Path, baseline: Baseline, executor: Executor, now: Observed) -> None:
    """Re-record the evidence, but only from the kind of run that it came from."""
    comparable = now.same_hardware or (executor.emulated and baseline.numerics == "emulated")
    if not (comparable and now.paired and now.soak and now.performance):
        raise AutoprecError(
            f"{shown(path)} still passes, but its evidence is from the {baseline.hardware.name}; "
            "run --update there, or tune again here"
        )
    seeds = len({run.seed for run in now.runs})
    evidence = evidence_of(now.paired, now.soak, now.performance, seeds)
    figures = {
        "performance": evidence.performance,
        **figures_of(now.paired.verdict),
        "metrics": {metric.name: metric.value for metric in evidence.metrics},
        "headroom": evidence.headroom,
    }
    # The other modes' rows described the code as it was.
    rows = tuple(
        row.replace(**figures) for row in baseline.candidates if row.status == "recommended"
    )
    recipe = baseline.recipe.label(baseline.options.own_settings, " + ")
    summary = f"Use {recipe}: it still passes, with the evidence re-recorded."
    updated = baseline.replace(
        format=FORMAT,
        calls=now.paired.pair.reference.calls,
        evidence=evidence,
        candidates=rows,
        summary=summary,
        versions=executor.profile.versions,
    )
    save_baseline(updated, path)


def _tune_command(path: Path, source: Source, method: Method) -> str | None:
    if isinstance(source, Workload):
        return None
    words, defaults = ["autoprec", "tune"], Method()
    words += [shown(source)] if isinstance(source, Path) else []
    for name, value in method:
        if value != getattr(defaults, name):
            for item in value if isinstance(value, tuple) else [value]:
                words.append(f"--{name.replace('_', '-')}")
                if item is not True:
                    words.append(shown(item) if name == "checkpoint" else str(item))
    if isinstance(source, Path):
        return shlex.join([*words, "--out", shown(path.parent)])
    folder = Path(source.folder)
    command = f"{shlex.join([*words, '--out', relative(path.parent, folder)])} -- {source}"
    return command if folder == Path.cwd() else f"cd {shlex.quote(shown(folder))} && {command}"
