"""Taking one candidate from a first trial, through repair and simplifying, to confirmation."""

import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial

from autoprec.recipes.knobs import Effect, Fp8Scalings, Modules
from autoprec.recipes.recipe import KNOBS, Recipe
from autoprec.search.candidate import Candidate, State
from autoprec.search.reference import is_allowed, open_knobs
from autoprec.search.study import BATCH, PendingTrial, Study
from autoprec.search.switches import lost_switch
from autoprec.search.tester import RecipeResult, RecipeTester, ReferenceFailure, SeedFor
from autoprec.verdict.findings import Cause, Diagnosis
from autoprec.verdict.judge import same_step_speaks
from autoprec.verdict.runs import Run

logger = logging.getLogger(__name__)

_MOST_TRIALS = 12
_MOST_CONFIRMATIONS = 4
# A dynamic scale skips now and then in any run, which is not worth a further trial to avoid.
_HARMLESS_SKIPS = 2
# Faults of the workload, which no mode escapes.
_FATAL_CAUSES: tuple[Cause, ...] = ("bad-data", "invalid-math")


class CandidateTrials:
    """Each method runs trials of the study, and moves the candidate to its next state."""

    def __init__(self, tester: RecipeTester, study: Study) -> None:
        self._tester, self._study, self._executor = tester, study, tester.executor

    def try_as_it_is(self, candidate: Candidate) -> None:
        result = self._try(candidate, candidate.in_trials)
        fault = result.run.fault
        in_the_step = fault and fault.kind == "error" and fault.phase == "optimizer"
        if in_the_step and result.recipe.fused_optimizer:
            self._lose(candidate, ["fused_optimizer"], result.run, result.verdict.reason)
        else:
            self._adopt(candidate, result)

    def repair(self, candidate: Candidate) -> None:
        """Try the remedies, then let the sampler turn the knobs that can reach the fault."""
        base, remedies = candidate.in_trials, list(candidate.diagnosis.remedies)
        knobs = open_knobs(self._executor, candidate.diagnosis.knobs)
        suspects = [module for remedy in remedies for module in remedy.keep_fp32]
        logger.info("%s: repairing with %s", candidate, ", ".join(knobs) or "no knob in reach")
        while candidate.trials < _MOST_TRIALS:
            remedies = [
                remedy
                for remedy in remedies
                if is_allowed(self._executor, remedy, base)
                and not self._is_rejected(candidate, remedy)
            ]
            if remedies:
                batch = [self._study.enqueue(remedies.pop(0), self._tester.reference)]
            elif _with_a_range(knobs):
                batch = [self._study.explore([base], knobs, suspects) for _ in range(BATCH)]
            else:
                break
            self.prefetch(pending.recipe for pending in batch)
            candidate.trials += len(batch)
            results = [self._test(candidate, pending) for pending in batch]
            if passing := [result for result in results if not result.failed]:
                self._adopt(candidate, min(passing, key=lambda found: self._changes(found.recipe)))
                return
            for result in results:
                self._note_failure(candidate, result.recipe, result.run)
                # Mending one fault may uncover the next, whose remedy builds on this recipe.
                remedies[:0] = result.diagnosis.remedies
            nearest = min(results, key=lambda result: result.verdict.excess)
            if candidate.trial is None or nearest.verdict.excess < candidate.trial.verdict.excess:
                candidate.trial, candidate.in_trials = nearest, nearest.recipe
                candidate.failure = nearest.verdict.reason
        candidate.state = State.GIVEN_UP

    def explore(self, candidates: Sequence[Candidate], trials: int) -> None:
        """Let the sampler roam over these and every knob until the study has this many trials."""
        by_variant = {c.start.variant: c for c in candidates if c.trial or c.in_the_running}
        for candidate in by_variant.values():
            if candidate.state is State.UNTRIED and len(self._study.summaries) < trials:
                self.try_as_it_is(candidate)
        repairs = [name for name, knob in KNOBS.items() if knob.effect is not Effect.SPEED]
        knobs = open_knobs(self._executor, _with_a_range(repairs))
        while by_variant and (left := trials - len(self._study.summaries)) > 0:
            bases = [candidate.in_trials for candidate in by_variant.values()]
            batch = [self._study.explore(bases, knobs) for _ in range(min(BATCH, left))]
            self.prefetch(pending.recipe for pending in batch)
            for pending in batch:
                candidate = by_variant[pending.recipe.variant]
                result = self._test(candidate, pending)
                mendable = candidate.state in (State.FAILED, State.GIVEN_UP) and candidate.trial
                if mendable and not (result.failed or self._is_rejected(candidate, pending.recipe)):
                    self._adopt(candidate, result)

    def prefetch(self, recipes: Iterable[Recipe]) -> None:
        seed = self._tester.seed(SeedFor.SEARCH)
        self._executor.prefetch(self._tester.paired_trial(recipe, seed) for recipe in recipes)

    def simplify(self, candidate: Candidate) -> None:
        """Undo each change that the pass does not need."""
        for knob in candidate.in_trials.changes(candidate.start):
            simpler = candidate.in_trials.replace(**{knob: getattr(candidate.start, knob)})
            if not self._is_rejected(candidate, simpler):
                result = self._try(candidate, simpler)
                if result.failed:
                    candidate.rejected.add(self._essence(simpler))
                else:
                    self._adopt(candidate, result)

    def confirm(self, candidate: Candidate) -> None:
        """Pass as the recipe will be saved, speed switches and all, then soak on another seed."""
        tester, trial = self._tester, candidate.trial
        assert trial is not None
        tester.steps_ahead = 2 * self._executor.method.steps
        seed = trial.run.seed
        if self._needs_fresh_seed(trial):
            seed = tester.seed(SeedFor.CONFIRMATION) + len(candidate.seeds)
        paired = partial(self._paired_as_saved, candidate, trial, seed)
        if (confirmation := paired(candidate.recipe)).failed:
            if not (plain := paired(candidate.in_trials)).failed:
                lost = self._culprits(candidate, lambda recipe: paired(recipe).failed)
                self._lose(candidate, lost, confirmation.run, confirmation.verdict.reason)
                return
            candidate.seeds.append(seed)
            self._adopt(candidate, plain)
            if len(candidate.seeds) >= _MOST_CONFIRMATIONS:
                candidate.state = State.GIVEN_UP
            return
        candidate.in_trials = confirmation.recipe.switched(*candidate.deferred, on=False)

        tester.steps_ahead = 0
        soaked = partial(tester.soak, calls=confirmation.pair.reference.calls)
        if _has_failed(soak := soaked(candidate.recipe)):
            plain_soak = soaked(candidate.in_trials) if candidate.deferred else soak
            if not _has_failed(plain_soak):
                lost = self._culprits(candidate, lambda recipe: _has_failed(soaked(recipe)))
                self._lose(candidate, lost, soak, _summary(soak))
                return
            if plain_soak.diagnosis and plain_soak.diagnosis.is_divergence:
                tester.require_stable_reference(candidate.mode, soak.seed)
            self._fail(candidate, plain_soak, _summary(plain_soak))
            return
        candidate.state, candidate.confirmation, candidate.soak = (
            State.CONFIRMED,
            confirmation,
            soak,
        )

    def _paired_as_saved(
        self, candidate: Candidate, trial: RecipeResult, seed: int, recipe: Recipe
    ) -> RecipeResult:
        """The saved recipe must be the one that was tested, starting scale and all."""
        tester = self._tester
        if trial.verdict.status != "passed" or tester.is_reference(recipe, candidate.performance):
            return replace(trial, recipe=recipe)
        result, steps = trial, tester.full_length(recipe)
        if (seed, recipe) != (trial.run.seed, trial.recipe):
            result = tester.test(recipe, seed, steps)
        while not result.failed and (settled := self._settled(result)) != result.recipe:
            result = tester.test(settled, seed, steps)
        return result

    def _culprits(self, candidate: Candidate, fails: Callable[[Recipe], bool]) -> tuple[str, ...]:
        """The one deferred switch that the recipe passes without, or else all of them."""
        for name in candidate.deferred:
            if not fails(candidate.recipe.switched(name, on=False)):
                return (name,)
        return candidate.deferred

    def _lose(self, candidate: Candidate, switches: Sequence[str], run: Run, reason: str) -> None:
        findings = run.diagnosis.findings if run.diagnosis else ()
        source = next((finding.source for finding in findings), None)
        problem = (run.fault and run.fault.detail) or reason
        candidate.findings += [lost_switch(name, problem, source) for name in switches]
        candidate.deferred = tuple(name for name in candidate.deferred if name not in switches)
        candidate.start = candidate.start.switched(*switches, on=False)
        candidate.in_trials = candidate.in_trials.switched(*switches, on=False)
        logger.info("%s: fails with %s", candidate, ", ".join(switches))
        if candidate.is_plain_fp32:  # which is a candidate already
            candidate.state, candidate.failure = State.GIVEN_UP, reason

    def _needs_fresh_seed(self, trial: RecipeResult) -> bool:
        """One seed will do where the same step vouches for the recipe, and nothing was fitted."""
        recipe = trial.recipe
        if trial.run is trial.pair.reference:
            return False
        fitted = recipe.twin != self._tester.reference
        return recipe.precision.half_optimizer or fitted or not same_step_speaks(trial.run)

    def _try(self, candidate: Candidate, recipe: Recipe) -> RecipeResult:
        return self._test(candidate, self._study.enqueue(recipe, self._tester.reference))

    def _test(self, candidate: Candidate, pending: PendingTrial) -> RecipeResult:
        tester, recipe = self._tester, pending.recipe
        seed, steps = tester.seed(SeedFor.SEARCH), self._executor.method.steps
        longer = tester.full_length(recipe)
        tester.steps_ahead = 2 * steps + (2 * longer if longer > steps else 0)
        if tester.is_reference(recipe, candidate.performance):
            result = tester.test_reference(seed)
        else:
            result = tester.test(recipe, seed)
        for seen in candidate.seeds:
            if not result.failed:
                result = tester.test(recipe, seen, tester.full_length(recipe))
        self._study.tell(
            pending,
            result.verdict,
            cost=candidate.rank + self._changes(recipe) / 10,
            pruned=result.failed and result.run.steps < steps,
        )
        return result

    def _adopt(self, candidate: Candidate, result: RecipeResult) -> None:
        candidate.trial, candidate.in_trials = result, result.recipe
        if result.failed:
            self._fail(candidate, result.run, result.verdict.reason)
            return
        candidate.in_trials = self._settled(result)
        candidate.state, candidate.changes = State.PASSED, self._changes(result.recipe)

    def _fail(self, candidate: Candidate, run: Run, reason: str) -> None:
        candidate.state, candidate.failure = State.FAILED, reason
        candidate.diagnosis = run.diagnosis or Diagnosis()
        self._note_failure(candidate, candidate.in_trials, run)

    def _note_failure(self, candidate: Candidate, recipe: Recipe, run: Run) -> None:
        candidate.rejected.add(self._essence(recipe))
        diagnosis = run.diagnosis or Diagnosis()
        for finding in diagnosis.findings:
            if finding.cause in _FATAL_CAUSES:
                raise ReferenceFailure(self._tester.fp32_trial(run.seed).plan, run)
            places = [(known.cause, known.phase, known.module) for known in candidate.findings]
            if (finding.cause, finding.phase, finding.module) not in places:
                candidate.findings.append(finding)
                logger.info("%s: found %s (%s)", candidate, finding.cause, finding.place)
        for knob in diagnosis.knobs:
            candidate.motives.setdefault(knob, diagnosis.findings[0])

    def _settled(self, result: RecipeResult) -> Recipe:
        """The recipe with a starting scale that needs few skips, and a notch to spare."""
        recipe = result.recipe
        skipped = [run.lowest_scale or 1.0 for run in result.runs if run.skips > _HARMLESS_SKIPS]
        if not skipped or not recipe.loss_scale or "loss_scale" in self._executor.method.pin:
            return recipe
        floor = min(1.0, recipe.loss_scale.init)
        return recipe.starting_at(max(min(skipped) / 2, floor))

    def _changes(self, recipe: Recipe) -> int:
        return len(recipe.repairs(self._tester.reference))

    def _essence(self, recipe: Recipe) -> Recipe:
        """The recipe without what does not count as a change."""
        changed = [*recipe.changes(self._tester.reference), "autocast_cache"]
        plain = self._tester.reference.in_mode(recipe.precision)
        return plain.replace(**{knob: getattr(recipe, knob) for knob in changed})

    def _is_rejected(self, candidate: Candidate, recipe: Recipe) -> bool:
        return self._essence(recipe) in candidate.rejected


def _with_a_range(knobs: Iterable[str]) -> list[str]:
    """Modules and fp8's layers come from a diagnosis; a sampler would choose blindly."""
    return [name for name in knobs if not isinstance(KNOBS[name].values, Modules | Fp8Scalings)]


def _has_failed(soak: Run) -> bool:
    return bool(soak.fault or soak.diagnosis)


def _summary(soak: Run) -> str:
    return soak.fault.summary if soak.fault else "diverges"
