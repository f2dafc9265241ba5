"""One pass of a real run held against fp32, and the repair for one that fails."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property

from autoprec.core.user_code import UserCodeError, is_out_of_memory
from autoprec.diagnosis.beyond_precision import bad_data, in_fp32_too
from autoprec.diagnosis.fp32_modules import covers
from autoprec.diagnosis.non_finite import find_culprit
from autoprec.diagnosis.replay import Trace, replay
from autoprec.diagnosis.step_diagnoser import StepDiagnoser
from autoprec.healing.fewest_modules import fewest_modules
from autoprec.recipes.modes import Mode
from autoprec.recipes.recipe import Recipe
from autoprec.torch_compat.patching import Patches
from autoprec.trials.same_step import Gradients, SameStepTest, summary
from autoprec.trials.taped_step import TapedStep
from autoprec.verdict.findings import Diagnosis, Finding
from autoprec.verdict.limits import LIMITS
from autoprec.verdict.measures import Comparison, gradients

_NEARBY_POINTS, _KEPT_NEARBY = 2, 0.25


class Judgement(Enum):
    HEALTHY = auto()
    UNDECIDED = auto()
    """The loss scale was too high, or fp32 has no gradient to compare with."""
    FAILS_IN_FP32 = auto()
    ONLY_THE_LOSS_FAILS = auto()
    """In fp32 too, as when one of its terms is the mean of nothing."""
    MISSES = auto()
    NOT_FINITE = auto()
    """Or it raises."""
    IMPOSSIBLE = auto()
    """The pass could not be replayed."""


@dataclass(frozen=True)
class Repair:
    recipe: Recipe | None
    """None if no set of modules will do."""
    cause: str


class Audit:
    """Use it while the model is set aside."""

    def __init__(self, step: TapedStep, number: int) -> None:
        self._step, self._number, self._recipe = step, number, step.precision.recipe
        self._diagnoser = StepDiagnoser(step, number)

    def why_fp32_fails(self) -> str:
        step = self._step
        diagnosis = bad_data(step, None) or in_fp32_too(self._fp32, step, None)
        return _described(diagnosis.findings[0])

    def repair(self, *, may_rescale: bool) -> Repair:
        """The diagnosis's remedies come first. Each is tried on this pass."""
        try:
            diagnosis = self._diagnosis() or Diagnosis()
        except RuntimeError as error:  # a trace takes more memory than a plain pass
            if not is_out_of_memory(error):
                raise
            diagnosis = Diagnosis()
        remedies = (
            remedy
            for remedy in self._remedies(diagnosis)
            if remedy != self._recipe
            if may_rescale or not self.rescales(remedy)
        )
        found = next(filter(self._mends, remedies), None)
        is_explained = diagnosis.findings and (found is None or _follows(found, diagnosis))
        return Repair(found, _described(diagnosis.findings[0]) if is_explained else self._symptom())

    @cached_property
    def _fp32(self) -> Trace:
        return replay(self._step, None, scale=self._diagnoser.lowest_scale)

    def rescales(self, remedy: Recipe) -> bool:
        return remedy.loss_scale != self._recipe.loss_scale

    def _remedies(self, diagnosis: Diagnosis) -> Iterator[Recipe]:
        recipe, model = self._recipe, self._step.precision.model
        yield recipe.replace(autocast_cache=False)
        if recipe.fp8:
            yield recipe.in_mode(Mode.BF16_MIXED).replace(keep_fp32=recipe.keep_fp32)
        yield from diagnosis.remedies

        def keeping(names: frozenset[str]) -> Recipe:
            outer = (name for name in recipe.keep_fp32 if not covers(names, name))
            return recipe.replace(keep_fp32=(*outer, *sorted(names)))

        kept = fewest_modules(model, lambda names: bool(names) and self._mends(keeping(names)))
        inside = {w for name in kept or () for w in model.get_submodule(name).parameters()}
        if kept and len(inside) < len(list(model.parameters())):
            yield keeping(kept)

    def _diagnosis(self) -> Diagnosis | None:
        return self._diagnoser.of_non_finite(self._fp32)

    def _symptom(self) -> str:
        return "The result is not finite."

    def _mends(self, recipe: Recipe) -> bool:
        raise NotImplementedError


class CallAudit(Audit):
    """Of a call that has raised, or has returned NaN or inf. There is no loss yet."""

    def judge(self) -> Judgement:
        if not self._fp32.clean:
            return Judgement.FAILS_IN_FP32
        return Judgement.HEALTHY if self._mends(self._recipe) else Judgement.NOT_FINITE

    def _mends(self, recipe: Recipe) -> bool:
        trace = replay(self._step, recipe)
        return trace.clean and find_culprit(trace, lambda module: 1.0) is None


class PassAudit(Audit):
    """Of a whole pass, by the same-step test."""

    def __init__(self, step: TapedStep, number: int, test: SameStepTest) -> None:
        super().__init__(step, number)
        self._test = test
        self._true: Gradients = {}
        self.comparison: Comparison | None = None
        self.excess = 0.0
        """How many times its limit the error is, where a control was needed."""

    def judge(self, *, has_failed: bool, is_usual: Callable[[Comparison], bool]) -> Judgement:
        """A miss that `is_usual` passes with no control."""
        precision = self._step.precision
        if (true := self._test.in_fp32(self._step)) is None:
            return Judgement.FAILS_IN_FP32
        self._true = true
        if not precision.is_loss_finite() and not math.isfinite(self._fp32.loss):
            return Judgement.ONLY_THE_LOSS_FAILS
        own = None if has_failed else self._under(self._recipe, precision.scale_of_a_pass)
        if own is None:
            at_lowest = self._under(self._recipe, self._diagnoser.lowest_scale)
            return Judgement.NOT_FINITE if at_lowest is None else Judgement.UNDECIDED
        if (comparison := self._compared(own, with_control=False)) is None:
            return Judgement.UNDECIDED
        self.comparison = comparison
        if comparison.excess <= LIMITS.audit_margin or is_usual(comparison):
            return Judgement.HEALTHY
        controlled = self._compared(own, with_control=True)
        self.excess = controlled.excess if controlled else 0.0
        if self.excess <= LIMITS.audit_margin:
            return Judgement.HEALTHY
        misses = all(self._misses_nearby(seed, comparison) for seed in range(_NEARBY_POINTS))
        return Judgement.MISSES if misses else Judgement.UNDECIDED

    def _misses_nearby(self, seed: int, miss: Comparison) -> bool:
        """A ReLU that rounding has flipped is flipped only at these very weights."""
        test, step = self._test, self._step
        with Patches() as patches:
            patches.set_attribute(test, "nudge", seed)
            true, own = (
                test.in_fp32(step),
                self._under(self._recipe, step.precision.scale_of_a_pass),
            )
        distances = own and true and test.distances_of(own, true, step, None)
        return (
            not distances or gradients(summary([distances], 0)).excess > _KEPT_NEARBY * miss.excess
        )

    def _compared(self, own: Gradients, *, with_control: bool) -> Comparison | None:
        seed = self._number if with_control else None
        distances = self._test.distances_of(own, self._true, self._step, seed)
        return gradients(summary([distances], self._number)) if distances else None

    def _under(self, recipe: Recipe, scale: float) -> Gradients | None:
        try:
            return self._test.under(self._step, recipe, scale)
        except UserCodeError as error:
            if is_out_of_memory(error.__cause__):
                raise
            return None

    def _diagnosis(self) -> Diagnosis | None:
        if (found := super()._diagnosis()) or not self.comparison:
            return found
        self._diagnoser.sensitive = self._test.sensitive or ()
        scale = self._step.precision.scale_of_a_pass
        return self._diagnoser.of_drift(scale, self.comparison.tensor)

    def _symptom(self) -> str:
        if self.comparison is None:
            return "The gradients are not finite."
        return f"Against fp32: {self.comparison.complaint}."

    def _mends(self, recipe: Recipe) -> bool:
        """At the highest of a few scales that does not overflow."""
        precision, scaling = self._step.precision, recipe.loss_scale
        scales = [precision.loss_scale, LIMITS.comfortable_scale, self._diagnoser.lowest_scale]
        if not scaling or not scaling.dynamic or self.rescales(recipe):
            scales = [scaling.init if scaling else 1.0]
        scales = sorted({min(scale, scales[0]) for scale in scales}, reverse=True)
        found = (self._under(recipe, scale / precision.accumulate) for scale in scales)
        if (own := next((one for one in found if one is not None), None)) is None:
            return False
        comparison = self._compared(own, with_control=True)
        return comparison is None or not comparison.missed


def _follows(remedy: Recipe, diagnosis: Diagnosis) -> bool:
    """Rounding is everywhere, so it is the cause only where the remedy has taken it away."""
    finding = diagnosis.findings[0]
    is_elsewhere = finding.cause == "rounding" and not covers(
        remedy.keep_fp32, finding.module or ""
    )
    return remedy in diagnosis.remedies and not is_elsewhere


def _described(finding: Finding) -> str:
    place = ", ".join(filter(None, [finding.module, finding.source]))
    return f"{finding.cause.capitalize()}{f' in {place}' if place else ''}: {finding.message}"
