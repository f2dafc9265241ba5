"""`diagnose`: why one precision goes wrong, with a fix that has passed the same tests."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from autoprec.core.errors import AutoprecError, OutOfTime
from autoprec.diagnosis.lone_step import ReplaySaved
from autoprec.frontends.model_file.scan import MOST_BATCHES_OF_A_STREAM, Scan
from autoprec.jobs.options import Options
from autoprec.jobs.progress import Progress
from autoprec.jobs.results import DiagnoseResult
from autoprec.jobs.script import Script
from autoprec.process.executor import Executor, Source, name_of, open_executor, resolve_target
from autoprec.process.messages import AccidentError
from autoprec.search import outcome
from autoprec.search.candidate import Candidate
from autoprec.search.search import Search
from autoprec.search.shown import caveat, what_was_shown
from autoprec.verdict.findings import Finding


def diagnose(
    source: Source,
    options: Options,
    progress: Progress,
    *,
    scan: bool = False,
    replay: Path | None = None,
) -> DiagnoseResult:
    if replay and scan:
        raise AutoprecError("--scan and --replay cannot be combined")
    if scan and isinstance(source, Script):
        raise AutoprecError("--scan reads a model file's data; a script's cannot be read by itself")
    if replay and not replay.is_file():
        raise AutoprecError(f"the saved step {replay} does not exist")
    if len(options.precision) > 1 or not (replay or options.precision):
        raise AutoprecError("diagnose needs one --precision, such as fp16-mixed")
    options, target = resolve_target(options)
    with open_executor(source, options, target, progress) as executor:
        executor.require_support()
        try:
            found = (
                _replay(executor, replay)
                if replay
                else _scan(executor)
                if scan
                else _train(executor)
            )
        except AccidentError as accident:
            raise AutoprecError(f"the model's process {accident}") from None
        common = {
            "model": name_of(source),
            "precision": next(iter(options.precision), None),
            "numerics": executor.numerics,
            "hardware": executor.hardware,
            "training_steps": executor.passes,
            "notes": executor.profile.notes,
        }
        return DiagnoseResult(**(common | found))


def _train(executor: Executor) -> dict[str, Any]:
    search, finished = Search(executor, None, measures_speed=False), False
    with suppress(OutOfTime):
        search.run()
        finished = True
    winner, findings, mode = search.winner, search.findings, executor.method.precision[0]
    proven = winner is not None and winner.is_proven
    notes = (*executor.profile.notes, *(what_was_shown(search, winner) if winner else ()))
    if executor.profile.compiles:
        notes += (
            "torch.compile was off, so that each op could be seen. `tune` tests it compiled.",
        )
    result: dict[str, Any] = {"findings": findings, "notes": notes}
    if findings:
        summary = f"{mode} fails, and no fix was found."
        if winner and proven:
            fix = _named_fix(winner, executor)
            summary, result["fix"] = f"{mode} fails; {fix} passes.", winner.recipe
        elif winner:
            fix = _named_fix(winner, executor)
            summary = f"{mode} fails; {fix} stays finite. {outcome.doubt(winner)}"
        elif not finished:
            summary = f"{mode} fails, and the budget ran out before a fix was confirmed."
        return result | {"status": "faulty", "summary": summary}
    if winner and winner.confirmation and proven:
        summary = f"No fault showed in {mode}.{caveat(search, winner)}"
        return result | {"status": "healthy", "summary": summary}
    summary = outcome.doubt(winner) if winner else "The budget ran out before a verdict."
    return result | {"status": "inconclusive", "summary": summary}


def _named_fix(winner: Candidate, executor: Executor) -> str:
    name = outcome.named(winner.recipe, executor.method.own_settings)
    is_uncached = winner.start.autocast_cache and not winner.recipe.autocast_cache
    return f"{name}, without autocast's cache," if is_uncached else name


def _scan(executor: Executor) -> dict[str, Any]:
    executor.progress.stage("scanning the data", 0)
    scanned = executor.run(
        Scan(recipe=executor.method.own_settings.in_mode(executor.method.precision[0]))
    )
    notes = [
        *executor.profile.notes,
        "A scan runs the forward pass only, at the starting weights; --checkpoint sets others.",
    ]
    if scanned.cut_short:
        notes.append(f"The data has no length; the scan ended at {MOST_BATCHES_OF_A_STREAM:,}.")
    batches = f"{scanned.batches:,} batches"
    if scanned.diagnosis is None:
        summary = f"All {batches} are finite, with headroom."
        return {"status": "healthy", "summary": summary, "scanned": scanned.nearest, "notes": notes}
    worst = scanned.nearest[0]
    fallback = Finding(
        cause="overflow",
        batch=worst.batch,
        module=worst.module,
        message="this batch overflowed in the scan; a replay of it did not show where.",
    )
    return {
        "status": "faulty",
        "summary": f"Of {batches}, at least one is not finite or is too near the fp16 limit.",
        "findings": scanned.diagnosis.findings or (fallback,),
        "scanned": scanned.nearest,
        "notes": notes,
    }


def _replay(executor: Executor, path: Path) -> dict[str, Any]:
    executor.progress.stage("replaying the saved step", 0)
    replayed = executor.run(ReplaySaved(path=str(path.resolve())))
    mode, findings = replayed.recipe.precision, replayed.diagnosis.findings
    if executor.method.precision not in ((), (mode,)):
        raise AutoprecError(f"that step was saved in {mode}; leave --precision out")
    losses = f"{replayed.of} {replayed.loss:.4g} in {mode}, {replayed.fp32_loss:.4g} in fp32"
    if findings:
        summary = f"Step {replayed.step} fails again ({losses})."
        note = "The remedy cures this one step; `autoprec tune` tests a recipe in full."
        return {
            "precision": mode,
            "status": "faulty",
            "summary": summary,
            "findings": findings,
            "notes": (*executor.profile.notes, note),
        }
    summary = (
        f"Step {replayed.step} is finite here ({losses}). If both are high, the batch or "
        "the learning rate is to blame; otherwise replay it where it failed, or with --target."
    )
    return {"precision": mode, "status": "inconclusive", "summary": summary}
