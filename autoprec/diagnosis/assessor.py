"""Putting a recipe to the test: paired runs on as many seeds as it takes, and the soak."""

from dataclasses import dataclass
from enum import IntEnum

from autoprec.core.findings import Finding
from autoprec.core.modes import Mode
from autoprec.core.recipe import Recipe
from autoprec.core.results import Evidence, Performance
from autoprec.core.runs import Diagnosis, Run
from autoprec.core.verdict import HALF_WEIGHTS_LENGTH, Limits, Pair, Verdict, gap, judge, learns
from autoprec.diagnosis.trial import Trial, unexplained
from autoprec.trials.lab import Lab, accident_in_fp32
from autoprec.trials.plan import Plan
from autoprec.trials.task import AccidentError

# A borderline seed gets two more, this far on.
_EXTRA_SEEDS = (100, 200)
_MOST_PIECES = 16


class SeedFor(IntEnum):
    """Offsets from `--seed`. Each further confirmation takes the next one."""

    SEARCH = 0
    SOAK = 1
    CONFIRMATION = 2


class ReferenceFailure(Exception):
    """fp32 itself fails on this plan, so there is nothing to compare with."""

    def __init__(self, plan: Plan, run: Run) -> None:
        super().__init__()
        self.plan, self.run = plan, run
        self.diagnosis = run.diagnosis or Diagnosis()


@dataclass(frozen=True)
class Assessment:
    recipe: Recipe
    verdict: Verdict
    pairs: tuple[Pair, ...]
    twin_gap: float | None = None
    """To fp32 with the recipe's optimizer changes, if it has any."""

    @property
    def failed(self) -> bool:
        return self.verdict.status == "failed"

    @property
    def run(self) -> Run:
        """The run that best shows the verdict."""
        return next((run for run, _ in self.pairs if run.fault), self.pairs[0].run)

    @property
    def diagnosis(self) -> Diagnosis:
        return self.run.diagnosis or Diagnosis()

    @property
    def findings(self) -> tuple[Finding, ...]:
        return () if self.verdict.status == "passed" else self.diagnosis.findings


@dataclass
class Assessor:
    lab: Lab
    reference: Recipe
    """The fp32 settings that every recipe is held against."""
    split: int = 1
    """Pieces per batch, where fp32 does not fit the whole."""
    noise: float = 0.0
    steps_ahead: int = 0
    """Roughly how many steps follow the current run, for the estimate of the time left."""
    _fp32_out_of_memory: Run | None = None

    @property
    def fp32_fits(self) -> bool:
        """Whether fp32 can run at all, if need be on split batches."""
        return self._fp32_out_of_memory is None

    @property
    def limits(self) -> Limits:
        method = self.lab.method
        return Limits(
            tolerance=method.tolerance, metric_tolerance=method.metric_tolerance, noise=self.noise
        )

    def seed(self, offset: int) -> int:
        return self.lab.method.seed + offset

    def full_length(self, recipe: Recipe) -> int:
        """The steps of the paired run that a recipe must pass in the end."""
        factor = HALF_WEIGHTS_LENGTH if recipe.precision.half_optimizer else 1
        return factor * self.lab.method.steps

    def fp32_trial(
        self, seed: int, steps: int | None = None, recipe: Recipe | None = None
    ) -> Trial:
        recipe, steps = recipe or self.reference, steps or self.lab.method.steps
        return Trial(
            plan=Plan(recipe=recipe, seed=seed, steps=steps, strict=True, split=self.split)
        )

    def fit_in_memory(self, seed: int, steps: int | None = None) -> None:
        """Run the reference. While it runs out of memory, halve the batch."""
        profile = self.lab.profile
        most = min(_MOST_PIECES, profile.batch_size) if profile.splittable else 1
        while True:
            run = self.run(self.fp32_trial(seed, steps), "fp32 reference")
            if not (run.fault and run.fault.kind == "out-of-memory"):
                return
            if 2 * self.split > most:
                self.split, self._fp32_out_of_memory = 1, run
                return
            self.split *= 2

    def reference_run(self, seed: int, steps: int | None = None) -> Run:
        if self._fp32_out_of_memory:
            return self._fp32_out_of_memory
        trial = self.fp32_trial(seed, steps)
        run = self.run(trial, "fp32 reference")
        if run.fault and run.fault.is_accident:
            raise accident_in_fp32(run.fault)
        if run.fault or run.diagnosis:
            raise ReferenceFailure(trial.plan, run)
        return run

    def measure_noise(self, seed: int) -> None:
        """GPU kernels are not deterministic: learn how far fp32 is from itself."""
        first = self.reference_run(seed)
        if self.fp32_fits and learns(first):
            trial = self.fp32_trial(seed)
            again = self.run(trial.replace(plan=trial.plan.replace(repeat=1)), "fp32 once more")
            self.noise = 0.0 if again.fault else abs(gap(again, first))

    def paired_trial(self, recipe: Recipe, seed: int, steps: int | None = None) -> Trial:
        steps = steps or self.lab.method.steps
        reference = self.reference_run(seed, steps)
        plan = Plan(
            recipe=recipe,
            seed=seed,
            steps=steps,
            split=self.split,
            fp32_fits=self.fp32_fits,
            reference=reference if self.fp32_fits else None,
            limits=self.limits.replace(hold_final_loss=steps > self.lab.method.steps),
        )
        return Trial(plan=plan)

    def is_reference(self, recipe: Recipe, performance: Performance | None) -> bool:
        """Plain fp32 is, unless convolutions run in TF32 or the model autocasts by itself."""
        return (
            recipe == self.reference and performance is not None and not performance.reduced_share
        )

    def assess_reference(self, seed: int) -> Assessment:
        run = self.reference_run(seed)
        verdict = Verdict(status="passed", reason="the reference")
        return Assessment(self.reference, verdict, (Pair(run, run),))

    def assess(self, recipe: Recipe, seed: int, steps: int | None = None) -> Assessment:
        steps = steps or self.lab.method.steps
        assessment = self._assess_on(recipe, [seed], steps)
        if not assessment.verdict.borderline:
            return assessment
        extra = [seed + offset for offset in _EXTRA_SEEDS]
        self.lab.prefetch(self.fp32_trial(other, steps) for other in extra)
        self.lab.prefetch(self.paired_trial(recipe, other, steps) for other in extra)
        return self._assess_on(recipe, [seed, *extra], steps)

    def soak(self, recipe: Recipe) -> Run:
        seed, steps = self.seed(SeedFor.SOAK), self.lab.method.steps
        trial = Trial(plan=Plan(recipe=recipe, seed=seed, steps=steps, soak=True))
        return self.run(trial, f"soaking {recipe.precision}")

    def run(self, trial: Trial, activity: str) -> Run:
        plan = trial.plan
        if self.lab.journal.get(trial) is None:
            passes = (plan.steps + self.steps_ahead) * self.lab.method.accumulate * plan.split
            self.lab.progress.stage(f"{activity}, seed {plan.seed}", passes)
        try:
            return self.lab.run(trial)
        except AccidentError as accident:
            run = Run(recipe=plan.recipe, seed=plan.seed, fault=accident.fault)
            return run.replace(diagnosis=unexplained(run))

    def _assess_on(self, recipe: Recipe, seeds: list[int], steps: int) -> Assessment:
        activity = ", ".join(
            [recipe.precision, *map(recipe.describe, recipe.changes(self.reference))]
        )
        trials = [self.paired_trial(recipe, seed, steps) for seed in seeds]
        pairs = tuple(
            Pair(self.run(trial, activity), self.reference_run(trial.plan.seed, steps))
            for trial in trials
        )
        limits = trials[0].plan.limits
        verdict = judge(pairs, limits)
        twin, twin_gap = recipe.in_mode(Mode.FP32), None
        if verdict.status == "passed" and twin != self.reference and recipe != twin:
            # A better learning rate or eps must not pay for damage that precision does.
            twins = [
                Pair(run, self.run(self.fp32_trial(run.seed, steps, twin), "fp32 twin"))
                for run, _ in pairs
            ]
            if (against_twin := judge(twins, limits)).status != "passed":
                reason = f"{against_twin.reason} with equal settings"
                verdict = against_twin.replace(status="failed", reason=reason)
            twin_gap = against_twin.gap
        return Assessment(recipe, verdict, pairs, twin_gap)


def evidence_of(paired: Assessment, soak: Run, performance: Performance, seeds: int) -> Evidence:
    run, reference = paired.pairs[0]
    rooms = [room for room in (run.headroom, soak.headroom) if room is not None]
    scales = [scale for scale in (run.lowest_scale, soak.lowest_scale) if scale is not None]
    return Evidence(
        seeds=seeds,
        paired_seed=run.seed,
        paired_steps=run.steps,
        soak_steps=soak.steps,
        gap=paired.verdict.gap,
        final_loss=run.losses[-1],
        fp32_learns=learns(reference),
        fp32_initial_loss=reference.losses[0],
        fp32_best_loss=min(reference.losses),
        fp32_final_loss=reference.losses[-1],
        metric=run.metric,
        fp32_metric=reference.metric,
        headroom=min(rooms, default=None),
        lowest_loss_scale=min(scales, default=None),
        performance=performance,
    )
