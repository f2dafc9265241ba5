"""Putting a recipe to the test: paired runs, with controls and seeds as needed, and the soak."""

import logging
import math
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any

from autoprec.diagnosis.beyond_precision import only_in_this_run
from autoprec.diagnosis.device_asserts import FindAssert
from autoprec.diagnosis.run_diagnoser import unexplained
from autoprec.jobs.results import Evidence, Performance
from autoprec.process.executor import Executor, accident_in_fp32
from autoprec.process.messages import AccidentError
from autoprec.recipes.calls import Call
from autoprec.recipes.modes import Mode
from autoprec.recipes.recipe import Recipe
from autoprec.trials.basic_tasks import Trial
from autoprec.trials.plan import Control, Plan
from autoprec.verdict.findings import Diagnosis, Finding
from autoprec.verdict.judge import Doubt, Rules, Verdict, judge
from autoprec.verdict.learning import learns
from autoprec.verdict.limits import LIMITS
from autoprec.verdict.measures import Pair
from autoprec.verdict.metrics import MetricEvidence
from autoprec.verdict.runs import Run

logger = logging.getLogger(__name__)

_SEED_SPACING = 100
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
class RecipeResult:
    recipe: Recipe
    verdict: Verdict
    pair: Pair
    twin_gap: float | None = None
    """To fp32 with the recipe's optimizer changes, if it has any."""
    other_seeds: tuple["RecipeResult", ...] = ()
    """Where a miss called for more seeds, those that this one stands for."""

    @property
    def failed(self) -> bool:
        return self.verdict.status == "failed"

    @property
    def run(self) -> Run:
        return self.pair.run

    @property
    def runs(self) -> list[Run]:
        return [self.run, *(other.run for other in self.other_seeds)]

    @property
    def diagnosis(self) -> Diagnosis:
        """A run is diagnosed at any miss, also at one that the controls then explain."""
        return (self.run.diagnosis if self.failed else None) or Diagnosis()

    @property
    def findings(self) -> tuple[Finding, ...]:
        return self.diagnosis.findings


@dataclass
class RecipeTester:
    executor: Executor
    reference: Recipe
    """The fp32 settings that every recipe is held against."""
    split: int = 1
    """Pieces per batch, where fp32 does not fit the whole."""
    searching: bool = True
    """Trials may stop early and settle their loss scale, as a check's may not."""
    steps_ahead: int = 0
    """Roughly how many steps follow the current run, for the estimate of the time left."""
    _fp32_out_of_memory: Run | None = None

    @property
    def fp32_fits(self) -> bool:
        """Whether fp32 can run at all, if need be on split batches."""
        return self._fp32_out_of_memory is None

    @property
    def fp32_runs_whole(self) -> bool:
        return self.fp32_fits and self.split == 1 and not self.executor.allowances.saving

    @property
    def fp32_can_be_timed(self) -> bool:
        return self.fp32_fits and not self.executor.allowances.saving

    def seed(self, offset: int) -> int:
        return self.executor.method.seed + offset

    def full_length(self, recipe: Recipe) -> int:
        """The steps of the paired run that a recipe must pass in the end."""
        factor = LIMITS.half_optimizer_length if recipe.precision.half_optimizer else 1
        return factor * self.executor.method.steps

    def fp32_trial(
        self, seed: int, steps: int | None = None, recipe: Recipe | None = None
    ) -> Trial:
        recipe, steps = recipe or self.reference, steps or self.executor.method.steps
        plan = fp32_plan(recipe, seed, steps, of_script=self.executor.script is not None)
        return Trial(plan=plan.replace(split=self.split))

    def fit_in_memory(self, seed: int, steps: int | None = None) -> None:
        """Run the reference. While it runs out of memory, save some, or halve the batch."""
        profile = self.executor.profile
        most = min(_MOST_PIECES, profile.batch_size) if profile.splittable else 1
        while True:
            run = self.run(self.fp32_trial(seed, steps), "fp32 reference")
            if not (run.fault and run.fault.kind == "out-of-memory"):
                return
            if self.executor.save_memory():
                continue
            if 2 * self.split > most:
                self.split, self._fp32_out_of_memory = 1, run
                return
            self.split *= 2
            logger.info("fp32 runs out of memory; splitting each batch in %d", self.split)

    def reference_run(self, seed: int, steps: int | None = None) -> Run:
        if self._fp32_out_of_memory:
            return self._fp32_out_of_memory
        return self._sound_run(self.fp32_trial(seed, steps), "fp32 reference")

    def require_stable_reference(self, mode: Mode, seed: int, steps: int | None = None) -> None:
        """Before a mode is blamed for diverging: see that fp32 is not on the brink itself."""
        if self.fp32_fits:
            self.reference_run(seed, steps)
            for draw in range(LIMITS.controls):
                self._control(self.fp32_trial(seed, steps), mode, draw)

    def paired_trial(self, recipe: Recipe, seed: int, steps: int | None = None) -> Trial:
        steps = steps or self.executor.method.steps
        reference, rules = (
            self.reference_run(seed, steps),
            self._rules(recipe, self.reference, steps),
        )
        # A search for an eps fails many times, so each trial should be able to stop early.
        sampled = rules.compare_updates and recipe.eps and steps == self.executor.method.steps
        draws = range(LIMITS.update_controls if sampled and self.fp32_fits else 0)
        fp32 = self.fp32_trial(seed, steps)
        plan = Plan(
            recipe=recipe,
            seed=seed,
            steps=steps,
            split=self.split,
            fp32_fits=self.fp32_fits,
            reference=reference if self.fp32_fits else None,
            controls=tuple(self._control(fp32, recipe.precision, draw) for draw in draws),
            rules=rules,
            calls=reference.calls,
            seeks_metrics=bool(reference.metrics),
            prune=self.searching,
            settle_scale=self.searching and "loss_scale" not in self.executor.method.pin,
        )
        return Trial(plan=plan)

    def is_reference(self, recipe: Recipe, performance: Performance | None) -> bool:
        """Plain fp32 is, unless convolutions run in TF32 or the model autocasts by itself."""
        return (
            recipe == self.reference and performance is not None and not performance.reduced_share
        )

    def test_reference(self, seed: int) -> RecipeResult:
        run = self.reference_run(seed)
        verdict = Verdict(status="passed", reason="the reference")
        return RecipeResult(self.reference, verdict, Pair(run, run))

    def test(self, recipe: Recipe, seed: int, steps: int | None = None) -> RecipeResult:
        """On this seed. A miss that could be chance counts if most seeds have it, or all lag."""
        tried: list[RecipeResult] = []
        for other in further_seeds(seed, LIMITS.seeds):
            tried.append(self._test_on(recipe, other, steps or self.executor.method.steps))
            passes = [one for one in tried if not one.failed]
            misses = [one for one in tried if one.failed and not one.verdict.only_lags]
            left, majority = LIMITS.seeds - len(tried), LIMITS.seeds // 2 + 1
            if len(misses) >= majority or not all(one.verdict.may_be_chance for one in misses):
                deciding = misses[-1]
                break
            if passes and (passes == tried[:1] or len(misses) + left < majority):
                deciding = max(passes, key=lambda one: one.verdict.excess)  # not the luckiest
                break
        else:
            deciding = tried[-1]
        return replace(deciding, other_seeds=tuple(one for one in tried if one is not deciding))

    def soak(self, recipe: Recipe, calls: tuple[Call, ...] | None) -> Run:
        seed, steps = self.seed(SeedFor.SOAK), self.executor.method.steps
        plan = Plan(
            recipe=recipe,
            seed=seed,
            steps=steps,
            soak=True,
            fp32_fits=self.fp32_runs_whole,
            calls=calls,
        )
        trial = Trial(plan=plan)
        run = self.run(trial, f"soaking {recipe.precision}")
        ending = run.fault.summary if run.fault else f"finite for {run.steps} steps"
        logger.info("%s, soak on seed %d: %s", recipe.label(self.reference), seed, ending)
        return run

    def run(self, trial: Trial, activity: str) -> Run:
        plan = trial.plan
        if not self.executor.has_answer(trial):
            passes = (plan.steps + self.steps_ahead) * self.executor.method.accumulate * plan.split
            self.executor.progress.stage(f"{activity}, seed {plan.seed}", passes)
        try:
            run = self.executor.run(trial)
        except AccidentError as accident:
            run = Run(recipe=plan.recipe, seed=plan.seed, fault=accident.fault)
            return run.replace(diagnosis=self._likely_assert(run) or unexplained(run))
        return self._with_fp32_heard(plan, run)

    def _likely_assert(self, run: Run) -> Diagnosis | None:
        if not (run.fault and "assert" in (run.fault.detail or "")) or run.recipe.is_plain_fp32:
            return None
        with suppress(AccidentError):
            found = self.executor.run(FindAssert(recipe=run.recipe))
            return found if found.findings else None
        return None

    def _with_fp32_heard(self, plan: Plan, run: Run) -> Run:
        """A replay in fp32 inherits the run's state, so only fp32's own run can show it failing."""
        first = run.diagnosis.findings[0] if run.diagnosis and run.diagnosis.findings else None
        if not (first and first.cause == "invalid-math") or plan.recipe.is_plain_fp32:
            return run
        if self.fp32_fits:
            steps = max(plan.steps, first.step or 0)
            own = self.fp32_trial(plan.seed, steps, plan.recipe.twin).plan
            if self.run(Trial(plan=own.replace(soak=plan.soak)), "fp32 reference").fault:
                return run
        return run.replace(diagnosis=only_in_this_run(first, run.recipe))

    def _test_on(self, recipe: Recipe, seed: int, steps: int) -> RecipeResult:
        activity = recipe.label(self.reference)
        run = self.run(self.paired_trial(recipe, seed, steps), activity)
        if run.fault and run.diagnosis and run.diagnosis.is_divergence:
            self.require_stable_reference(recipe.precision, seed, steps)
        pair, verdict = self._judge(run, self.reference, steps)
        # A better learning rate or eps must not pay for damage that precision does.
        twin, twin_gap = recipe.twin, None
        for settings in dict.fromkeys([twin.replace(eps=self.reference.eps), twin]):
            if verdict.status == "passed" and settings not in (self.reference, recipe):
                _, other = self._judge(run, settings, steps)
                twin_gap = other.gap
                if other.status != "passed":
                    verdict = other.replace(
                        status="failed", reason=f"{other.reason} with equal settings"
                    )
        logger.info("%s, seed %d: %s (%s)", activity, seed, verdict.status, verdict.reason)
        if run.settled_scale and verdict.status != "failed":
            recipe = recipe.starting_at(run.settled_scale)
        return RecipeResult(recipe, verdict, pair, twin_gap)

    def _judge(self, run: Run, settings: Recipe, steps: int) -> tuple[Pair, Verdict]:
        """Against fp32 with these settings. Controls are added for as long as a miss wants them."""
        fp32, mode = self.fp32_trial(run.seed, steps, settings), run.recipe.precision
        if settings == self.reference:
            pair = Pair(run, self.reference_run(run.seed, steps))
        else:
            pair = Pair(run, self.run(fp32, "fp32 twin"))
        rules = self._rules(run.recipe, settings, steps)
        while (draw := len(pair.controls)) < (verdict := judge(pair, rules)).controls_wanted:
            logger.info("%s, seed %d: %s, so a control runs", mode, run.seed, verdict.reason)
            self.executor.prefetch(
                self._disturbed(fp32, mode, n) for n in range(verdict.controls_wanted)
            )
            try:
                pair = pair._replace(controls=(*pair.controls, self._control(fp32, mode, draw)))
            except ReferenceFailure:
                if settings == self.reference:
                    raise
                break  # it is the recipe's own settings that are unstable, so the miss stands
        return pair, verdict

    def _rules(self, recipe: Recipe, settings: Recipe, steps: int) -> Rules:
        same_schedule = set(recipe.twin.differences(settings)) <= {"eps"}
        other_optimizer = recipe.precision.half_weights or recipe.eps != settings.eps
        # A twin that shares a changed eps could not show what that eps has frozen.
        own_eps = settings.eps == self.reference.eps
        return Rules(
            tolerances=self.executor.method.tolerances,
            same_schedule=same_schedule,
            compare_updates=same_schedule and own_eps and other_optimizer,
            hold_final_loss=steps > self.executor.method.steps,
        )

    def _control(self, fp32: Trial, mode: Mode, draw: int) -> Run:
        return self._sound_run(self._disturbed(fp32, mode, draw), f"fp32 control {draw + 1}")

    def _disturbed(self, fp32: Trial, mode: Mode, draw: int) -> Trial:
        control = Control(disturbance=LIMITS.control_disturbance * mode.rounding, draw=draw)
        seeks = bool(self.run(fp32, "fp32 reference").metrics)
        return Trial(plan=fp32.plan.replace(control=control, seeks_metrics=seeks))

    def _sound_run(self, fp32: Trial, activity: str) -> Run:
        run = self.run(fp32, activity)
        if run.fault and run.fault.is_accident:
            raise accident_in_fp32(run.fault)
        if run.fault or run.diagnosis:
            raise ReferenceFailure(fp32.plan, run)
        return run


def fp32_plan(recipe: Recipe, seed: int, steps: int, *, of_script: bool) -> Plan:
    return Plan(recipe=recipe, seed=seed, steps=steps, strict=True, seeks_metrics=of_script)


def further_seeds(first: int, count: int) -> range:
    """From this one on, clear of those that have another use."""
    return range(first, first + count * _SEED_SPACING, _SEED_SPACING)


def evidence_of(paired: RecipeResult, soak: Run, performance: Performance, seeds: int) -> Evidence:
    run, reference, _ = paired.pair
    rooms = [room for room in (run.headroom, soak.headroom) if room is not None]
    scales = [scale for scale in (run.lowest_scale, soak.lowest_scale) if scale is not None]
    return Evidence(
        seeds=seeds,
        paired_seed=run.seed,
        paired_steps=run.steps,
        soak_steps=soak.steps,
        **figures_of(paired.verdict),
        final_loss=run.losses[-1],
        fp32_learns=learns(reference) and paired.verdict.doubt is not Doubt.SELF_MADE,
        fp32_initial_loss=reference.losses[0],
        fp32_best_loss=min(reference.losses),
        fp32_final_loss=reference.losses[-1],
        fp32_untrained_loss=reference.untrained_loss,
        metric=run.metric,
        fp32_metric=reference.metric,
        metrics=tuple(
            MetricEvidence(
                name=true.name,
                higher_is_better=true.higher_is_better,
                step=true.step,
                value=own.value if (own := run.metric_like(true)) else None,
                fp32_value=true.value,
            )
            for true in reference.metrics
            if math.isfinite(true.value)
        ),
        evaluates_finitely=evaluates_finitely([run, soak]),
        headroom=min(rooms, default=None),
        lowest_loss_scale=min(scales, default=None),
        performance=performance,
    )


def evaluates_finitely(runs: Iterable[Run]) -> bool | None:
    seen = [run.evaluates_finitely for run in runs if run.evaluates_finitely is not None]
    return all(seen) if seen else None


def figures_of(verdict: Verdict) -> dict[str, Any]:
    """What both witnesses showed, under the keys that a candidate and the evidence share."""
    own, control = verdict.gradients or (None, None)
    return {
        "gap": verdict.gap,
        "gap_scatter": verdict.scatter,
        "gradient_error": own,
        "control_gradient_error": control,
    }
