"""Taking one mode from a first trial, through repair and simplifying, to confirmation."""

from collections.abc import Sequence

from autoprec.core.modes import Mode
from autoprec.core.recipe import KNOBS, Knob, Recipe
from autoprec.core.runs import Diagnosis, Run
from autoprec.core.verdict import same_step_speaks
from autoprec.diagnosis.assessor import Assessment, Assessor, ReferenceFailure, SeedFor
from autoprec.tuning.ranking import Contender, State
from autoprec.tuning.reference import is_allowed, open_knobs
from autoprec.tuning.study import BATCH, Study, Ticket

MOST_TRIALS_PER_MODE = 12
_MOST_CONFIRMATIONS = 4
# Faults of the workload, which no mode escapes.
_FATAL_CAUSES = ("bad-data", "invalid-math")


class Search:
    def __init__(self, assessor: Assessor, study: Study) -> None:
        self._assessor, self._study, self._lab = assessor, study, assessor.lab

    def advance(self, contender: Contender) -> State:
        """Take the contender's next step, and say where that leaves it."""
        steps = self._lab.method.steps
        longer = self._assessor.full_length(contender.recipe)
        self._assessor.steps_ahead = 2 * steps + (2 * longer if longer > steps else 0)
        if contender.state == "untried":
            self._adopt(contender, self._try(contender, contender.recipe))
        elif contender.state == "failed":
            self._repair(contender)
        else:
            self._simplify(contender)
            self._confirm(contender)
        return contender.state

    def explore(self, contenders: Sequence[Contender], trials: int) -> None:
        """Let the sampler roam over every mode and knob until the study has this many trials."""
        for contender in contenders:
            if contender.state == "untried" and len(self._study.summaries) < trials:
                self.advance(contender)
        by_mode = {contender.mode: contender for contender in contenders}
        knobs = open_knobs(self._lab, [knob for knob in KNOBS if knob != "keep_fp32"])
        while by_mode and (left := trials - len(self._study.summaries)) > 0:
            bases = {mode: contender.recipe for mode, contender in by_mode.items()}
            tickets = [self._study.explore(bases, knobs) for _ in range(min(BATCH, left))]
            self._prefetch(tickets)
            for ticket in tickets:
                contender = by_mode[ticket.recipe.precision]
                assessment = self._assess(contender, ticket)
                mendable = contender.state in ("failed", "given-up") and contender.trial
                if (
                    mendable
                    and not assessment.failed
                    and not self._is_rejected(contender, ticket.recipe)
                ):
                    self._adopt(contender, assessment)

    def _repair(self, contender: Contender) -> None:
        """Try the remedies, then let the sampler turn the knobs that can reach the fault."""
        base, knobs = contender.recipe, contender.diagnosis.knobs
        remedies = list(contender.diagnosis.remedies)
        suspects = [module for remedy in remedies for module in remedy.keep_fp32]
        while contender.trials < MOST_TRIALS_PER_MODE:
            remedies = [
                remedy
                for remedy in remedies
                if is_allowed(self._lab, remedy, base) and not self._is_rejected(contender, remedy)
            ]
            dials = open_knobs(self._lab, knobs)
            if remedies:
                tickets = [self._study.enqueue(remedies.pop(0), self._assessor.reference)]
            elif set(dials) - {"keep_fp32"}:
                tickets = [
                    self._study.explore({base.precision: base}, dials, suspects)
                    for _ in range(BATCH)
                ]
            else:
                break
            self._prefetch(tickets)
            contender.trials += len(tickets)
            assessments = [self._assess(contender, ticket) for ticket in tickets]
            if passing := [assessment for assessment in assessments if not assessment.failed]:
                self._adopt(contender, min(passing, key=lambda found: self._changes(found.recipe)))
                return
            for assessment in assessments:
                self._note_failure(contender, assessment.recipe, assessment.run)
                # Curing one fault may uncover the next, whose remedy builds on this recipe.
                remedies[:0] = assessment.diagnosis.remedies
            nearest = min(assessments, key=_distance_from_passing)
            if contender.trial is None or _distance_from_passing(nearest) < _distance_from_passing(
                contender.trial
            ):
                contender.trial, contender.recipe = nearest, nearest.recipe
                contender.reason = nearest.verdict.reason
        contender.state = "given-up"

    def _simplify(self, contender: Contender) -> None:
        """Undo each change that the pass does not need."""
        plain = self._assessor.reference.in_mode(contender.mode)
        for knob in contender.recipe.changes(self._assessor.reference):
            simpler = contender.recipe.replace(**{knob: getattr(plain, knob)})
            if not self._is_rejected(contender, simpler):
                assessment = self._try(contender, simpler)
                if assessment.failed:
                    contender.rejected.add(self._essence(simpler))
                else:
                    self._adopt(contender, assessment)

    def _confirm(self, contender: Contender) -> None:
        """Pass as the recipe will be saved, then soak on another seed."""
        assessor, trial = self._assessor, contender.trial
        assert trial is not None
        assessor.steps_ahead = 2 * self._lab.method.steps
        confirmation, seed = trial, trial.run.seed
        if self._needs_fresh_seed(trial):
            seed = assessor.seed(SeedFor.CONFIRMATION) + len(contender.seeds)
        is_reference = assessor.is_reference(contender.recipe, contender.performance)
        if trial.verdict.status == "passed" and not is_reference:
            steps = assessor.full_length(contender.recipe)
            if (seed, contender.recipe) != (trial.run.seed, trial.recipe):
                confirmation = assessor.assess(contender.recipe, seed, steps)
            # The saved recipe must be the one that was tested, starting scale and all.
            while not confirmation.failed:
                contender.recipe = self._settled(confirmation)
                if contender.recipe == confirmation.recipe:
                    break
                confirmation = assessor.assess(contender.recipe, seed, steps)
        if confirmation.failed:
            contender.seeds.append(seed)
            contender.trial = confirmation
            self._fail(contender, confirmation.run, confirmation.verdict.reason)
            if len(contender.seeds) >= _MOST_CONFIRMATIONS:
                contender.state = "given-up"
            return
        assessor.steps_ahead = 0
        soak = assessor.soak(contender.recipe)
        if soak.diagnosis and soak.diagnosis.is_divergence:
            assessor.require_stable_reference(contender.mode, soak.seed)
        if soak.fault or soak.diagnosis:
            self._fail(contender, soak, soak.fault.summary if soak.fault else "diverges")
        else:
            contender.state, contender.confirmation, contender.soak = (
                "confirmed",
                confirmation,
                soak,
            )

    def _needs_fresh_seed(self, trial: Assessment) -> bool:
        """One seed will do where the same step vouches for the recipe, and nothing was fitted."""
        recipe = trial.recipe
        fitted = recipe.in_mode(Mode.FP32) != self._assessor.reference
        return recipe.precision.half_optimizer or fitted or not same_step_speaks(trial.run)

    def _try(self, contender: Contender, recipe: Recipe) -> Assessment:
        return self._assess(contender, self._study.enqueue(recipe, self._assessor.reference))

    def _assess(self, contender: Contender, ticket: Ticket) -> Assessment:
        assessor, recipe = self._assessor, ticket.recipe
        seed = assessor.seed(SeedFor.SEARCH)
        if assessor.is_reference(recipe, contender.performance):
            assessment = assessor.assess_reference(seed)
        else:
            assessment = assessor.assess(recipe, seed)
        for seen in contender.seeds:
            if not assessment.failed:
                assessment = assessor.assess(recipe, seen, assessor.full_length(recipe))
        self._study.tell(
            ticket,
            assessment.verdict,
            cost=contender.rank + self._changes(recipe) / 10,
            pruned=assessment.failed and assessment.run.steps < self._lab.method.steps,
        )
        return assessment

    def _prefetch(self, tickets: Sequence[Ticket]) -> None:
        seed = self._assessor.seed(SeedFor.SEARCH)
        self._lab.prefetch(self._assessor.paired_trial(ticket.recipe, seed) for ticket in tickets)

    def _adopt(self, contender: Contender, assessment: Assessment) -> None:
        contender.trial, contender.recipe = assessment, assessment.recipe
        if assessment.failed:
            self._fail(contender, assessment.run, assessment.verdict.reason)
            return
        contender.recipe = self._settled(assessment)
        contender.state, contender.changes = "passed", self._changes(assessment.recipe)

    def _fail(self, contender: Contender, run: Run, reason: str) -> None:
        contender.state, contender.reason = "failed", reason
        contender.diagnosis = run.diagnosis or Diagnosis()
        contender.first_failure = contender.first_failure or run
        self._note_failure(contender, contender.recipe, run)

    def _note_failure(self, contender: Contender, recipe: Recipe, run: Run) -> None:
        contender.rejected.add(self._essence(recipe))
        diagnosis = run.diagnosis or Diagnosis()
        for finding in diagnosis.findings:
            if finding.cause in _FATAL_CAUSES:
                raise ReferenceFailure(self._assessor.fp32_trial(run.seed).plan, run)
            places = [(known.cause, known.phase, known.module) for known in contender.findings]
            if (finding.cause, finding.phase, finding.module) not in places:
                contender.findings.append(finding)
        for knob in diagnosis.knobs:
            contender.motives.setdefault(knob, diagnosis.findings[0])

    def _settled(self, assessment: Assessment) -> Recipe:
        """The recipe with a starting scale that needs no skips, and a notch to spare."""
        recipe = assessment.recipe
        skipped = [run.lowest_scale or 1.0 for run in assessment.runs if run.skips]
        if not skipped or not recipe.loss_scale or "loss_scale" in self._lab.method.pin:
            return recipe
        floor = min(1.0, recipe.loss_scale.init)
        return recipe.starting_at(max(min(skipped) / 2, floor))

    def _changes(self, recipe: Recipe) -> int:
        return len(recipe.changes(self._assessor.reference))

    def _essence(self, recipe: Recipe) -> Recipe:
        """The recipe without what does not count as a change."""
        changed: list[Knob] = recipe.changes(self._assessor.reference)
        plain = self._assessor.reference.in_mode(recipe.precision)
        return plain.replace(**{knob: getattr(recipe, knob) for knob in changed})

    def _is_rejected(self, contender: Contender, recipe: Recipe) -> bool:
        return self._essence(recipe) in contender.rejected


def _distance_from_passing(assessment: Assessment) -> float:
    return assessment.verdict.excess
