"""Examining a model at the moment it failed: the finding, and remedies tried on the spot."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch

from autoprec.core import wording
from autoprec.core.findings import Finding
from autoprec.core.growth import PeakHistory
from autoprec.core.limits import LIMITS
from autoprec.core.modes import FP16_MAX
from autoprec.core.recipe import Recipe
from autoprec.core.runs import Diagnosis
from autoprec.core.wording import parameter_share
from autoprec.diagnosis.beyond_precision import outlying_sample, phase_of
from autoprec.diagnosis.cure import Cure, Kept, covers
from autoprec.diagnosis.defects import Defect, number
from autoprec.diagnosis.drift import Drift, drift, last_rounded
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
        defect = find_defect(trace, lambda module: FP16_MAX / LIMITS.headroom, fp32)
        defect = defect or find_defect(trace, self._allowed(LIMITS.headroom), fp32)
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

    def of_drift(self, scale: float, tensor: str | None = None) -> Diagnosis | None:
        """Finite gradients that have strayed from fp32's: all of them, or one parameter's."""
        mode = self.recipe.precision
        fp32, trace = self._sampled(None, scale), self._sampled(self.recipe, scale)
        if not (mode.half and fp32.clean and trace.clean):
            return None
        control = self._sampled(None, scale, disturbance=mode.rounding)
        noise = drift(control, fp32, tensor=tensor).gradient_error if control.clean else 0.0
        healthy = _HEALTHY_ERROR + LIMITS.control_multiple * noise
        found = drift(trace, fp32, control, tensor)
        if found.gradient_error < healthy:
            return None
        cured_below = max(healthy, _CURED_ERROR_SHARE * min(1.0, found.gradient_error))
        diagnosis = self._with_higher_scale(trace, found, cured_below, tensor)
        if diagnosis or not found.defect:
            return diagnosis

        def defect_with(kept: Kept) -> Defect | None:
            again = self._sampled(self.recipe.replace(keep_fp32=tuple(kept)), scale)
            left = drift(again, fp32, control, tensor)
            return None if left.gradient_error < cured_below else left.defect or found.defect

        cure = Cure(self.trainee.model, defect_with)
        kept = cure.find(frozenset(self.recipe.keep_fp32))
        whose = f"gradient of {tensor} ends" if tensor else "gradients end"
        effect = f" The {whose} up {found.gradient_error:.0%} off."
        return self._with_fp32_modules(found.defect, cure, kept, effect)

    def of_validation(self) -> Diagnosis | None:
        """A validation loss or score that is worse than fp32's on the same weights."""
        fp32, trace = self._sampled(None), self._sampled(self.recipe)
        if not (fp32.clean and trace.clean) or trace.loss <= fp32.loss:
            return None

        def defect_with(kept: Kept) -> Defect | None:
            again = self._sampled(self.recipe.replace(keep_fp32=tuple(kept)))
            if again.loss - fp32.loss < _CURED_ERROR_SHARE * (trace.loss - fp32.loss):
                return None
            unkept = last_rounded(again, lambda module: not covers(kept, module))
            return drift(again, fp32).defect or unkept or first

        first = drift(trace, fp32).defect or last_rounded(trace, bool)
        if first is None:
            return None
        cure = Cure(self.trainee.model, defect_with)
        kept = cure.find(frozenset(self.recipe.keep_fp32))
        if kept and not covers(kept, first.module or ""):
            first = last_rounded(trace, lambda module: covers(kept, module)) or first
        what, sign = ("evaluate() gives", -1) if self.moment.scored else ("the loss is", 1)
        effect = (
            f" On the same weights, {what} {sign * trace.loss:.3g}, against "
            f"{sign * fp32.loss:.3g} in fp32."
        )
        return self._with_fp32_modules(first, cure, kept, effect)

    def _sampled(
        self, recipe: Recipe | None, scale: float | None = None, disturbance: float = 0.0
    ) -> Trace:
        return replay(
            self.trainee,
            self.moment,
            recipe,
            scale=scale,
            keep_samples=True,
            disturbance=disturbance,
        )

    def _allowed(self, headroom: float) -> Callable[[str | None], float]:
        ahead = self.history.growth_ahead()
        return lambda module: FP16_MAX / max(headroom, LIMITS.headroom * ahead.get(module, 1.0))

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
            trace = self._sampled(self.recipe, scale)
            if trace.clean:
                if drift(trace, self._sampled(None, scale)).gradient_error >= _HEALTHY_ERROR:
                    break
                remedy = f"Start the loss scale at {wording.scale(scale)}, which suits them."
                return Diagnosis(
                    findings=(diagnosis.findings[0].replace(remedy=remedy),),
                    remedies=(self.recipe.starting_at(scale), *diagnosis.remedies),
                    knobs=("loss_scale", *diagnosis.knobs),
                )
        return diagnosis

    def _with_higher_scale(
        self, trace: Trace, found: Drift, cured_below: float, tensor: str | None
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
        own, true = self._sampled(self.recipe, scale), self._sampled(None, scale)
        if drift(own, true, tensor=tensor).gradient_error >= cured_below:
            return None
        whose = (
            f"the gradients of {tensor} are"
            if tensor
            else f"the gradients (at most {peak:.1e}) are"
        )
        defect = found.defect if found.defect and found.defect.in_backward else None
        finding = Finding(
            cause="underflow",
            phase="backward",
            step=self.step,
            batch=self.moment.position,
            module=defect and defect.module,
            op=defect and defect.op_name,
            source=defect and defect.source,
            message=f"{whose} too small for fp16: at a loss scale "
            f"of {trace.scale:g}, {found.flushed_share:.0%} are flushed to zero and together they "
            f"are {found.gradient_error:.0%} off.",
            remedy=f"Start the loss scale at {wording.scale(scale)}.",
        )
        remedy = self.recipe.starting_at(scale)
        return Diagnosis(findings=(finding,), remedies=(remedy,), knobs=("loss_scale",))
