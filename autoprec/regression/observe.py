"""Re-running a baseline's recipe: one paired run, the soak and the timing. No search."""

from autoprec.core.baseline import Baseline
from autoprec.core.errors import AutoprecError
from autoprec.core.limits import LIMITS
from autoprec.core.modes import Mode
from autoprec.diagnosis.assessor import Assessor, ReferenceFailure, further_seeds
from autoprec.regression.fp32_drift import Fp32Drift
from autoprec.regression.gates import Observed, speed_limit
from autoprec.trials.lab import Lab
from autoprec.trials.performance import estimated, measured
from autoprec.trials.task import AccidentError
from autoprec.trials.timing import Count

_REMEASUREMENTS = 2


def observe(lab: Lab, baseline: Baseline, now: Observed) -> None:
    """Fill in `now`, as far as today's code gets."""
    recipe, saved = baseline.recipe, baseline.evidence
    now.modules = lab.profile.modules
    now.same_hardware = not lab.emulated and (
        (lab.hardware.name, lab.hardware.precisions)
        == (baseline.hardware.name, baseline.hardware.precisions)
    )
    if not set(recipe.keep_fp32) <= now.modules.keys():
        now.obstacle = "the recipe cannot be applied"
        return
    ahead = saved.paired_steps + saved.soak_steps
    assessor = Assessor(lab, baseline.reference, searching=False, steps_ahead=ahead)
    seed, steps = saved.paired_seed, assessor.full_length(recipe)
    try:
        assessor.fit_in_memory(seed, steps)
        for other in further_seeds(seed, LIMITS.reference_seeds) if assessor.fp32_fits else ():
            now.references.append(assessor.reference_run(other, steps))
            if not Fp32Drift(baseline, now.references).wants_more_seeds:
                break
        assessor.steps_ahead = saved.soak_steps
        if assessor.is_reference(recipe, saved.performance):
            now.paired = assessor.assess_reference(seed)
        else:
            now.paired = assessor.assess(recipe, seed, steps)
    except ReferenceFailure as failure:
        now.fp32_failure, now.obstacle = failure.run, "fp32 itself fails"
        return
    if now.faults:
        return
    assessor.steps_ahead = 0
    now.soak = assessor.soak(recipe)
    lab.progress.stage("timing", 0)
    try:
        _measure_performance(assessor, baseline, now)
    except (AccidentError, AutoprecError) as error:
        if now.complete:  # nothing else would report it
            raise AutoprecError(f"while timing: {error}") from None


def _measure_performance(assessor: Assessor, baseline: Baseline, now: Observed) -> None:
    lab, recipe = assessor.lab, baseline.recipe
    if lab.emulated:
        now.reduced_share = lab.run(Count(recipe=recipe)).reduced_share
        if target := baseline.options.target:
            now.performance = estimated(lab, recipe, baseline.reference, target)
        return
    is_gated = now.same_hardware and recipe.precision is not Mode.FP32 and assessor.fp32_fits
    fp32 = baseline.reference if is_gated else None
    limit = speed_limit(baseline.evidence.performance)
    timings = [measured(lab, recipe, fp32, fp32_split=assessor.split)]
    # A busy machine can spoil one measurement, so a failure gets more, and their median counts.
    if is_gated and (timings[0].speedup or limit) < limit:
        for repeat in range(1, 1 + _REMEASUREMENTS):
            timings.append(measured(lab, recipe, fp32, fp32_split=assessor.split, repeat=repeat))
    now.performance = sorted(timings, key=lambda timing: timing.speedup or 0)[len(timings) // 2]
    now.reduced_share = now.performance.reduced_share
