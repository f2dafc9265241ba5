"""Re-running a baseline's recipe: one paired run, the soak and the timing. No search."""

import logging

from autoprec.core.errors import AutoprecError
from autoprec.cost.performance import counts_of, estimated, measured
from autoprec.jobs.baseline import Baseline
from autoprec.process.executor import Executor
from autoprec.process.messages import AccidentError
from autoprec.regression.fp32_drift import Fp32Drift
from autoprec.regression.gates import Observed, speed_limit
from autoprec.search.tester import RecipeTester, ReferenceFailure, further_seeds
from autoprec.verdict.limits import LIMITS

logger = logging.getLogger(__name__)


def observe(executor: Executor, baseline: Baseline, now: Observed) -> None:
    """Fill in `now`, as far as today's code gets."""
    recipe, saved = baseline.recipe, baseline.evidence
    now.modules = executor.profile.modules
    now.same_hardware = not executor.emulated and executor.hardware.is_same_model(baseline.hardware)
    if not set(recipe.named_modules) <= now.modules.keys():
        now.obstacle = "the recipe cannot be applied"
        return
    ahead = saved.paired_steps + saved.soak_steps
    tester = RecipeTester(executor, baseline.reference, searching=False, steps_ahead=ahead)
    seed, steps = saved.paired_seed, tester.full_length(recipe)
    try:
        tester.fit_in_memory(seed, steps)
        for other in further_seeds(seed, LIMITS.reference_seeds) if tester.fp32_fits else ():
            now.references.append(tester.reference_run(other, steps))
            if not Fp32Drift(baseline, now.references).wants_more_seeds:
                break
            logger.info("fp32 on seed %d is worse than the saved run", other)
        tester.steps_ahead = saved.soak_steps
        if tester.is_reference(recipe, saved.performance):
            now.paired = tester.test_reference(seed)
        else:
            now.paired = tester.test(recipe, seed, steps)
    except ReferenceFailure as failure:
        now.fp32_failure, now.obstacle = failure.run, "fp32 itself fails"
        return
    if now.faults:
        return
    tester.steps_ahead = 0
    now.soak = tester.soak(recipe, now.paired.pair.reference.calls)
    executor.progress.stage("timing", 0)
    try:
        _measure_performance(tester, baseline, now)
    except (AccidentError, AutoprecError) as error:
        if now.complete:  # nothing else would report it
            raise AutoprecError(f"while timing: {error}") from None


def _measure_performance(tester: RecipeTester, baseline: Baseline, now: Observed) -> None:
    executor, recipe = tester.executor, baseline.recipe
    if executor.emulated:
        now.reduced_share = counts_of(executor, recipe).reduced_share
        if target := baseline.options.target:
            now.performance = estimated(executor, recipe, baseline.reference, target)
        return
    is_gated = now.same_hardware and not recipe.is_plain_fp32 and tester.fp32_can_be_timed
    fp32 = baseline.reference if is_gated else None
    limit = speed_limit(baseline.evidence.performance)
    timings = [measured(executor, recipe, fp32, fp32_split=tester.split)]
    if is_gated and (timings[0].speedup or limit) < limit:
        for repeat in range(1, 1 + LIMITS.timing_repeats):
            timings.append(measured(executor, recipe, fp32, fp32_split=tester.split, repeat=repeat))
    now.performance = sorted(timings, key=lambda timing: timing.speedup or 0)[len(timings) // 2]
    now.reduced_share = now.performance.reduced_share
