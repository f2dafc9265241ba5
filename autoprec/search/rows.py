"""Each candidate's row in the table."""

from autoprec.jobs.results import CandidateRow
from autoprec.search.candidate import Candidate, Exclusion, State
from autoprec.search.ranking import NOISE, best
from autoprec.search.search import Search
from autoprec.search.tester import figures_of


def rows(search: Search) -> tuple[CandidateRow, ...]:
    found, today = (
        [_row(search, candidate) for candidate in search.candidates],
        search.ranking.today,
    )
    if found and today:
        row = CandidateRow(precision=today.mode, status="today", reason="as the script is")
        changes = (today.recipe.describe("compile"),) if today.recipe.compile else ()
        found.insert(1, row.replace(changes=changes, performance=today.performance, today=True))
    elif found and search.executor.script:
        found[0] = found[0].replace(today=True, reason=found[0].reason or "as the script is")
    return tuple(found)


def _row(search: Search, candidate: Candidate) -> CandidateRow:
    recipe, result = candidate.recipe, candidate.confirmation or candidate.trial
    runs = [run for run in (result and result.run, candidate.soak) if run]
    status, reason = _fate(search, candidate)
    return CandidateRow(
        precision=candidate.mode,
        status=status,
        reason=reason,
        changes=tuple(map(recipe.describe, recipe.changes(search.executor.method.own_settings))),
        recipe=None if candidate.exclusion is Exclusion.UNAVAILABLE else recipe,
        performance=candidate.performance,
        **(figures_of(result.verdict) if result else {}),
        metrics=_metrics(search, candidate),
        headroom=min(filter(None, (run.headroom for run in runs)), default=None),
    )


def _metrics(search: Search, candidate: Candidate) -> dict[str, float | None]:
    """Plain fp32's are those of the run that the winner, or else any other, was paired with."""
    result = candidate.confirmation or candidate.trial
    run = result and result.run
    if run is None and candidate.is_plain_fp32:
        others = (c.confirmation or c.trial for c in (search.winner, *search.candidates) if c)
        run = next((other.pair.reference for other in others if other), None)
    return {metric.name: metric.value for metric in run.metrics} if run else {}


def _fate(search: Search, candidate: Candidate) -> tuple[str, str]:
    result = candidate.confirmation or candidate.trial
    performance = candidate.performance
    slower = performance is not None and (performance.speedup or 1.0) < 1 - NOISE
    if candidate.exclusion is Exclusion.UNAVAILABLE:
        return "unavailable", candidate.exclusion.value
    if candidate.state in (State.FAILED, State.GIVEN_UP):
        return "failed", candidate.failure
    if result and result.verdict.status == "inconclusive":
        return "inconclusive", result.verdict.reason
    if candidate is search.winner:
        return "recommended", ""
    if candidate.is_plain_fp32:
        too_large = candidate.exclusion is Exclusion.OUT_OF_MEMORY
        return "reference", Exclusion.OUT_OF_MEMORY.value if too_large else ""
    if candidate.exclusion:
        return "slower" if slower else "untried", candidate.failure or candidate.exclusion.value
    if candidate.state is not State.UNTRIED:
        return "passed", "" if candidate.state is State.CONFIRMED else "not confirmed"
    if performance and not performance.fits:
        return "untried", "does not fit"
    objective = search.executor.method.objective
    if slower and objective == "speed":
        return "slower", ""
    rival = best(
        [c for c in search.candidates if c.state in (State.PASSED, State.CONFIRMED)], objective
    )
    if rival is None or best([rival, candidate], objective) is candidate:
        return "untried", "not reached"
    return "untried", f"no {'faster' if objective == 'speed' else 'smaller'} than {rival}"
