"""Diagnosing the step at which a run failed: the finding, and remedies tried on the spot."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from autoprec.core import wording
from autoprec.core.wording import parameter_share
from autoprec.diagnosis.beyond_precision import outlying_sample, phase_of
from autoprec.diagnosis.culprits import Culprit, number
from autoprec.diagnosis.drift import Drift, drift, last_rounded
from autoprec.diagnosis.fp32_modules import Fp32ModuleSearch, Kept, covers
from autoprec.diagnosis.non_finite import find_culprit
from autoprec.diagnosis.replay import Trace, replay
from autoprec.recipes.formats import format_of
from autoprec.recipes.knobs import Problem
from autoprec.recipes.recipe import Recipe
from autoprec.trials.replayable import ReplayableStep, StepKind
from autoprec.verdict.findings import Diagnosis, Finding
from autoprec.verdict.growth import PeakHistory
from autoprec.verdict.limits import LIMITS, collapse_point

# A remedy leaves more room than the verdict asks for, because other batches will go higher.
_MENDED_HEADROOM = 3.0
# Likewise it should not leave the loss scale on the brink, if that comes cheap.
_WORTH_PAYING = 0.05
# Healthy gradients are 0.1-3% from fp32's.
_HEALTHY_ERROR, _MENDED_ERROR_SHARE = 0.05, 0.25
_GRADIENT_PEAK = 2.0**13
_LARGE_REPAIR = 0.25  # of the parameters


@dataclass
class StepDiagnoser:
    step: ReplayableStep
    update: int | None
    """Its number, for the finding."""
    others: Sequence[ReplayableStep] = ()
    """Further passes that a remedy must survive, in train and in eval mode."""
    history: PeakHistory = field(default_factory=lambda: PeakHistory(math.inf))
    sensitive: Sequence[str] = ()
    """Modules whose rounding is damage, and so no part of a control."""

    @property
    def recipe(self) -> Recipe:
        return self.step.precision.recipe

    @property
    def lowest_scale(self) -> float:
        """The lowest loss scale that the recipe may fall to."""
        scaling = self.recipe.loss_scale
        if scaling is None:
            return 1.0
        return collapse_point(scaling) if scaling.dynamic else scaling.init

    def of_non_finite(self, fp32: Trace) -> Diagnosis | None:
        """An exception, an inf, a NaN, or a value near the limit or growing toward it."""
        trace = replay(self.step, self.recipe, scale=self.lowest_scale)
        culprit = find_culprit(trace, lambda module: LIMITS.headroom, fp32)
        culprit = culprit or find_culprit(trace, self._headroom(LIMITS.headroom), fp32)
        if culprit is None:
            return None
        search = self._module_search(self.lowest_scale)
        kept = search.find(frozenset(self.recipe.keep_fp32))
        scaling = self.recipe.loss_scale
        if kept and scaling and scaling.dynamic and scaling.init >= LIMITS.comfortable_scale:
            roomier = self._module_search(LIMITS.comfortable_scale, with_others=False).find(kept)
            if roomier and search.share(roomier) <= search.share(kept) + _WORTH_PAYING:
                kept = roomier
        diagnosis = self._with_fp32_modules(culprit, search, kept)
        return self._or_lower_scale(diagnosis) if culprit.in_backward else diagnosis

    def of_drift(self, scale: float, tensor: str | None = None) -> Diagnosis | None:
        """Finite gradients that have strayed from fp32's: all of them, or one parameter's."""
        mode = self.recipe.precision
        fp32, trace = self._sampled(None, scale), self._sampled(self.recipe, scale)
        if not (fp32.clean and trace.clean):
            return None
        control = self._sampled(None, scale, disturbance=mode.rounding)
        noise = drift(control, fp32, tensor=tensor).gradient_error if control.clean else 0.0
        healthy = _HEALTHY_ERROR + LIMITS.control_multiple * noise
        found = drift(trace, fp32, control, tensor)
        if found.gradient_error < healthy:
            return None
        mended_below = max(healthy, _MENDED_ERROR_SHARE * min(1.0, found.gradient_error))
        diagnosis = self._with_higher_scale(trace, found, mended_below, tensor)
        if diagnosis or not found.culprit:
            return diagnosis

        def culprit_with(kept: Kept) -> Culprit | None:
            again = self._sampled(self.recipe.replace(keep_fp32=tuple(kept)), scale)
            left = drift(again, fp32, control, tensor)
            return None if left.gradient_error < mended_below else left.culprit or found.culprit

        search = Fp32ModuleSearch(self.step.precision.model, culprit_with)
        kept = search.find(frozenset(self.recipe.keep_fp32))
        whose = f"gradient of {tensor} ends" if tensor else "gradients end"
        effect = f" The {whose} up {found.gradient_error:.0%} off."
        return self._with_fp32_modules(found.culprit, search, kept, effect)

    def of_validation(self) -> Diagnosis | None:
        """A validation loss or score that is worse than fp32's on the same weights."""
        fp32, trace = self._sampled(None), self._sampled(self.recipe)
        if not (fp32.clean and trace.clean) or trace.loss <= fp32.loss:
            return None

        def culprit_with(kept: Kept) -> Culprit | None:
            again = self._sampled(self.recipe.replace(keep_fp32=tuple(kept)))
            if again.loss - fp32.loss < _MENDED_ERROR_SHARE * (trace.loss - fp32.loss):
                return None
            unkept = last_rounded(again, lambda module: not covers(kept, module))
            return drift(again, fp32).culprit or unkept or first

        first = drift(trace, fp32).culprit or last_rounded(trace, bool)
        if first is None:
            return None
        search = Fp32ModuleSearch(self.step.precision.model, culprit_with)
        kept = search.find(frozenset(self.recipe.keep_fp32))
        if kept and not covers(kept, first.module or ""):
            first = last_rounded(trace, lambda module: covers(kept, module)) or first
        what, sign = (
            ("evaluate() gives", -1) if self.step.kind is StepKind.SCORE else ("the loss is", 1)
        )
        effect = (
            f" On the same weights, {what} {sign * trace.loss:.3g}, against "
            f"{sign * fp32.loss:.3g} in fp32."
        )
        return self._with_fp32_modules(first, search, kept, effect)

    def _sampled(
        self, recipe: Recipe | None, scale: float | None = None, disturbance: float = 0.0
    ) -> Trace:
        return replay(
            self.step,
            recipe,
            scale=scale,
            keep_samples=True,
            disturbance=disturbance,
            spared=self.sensitive,
        )

    def _headroom(self, headroom: float) -> Callable[[str | None], float]:
        ahead = self.history.growth_ahead()
        return lambda module: max(headroom, LIMITS.headroom * ahead.get(module, 1.0))

    def _module_search(self, scale: float, *, with_others: bool = True) -> Fp32ModuleSearch:
        headroom = self._headroom(_MENDED_HEADROOM)
        passes = [(self.step, scale), *((m, None) for m in self.others if with_others)]

        def culprit_with(kept: Kept) -> Culprit | None:
            recipe = self.recipe.replace(keep_fp32=tuple(kept))
            traces = (replay(step, recipe, scale=scale) for step, scale in passes)
            return next(filter(None, (find_culprit(trace, headroom) for trace in traces)), None)

        return Fp32ModuleSearch(self.step.precision.model, culprit_with)

    def _with_fp32_modules(
        self, culprit: Culprit, search: Fp32ModuleSearch, kept: Kept | None, effect: str = ""
    ) -> Diagnosis:
        before = frozenset(self.recipe.keep_fp32)
        if not self.recipe.precision.half:  # every module is in fp32 already
            remedy = _sentence(culprit.edit or self._edit_for_any_op, culprit.finding.source)
            return Diagnosis(findings=(self._finding(culprit, effect).replace(remedy=remedy),))
        # Trials decide: what cures this batch may not cure them all, and the other way round.
        sets = (
            [kept, *search.options(culprit, kept)[:2]]
            if kept
            else search.options(culprit, before)[:1]
        )
        remedies = [self.recipe.replace(keep_fp32=search.in_model_order(s)) for s in sets]
        advice = []
        if kept:
            names = ", ".join(search.in_model_order(kept))
            advice.append(f"Keep {names} in fp32 ({parameter_share(search.share(kept))}).")
        is_cheap = kept and culprit.module and search.share(kept) <= _LARGE_REPAIR
        if edit := culprit.edit or (None if is_cheap else self._edit_for_any_op):
            advice.append(_sentence(edit, culprit.finding.source, "or " if kept else ""))
        finding = self._finding(culprit, effect).replace(remedy=" ".join(advice))
        return Diagnosis(
            findings=(finding,), remedies=tuple(remedies), problems=(Problem.IN_A_MODULE,)
        )

    @property
    def _edit_for_any_op(self) -> str:
        edit = "compute it in fp32: call .float() on its operands"
        if self.recipe.precision.half_weights:
            return edit
        return f"{edit}, inside `with torch.autocast(x.device.type, enabled=False)`"

    def _finding(self, culprit: Culprit, effect: str) -> Finding:
        cause, message, sample = culprit.finding.cause, culprit.finding.message + effect, None
        if culprit.module in self.history.heading_for_overflow() and cause == "overflow":
            growth = self.history.growth()[culprit.module]
            cause = "growth"
            message += f" Its values have grown {growth:.1f}-fold in the last half of the run."
        elif cause == "overflow" and (outlier := outlying_sample(self.step)):
            sample = outlier[0]
            message += f" One sample holds {number(outlier[1])}, far more than the others."
        return culprit.finding.replace(
            cause=cause,
            message=message,
            phase=phase_of(self.step, in_backward=culprit.in_backward),
            step=self.update,
            batch=self.step.position,
            sample=sample,
        )

    def _or_lower_scale(self, diagnosis: Diagnosis) -> Diagnosis:
        """Gradients that are all huge, as from a summed loss, only need a scale below 1."""
        if not self.recipe.precision.compute.needs_scaling:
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
                    problems=(Problem.GRADIENT_RANGE, *diagnosis.problems),
                )
        return diagnosis

    def _with_higher_scale(
        self, trace: Trace, found: Drift, mended_below: float, tensor: str | None
    ) -> Diagnosis | None:
        if not self.recipe.precision.compute.needs_scaling:
            return None
        # fp32 does not flush, so it shows how large the half-precision gradients would be.
        fp32 = replay(self.step, None, scale=1.0)
        in_half = {
            op.module for op in trace.ops if op.in_backward and format_of(op.dtype).needs_scaling
        }
        peak = max(
            (op.magnitude for op in fp32.ops if op.in_backward and op.module in in_half - {None}),
            default=0.0,
        )
        scale = 2.0 ** min(48, math.floor(math.log2(_GRADIENT_PEAK / peak))) if peak else 0.0
        precision = self.step.precision
        if scale <= precision.loss_scale:
            return None
        of_a_pass = scale * precision.scale_of_a_pass / precision.loss_scale
        own, true = self._sampled(self.recipe, of_a_pass), self._sampled(None, of_a_pass)
        if drift(own, true, tensor=tensor).gradient_error >= mended_below:
            return None
        whose = (
            f"the gradients of {tensor} are"
            if tensor
            else f"the gradients (at most {peak:.1e}) are"
        )
        culprit = found.culprit if found.culprit and found.culprit.in_backward else None
        finding = Finding(
            cause="underflow",
            phase="backward",
            step=self.update,
            batch=self.step.position,
            module=culprit and culprit.module,
            op=culprit and culprit.finding.op,
            source=culprit and culprit.finding.source,
            message=f"{whose} too small for {self.recipe.precision.compute}: at a loss scale "
            f"of {precision.loss_scale:g}, {found.flushed_share:.0%} are flushed to zero and "
            f"together they are {found.gradient_error:.0%} off.",
            remedy=f"Start the loss scale at {wording.scale(scale)}.",
        )
        remedy = self.recipe.starting_at(scale)
        return Diagnosis(
            findings=(finding,), remedies=(remedy,), problems=(Problem.GRADIENT_RANGE,)
        )


def _sentence(edit: str, source: str | None, start: str = "") -> str:
    text = f"{start}at {source}, {edit}." if source else f"{start}{edit}."
    return text[0].upper() + text[1:]
