"""`tune`: run the search, say how it went, and save the baseline."""

import os
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Literal

from autoprec.core.errors import AutoprecError, OutOfTime
from autoprec.core.files import drafted, relative, shown
from autoprec.core.secrets import hidden
from autoprec.hardware.devices import Hardware
from autoprec.jobs.baseline import FORMAT, Baseline, save_baseline
from autoprec.jobs.options import Options
from autoprec.jobs.progress import Progress
from autoprec.jobs.results import Curves, TuneResult
from autoprec.jobs.script import Script
from autoprec.jobs.suite import REPORTS
from autoprec.process.executor import (
    Source,
    name_of,
    open_executor,
    require_files,
    resolve_target,
)
from autoprec.search import outcome
from autoprec.search.folder import Folder, claim, differences
from autoprec.search.result_notes import all_notes, main_notes
from autoprec.search.rows import rows
from autoprec.search.search import Search
from autoprec.search.shown import seeds_of, what_was_shown
from autoprec.search.tester import evidence_of, fp32_plan

OUT_OF_TIME = "The budget ran out before a recipe was confirmed, so no baseline was saved."
UNFINISHED = "The search did not finish, so there may be a better recipe."
CARRY_ON = "Run the command again to carry on."


def tune(
    source: Source,
    options: Options,
    progress: Progress,
    render_report: Callable[[TuneResult], str],
    *,
    name: str | None = None,
    reports: Path = REPORTS,
) -> TuneResult:
    options, target = resolve_target(options)
    model = source if isinstance(source, Path | Script) else None
    name = name or (source.stem if isinstance(source, Path) else source.name)

    def path_for(hardware: Hardware | None) -> Path | None:
        default = reports / f"{name}-{hardware.label}" if hardware else None
        return Path(options.out) if options.out else default

    with ExitStack() as stack:
        folder = None
        # Where it can, a second run gives up before its model disturbs the first one's device.
        if (path := path_for(target)) and os.path.lexists(path):
            require_files(source, options)
            folder = stack.enter_context(claim(path.resolve(), model))
        is_resumed = folder and folder.journal.exists()
        reference = fp32_plan(options.own_settings, options.seed, options.steps, of_script=True)
        first_trial = None if is_resumed else reference
        executor = stack.enter_context(
            open_executor(source, options, target, progress, first_trial=first_trial)
        )
        if folder is None:
            path = path_for(executor.hardware)
            assert path is not None
            folder = stack.enter_context(claim(path.resolve(), model))

        executor.resume_from(folder.journal)
        search = Search(executor, folder.study)

        def save(*, finished: bool) -> TuneResult:
            result = _result(search, name_of(source), folder, finished=finished)
            baseline = _baseline(search, result, model, folder)
            if baseline:
                replaced = differences(folder.earlier, baseline) if folder.earlier else ()
                result = result.replace(baseline=shown(folder.baseline), replaced=replaced)
            # On a full disk, neither file is replaced.
            with drafted(folder.report, render_report(result)):
                if baseline:
                    save_baseline(baseline, folder.baseline)
                else:
                    folder.restore_baseline()
            return result

        def save_meanwhile() -> None:
            if search.winner is None:
                folder.restore_baseline()
            elif (result := save(finished=False)).recipe:
                recipe = outcome.named(result.recipe, options.own_settings)
                progress.tell(
                    f"{recipe} is confirmed, and saved in {result.baseline}. The search goes on."
                )

        try:
            finished = _run(search, save_meanwhile)
        except AutoprecError:
            executor.journal.forget_accidents()
            with suppress(AutoprecError):  # the first error is the one to report
                folder.restore_baseline()
            raise
        executor.journal.flush()
        result = save(finished=finished)
        if finished:
            executor.journal.discard()
        return result


def _run(search: Search, on_new_winner: Callable[[], None]) -> bool:
    """Whether it finished within the budget."""
    progress = search.executor.progress
    with suppress(OutOfTime):
        search.ranking.rank_early()
        if slower := outcome.slower_than_fp32(search, search.candidates):
            progress.tell(slower)
        progress.show_speeds(rows(search))
        search.run(on_new_winner)
        return True
    return False


def _result(search: Search, model: str, folder: Folder, *, finished: bool) -> TuneResult:
    executor, winner = search.executor, search.winner
    status: Literal["recommended", "none", "inconclusive"]
    if not finished and winner is None:
        status, summary = "inconclusive", f"{OUT_OF_TIME} {CARRY_ON}"
    elif winner is None or winner.confirmation is None:
        status, summary = "none", outcome.refusal(search)
    elif winner.confirmation.verdict.status == "inconclusive":
        status, summary = "inconclusive", outcome.doubt(winner)
    else:
        status, summary = "recommended", outcome.recommendation(search, winner)
        summary += "" if finished else f" {UNFINISHED} {CARRY_ON}"

    if executor.hardware.kind == "cpu" and executor.hardware.warnings:
        summary = f"This answer is for the CPU. {executor.hardware.warnings[0]} {summary}"
    notes: tuple[str, ...] = ()
    if executor.script and (variables := hidden(executor.script.command)[1]):
        notes += (
            "The baseline leaves out the command's secrets. For `run` and `check`, set "
            f"{' and '.join(variables)}, or give the command again after `--`.",
        )
    if folder.earlier and status != "recommended":
        notes += (f"The earlier baseline, {shown(folder.baseline)}, is untouched.",)
    speedups = {c.start.variant: c.performance and c.performance.speedup for c in search.candidates}
    trials = search.study.summaries if search.study else []
    result = TuneResult(
        status=status,
        summary=summary,
        model=model,
        command=executor.script and executor.script.hidden().command,
        report=shown(folder.report),
        study=shown(folder.study) if search.study else None,
        speed_source="estimated" if executor.emulated else "measured",
        numerics=executor.numerics,
        training_steps=executor.passes,
        hardware=executor.hardware,
        options=executor.method,
        candidates=rows(search),
        findings=search.findings,
        notes=(*all_notes(search), *notes),
        main_notes=(*main_notes(search), *notes),
        trials=tuple(t.replace(speedup=speedups.get(t.recipe.variant)) for t in trials),
        curves=_curves(search),
    )
    if not (winner and winner.confirmation and winner.soak and winner.performance):
        return result
    result = result.replace(shown=what_was_shown(search, winner))
    if status != "recommended":
        return result
    seeds = len(seeds_of(winner))
    return result.replace(
        recipe=winner.recipe,
        speedup=winner.performance.speedup,
        speedup_over_today=outcome.gain_over_today(search, winner),
        evidence=evidence_of(winner.confirmation, winner.soak, winner.performance, seeds),
        changes=outcome.changes(search, winner),
    )


def _curves(search: Search) -> Curves:
    winner = search.winner
    if winner and winner.confirmation:
        run, reference, controls = winner.confirmation.pair
        return Curves(reference=reference, candidate=run, controls=controls, soak=winner.soak)
    if pairs := [candidate.trial.pair for candidate in search.candidates if candidate.trial]:
        run, reference, controls = max(pairs, key=lambda pair: pair.run.steps)  # got furthest
        return Curves(reference=reference, candidate=run, controls=controls)
    return Curves(reference=next((failure.run for failure in search.reference_failures), None))


def _baseline(
    search: Search, result: TuneResult, model: Path | Script | None, folder: Folder
) -> Baseline | None:
    if result.recipe is None or result.evidence is None:
        return None
    method = search.executor.method
    if method.checkpoint:
        method = method.replace(checkpoint=relative(Path(method.checkpoint), folder.path))
    return Baseline(
        format=FORMAT,
        model=relative(model, folder.path) if isinstance(model, Path) else None,
        script=model.relative_to(folder.path) if isinstance(model, Script) else None,
        recipe=result.recipe,
        calls=result.curves.reference and result.curves.reference.calls,
        half_only=search.executor.allowances.half_only,
        sharded=search.executor.profile.is_sharded,
        reference=search.tester.reference,
        options=method,
        hardware=result.hardware,
        numerics=result.numerics,
        evidence=result.evidence,
        summary=result.summary,
        changes=result.changes,
        candidates=result.candidates,
        versions=search.executor.profile.versions,
    )
