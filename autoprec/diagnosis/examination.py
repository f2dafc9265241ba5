"""Examining a model at the moment it failed: the finding, and remedies tried on the spot."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch

from autoprec.core import wording
from autoprec.core.findings import Finding
from autoprec.core.growth import PeakHistory
from autoprec.core.modes import FP16_MAX
from autoprec.core.recipe import Recipe
from autoprec.core.runs import Diagnosis
from autoprec.core.verdict import MIN_HEADROOM
from autoprec.core.wording import parameter_share
from autoprec.diagnosis.beyond_precision import outlying_sample, phase_of
from autoprec.diagnosis.cure import Cure, Kept
from autoprec.diagnosis.defects import Defect, number
from autoprec.diagnosis.drift import Drift, drift
from autoprec.diagnosis.non_finite import find_defect
from autoprec.diagnosis.replay import Trace, replay
from autoprec.trials.trainee import Moment, Trainee

# A cure leaves more room than the verdict asks for, because other batches will go higher.
_CURED_HEADROOM = 3.0
# Likewise it should not leave the loss scale on the brink, if that comes cheap.
_COMFORTABLE_SCALE, _WORTH_PAYING = 128.0, 0.05
# Healthy gradients are 0.1-3% from fp32's.
_HEALTHY_ERROR, _CURED_ERROR_SHARE = 0.05, 0.25
_GRADIENT_PEAK = 2.0**13


@dataclass
class Examination:
    trainee: Trainee
    recipe: Recipe
    moment: Moment
    step: int | None
    others: Sequence[Moment] = ()
    """Further passes that a cure must survive, in train and in eval mode."""
    history: PeakHistory = field(default_factory=PeakHistory)

    @property
    def lowest_scale(self) -> float:
        """The lowest loss scale that the recipe may fall to."""
        scaling = self.recipe.loss_scale
        if scaling is None:
            return 1.0
        return scaling.collapse_point if scaling.dynamic else scaling.init

    def of_non_finite(self, fp32: Trace) -> Diagnosis | None:
        """An exception, an inf, a NaN, or a value near the limit or growing toward it."""
        trace = replay(self.trainee, self.moment, self.recipe, scale=self.lowest_scale)
        defect = find_defect(trace, lambda module: FP16_MAX / MIN_HEADROOM, fp32)
        defect = defect or find_defect(trace, self._allowed(MIN_HEADROOM), fp32)
        if defect is None:
            return None
        cure = self._cure_at(self.lowest_scale)
        kept = cure.find(frozenset(self.recipe.keep_fp32))
        scaling = self.recipe.loss_scale
        if kept and scaling and scaling.dynamic and scaling.init >= _COMFORTABLE_SCALE:
            roomier = self._cure_at(_COMFORTABLE_SCALE, with_others=False).find(kept)
            if roomier and cure.share(roomier) <= cure.share(kept) + _WORTH_PAYING:
                kept = roomier
        diagnosis = self._with_fp32_modules(defect, cure, kept)
        return self._or_lower_scale(diagnosis) if defect.in_backward else diagnosis

    def of_drift(self, scale: float) -> Diagnosis:
        """Finite values that have strayed from fp32's."""
        fp32 = replay(self.trainee, self.moment, None, scale=scale, keep_samples=True)
        trace = replay(self.trainee, self.moment, self.recipe, scale=scale, keep_samples=True)
        found = drift(trace, fp32)
        if not fp32.clean or not trace.clean:
            return Diagnosis()
        measured = Diagnosis(gradient_error=found.gradient_error)
        if found.gradient_error < _HEALTHY_ERROR or self.recipe.precision.half is None:
            return measured
        cured_below = max(_HEALTHY_ERROR, _CURED_ERROR_SHARE * found.gradient_error)
        diagnosis = self._with_higher_scale(trace, found, cured_below)
        if diagnosis is None and found.defect:

            def defect_with(kept: Kept) -> Defect | None:
                recipe = self.recipe.replace(keep_fp32=tuple(kept))
                again = replay(self.trainee, self.moment, recipe, scale=scale, keep_samples=True)
                left = drift(again, fp32)
                return None if left.gradient_error < cured_below else left.defect or found.defect

            cure = Cure(self.trainee.model, defect_with)
            kept = cure.find(frozenset(self.recipe.keep_fp32))
            effect = f" The gradients end up {found.gradient_error:.0%} off."
            diagnosis = self._with_fp32_modules(found.defect, cure, kept, effect)
        return (diagnosis or measured).replace(gradient_error=found.gradient_error)

    def _allowed(self, headroom: float) -> Callable[[str | None], float]:
        ahead = self.history.growth_ahead()
        return lambda module: FP16_MAX / max(headroom, MIN_HEADROOM * ahead.get(module, 1.0))

    def _cure_at(self, scale: float, *, with_others: bool = True) -> Cure:
        allowed = self._allowed(_CURED_HEADROOM)
        passes = [(self.moment, scale), *((m, None) for m in self.others if with_others)]

        def defect_with(kept: Kept) -> Defect | None:
            recipe = self.recipe.replace(keep_fp32=tuple(kept))
            traces = (replay(self.trainee, moment, recipe, scale=scale) for moment, scale in passes)
            return next(filter(None, (find_defect(trace, allowed) for trace in traces)), None)

        return Cure(self.trainee.model, defect_with)

    def _with_fp32_modules(
        self, defect: Defect, cure: Cure, kept: Kept | None, effect: str = ""
    ) -> Diagnosis:
        before = frozenset(self.recipe.keep_fp32)
        # Trials decide: what cures this batch may not cure them all, and the other way round.
        sets = [kept, *cure.options(defect, kept)[:2]] if kept else cure.options(defect, before)[:1]
        remedies = [self.recipe.replace(keep_fp32=cure.in_model_order(s)) for s in sets]
        advice = []
        if kept:
            names = ", ".join(cure.in_model_order(kept))
            advice.append(f"Keep {names} in fp32 ({parameter_share(cure.share(kept))}).")
        edit = defect.edit
        if not edit and not (kept and defect.module):
            edit = (
                "compute it in fp32: call .float() on its operands, inside "
                "`with torch.autocast(x.device.type, enabled=False)`"
            )
        if edit:
            place = f"at {defect.source}, " if defect.source else ""
            sentence = f"{'or ' if kept else ''}{place}{edit}."
            advice.append(sentence[0].upper() + sentence[1:])
        finding = self._finding(defect, effect).replace(remedy=" ".join(advice))
        return Diagnosis(findings=(finding,), remedies=tuple(remedies), knobs=("keep_fp32",))

    def _finding(self, defect: Defect, effect: str) -> Finding:
        cause, message, sample = defect.cause, defect.message + effect, None
        if defect.module in self.history.heading_for_overflow() and cause == "overflow":
            growth = self.history.growth()[defect.module]
            cause = "growth"
            message += f" Its values have grown {growth:.1f}-fold in the last half of the run."
        elif cause == "overflow" and (outlier := outlying_sample(self.moment)):
            sample = outlier[0]
            message += f" One sample holds {number(outlier[1])}, far more than the others."
        return Finding(
            cause=cause,
            message=message,
            phase=phase_of(self.moment, in_backward=defect.in_backward),
            step=self.step,
            module=defect.module,
            op=defect.op_name,
            source=defect.source,
            batch=self.moment.position,
            sample=sample,
        )

    def _or_lower_scale(self, diagnosis: Diagnosis) -> Diagnosis:
        """Gradients that are all huge, as from a summed loss, only need a scale below 1."""
        if self.recipe.precision.half != "fp16":
            return diagnosis
        for scale in (self.lowest_scale * 2.0**-power for power in (4, 8, 12)):
            trace = replay(self.trainee, self.moment, self.recipe, scale=scale, keep_samples=True)
            if trace.clean:
                fp32 = replay(self.trainee, self.moment, None, scale=scale, keep_samples=True)
                if drift(trace, fp32).gradient_error >= _HEALTHY_ERROR:
                    break
                remedy = f"Start the loss scale at {wording.scale(scale)}, which suits them."
                return Diagnosis(
                    findings=(diagnosis.findings[0].replace(remedy=remedy),),
                    remedies=(self.recipe.starting_at(scale), *diagnosis.remedies),
                    knobs=("loss_scale", *diagnosis.knobs),
                )
        return diagnosis

    def _with_higher_scale(
        self, trace: Trace, found: Drift, cured_below: float
    ) -> Diagnosis | None:
        if self.recipe.precision.half != "fp16":
            return None
        # fp32 does not flush, so it shows how large the half-precision gradients would be.
        fp32 = replay(self.trainee, self.moment, None, scale=1.0)
        in_half = {op.module for op in trace.ops if op.in_backward and op.dtype == torch.float16}
        peak = max(
            (op.magnitude for op in fp32.ops if op.in_backward and op.module in in_half - {None}),
            default=0.0,
        )
        scale = 2.0 ** min(48, math.floor(math.log2(_GRADIENT_PEAK / peak))) if peak else 0.0
        if scale <= trace.scale:
            return None
        own, true = (
            replay(self.trainee, self.moment, recipe, scale=scale, keep_samples=True)
            for recipe in (self.recipe, None)
        )
        if drift(own, true).gradient_error >= cured_below:
            return None
        defect = found.defect if found.defect and found.defect.in_backward else None
        finding = Finding(
            cause="underflow",
            phase="backward",
            step=self.step,
            batch=self.moment.position,
            module=defect and defect.module,
            op=defect and defect.op_name,
            source=defect and defect.source,
            message=f"the gradients are too small for fp16 (at most {peak:.1e}): at a loss scale "
            f"of {trace.scale:g}, {found.flushed_share:.0%} are flushed to zero and together they "
            f"are {found.gradient_error:.0%} off.",
            remedy=f"Start the loss scale at {wording.scale(scale)}.",
        )
        remedy = self.recipe.starting_at(scale)
        return Diagnosis(findings=(finding,), remedies=(remedy,), knobs=("loss_scale",))
