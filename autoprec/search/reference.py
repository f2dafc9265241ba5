"""Finding stable fp32 settings when the user's own diverge."""

from collections.abc import Sequence
from statistics import fmean

from autoprec.hardware.support import fp8_scalings
from autoprec.process.executor import Executor
from autoprec.recipes.recipe import Recipe
from autoprec.search.study import BATCH, PendingTrial, Study
from autoprec.search.tester import RecipeTester, ReferenceFailure, SeedFor
from autoprec.trials.basic_tasks import Trial
from autoprec.trials.plan import Plan
from autoprec.verdict.judge import Verdict
from autoprec.verdict.learning import has_converged, learns
from autoprec.verdict.runs import Run

_MOST_TRIALS = 16
_ENOUGH_STABLE = 3


def open_knobs(executor: Executor, knobs: Sequence[str]) -> list[str]:
    """Those that the user has not pinned and that the optimizer has."""
    return [
        knob
        for knob in knobs
        if knob not in (*executor.method.pin, *executor.profile.missing_knobs)
    ]


def is_allowed(executor: Executor, remedy: Recipe, current: Recipe) -> bool:
    knobs = remedy.differences(current)
    if remedy.fp8 and remedy.fp8.scaling not in fp8_scalings(executor.hardware.capability):
        return False
    return open_knobs(executor, knobs) == knobs


def stabilise(
    tester: RecipeTester, study: Study, failures: Sequence[ReferenceFailure]
) -> Recipe | None:
    """For an fp32 run that diverges, the stable fp32 recipe that learns best."""
    executor, failure = tester.executor, failures[-1]
    start, knobs = failure.plan.recipe, open_knobs(executor, failure.diagnosis.knobs)
    remedies = [
        remedy for remedy in failure.diagnosis.remedies if is_allowed(executor, remedy, start)
    ]
    stable: dict[Recipe, float] = {}

    def run(recipe: Recipe, plan: Plan) -> Run:
        activity = recipe.label(executor.method.own_settings)
        return tester.run(Trial(plan=plan.replace(recipe=recipe)), activity)

    def attempt(pending: PendingTrial) -> None:
        result = run(pending.recipe, failure.plan)
        verdict = Verdict(status="failed", reason="fp32 diverges")
        if _is_stable(result):
            stable[pending.recipe] = fmean(result.losses[-3:])
            verdict = Verdict(status="passed", reason="fp32 is stable")
        cost = stable.get(pending.recipe, 0.0)
        study.tell(pending, verdict, cost=cost, pruned=result.fault is not None)

    for remedy in remedies:
        if len(stable) < _ENOUGH_STABLE:
            attempt(study.enqueue(remedy, executor.method.own_settings))
    for _ in range(len(remedies), _MOST_TRIALS, BATCH):
        if knobs and not stable:
            for pending in [study.explore([start], knobs) for _ in range(BATCH)]:
                attempt(pending)

    # What learns fastest is often at the edge of stability, so it must hold on the other seeds.
    plans = [earlier.plan for earlier in failures]
    plans += [failure.plan.replace(seed=tester.seed(offset)) for offset in SeedFor]
    ranked = sorted(stable, key=stable.__getitem__)
    return next((r for r in ranked if all(_is_stable(run(r, plan)) for plan in plans)), None)


def _is_stable(run: Run) -> bool:
    """A rate so low, or units so dead, that nothing is learned would be stable too."""
    return run.fault is None and run.diagnosis is None and (learns(run) or has_converged(run))
