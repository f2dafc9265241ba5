"""Each mode's row in the table."""

from autoprec.core.modes import Mode
from autoprec.core.results import Candidate
from autoprec.diagnosis.assessor import figures_of
from autoprec.tuning.contest import Contest
from autoprec.tuning.ranking import NOISE, Contender, best


def rows(contest: Contest) -> tuple[Candidate, ...]:
    return tuple(_row(contest, contender) for contender in contest.contenders)


def _row(contest: Contest, contender: Contender) -> Candidate:
    recipe, assessment = contender.recipe, contender.confirmation or contender.trial
    runs = [run for run in (assessment and assessment.run, contender.soak) if run]
    unavailable = contest.lab.hardware.precisions[contender.mode] == "unavailable"
    status, reason = ("unavailable", contender.reason) if unavailable else _fate(contest, contender)
    return Candidate(
        precision=contender.mode,
        status=status,
        reason=reason,
        changes=tuple(map(recipe.describe, recipe.changes(contest.lab.method.own_settings))),
        recipe=None if unavailable else recipe,
        performance=contender.performance,
        **(figures_of(assessment.verdict) if assessment else {}),
        headroom=min(filter(None, (run.headroom for run in runs)), default=None),
    )


def _fate(contest: Contest, contender: Contender) -> tuple[str, str]:
    assessment = contender.confirmation or contender.trial
    performance = contender.performance
    slower = performance is not None and (performance.speedup or 1.0) < 1 - NOISE
    if contender.state in ("failed", "given-up"):
        return "failed", contender.reason
    if assessment and assessment.verdict.status == "inconclusive":
        return "inconclusive", assessment.verdict.reason
    if contender is contest.winner:
        return "recommended", ""
    if contender.mode is Mode.FP32:
        return "reference", contender.reason if contender.reason == "out of memory" else ""
    if contender.state == "excluded":
        return "slower" if slower else "untried", contender.reason
    if contender.state != "untried":
        return "passed", "" if contender.state == "confirmed" else "not confirmed"
    if performance and not performance.fits:
        return "untried", "does not fit"
    objective = contest.lab.method.objective
    if slower and objective == "speed":
        return "slower", ""
    rival = best([c for c in contest.contenders if c.state in ("passed", "confirmed")], objective)
    if rival is None or best([rival, contender], objective) is contender:
        return "untried", "not reached"
    return "untried", f"no {'faster' if objective == 'speed' else 'smaller'} than {rival.mode}"
