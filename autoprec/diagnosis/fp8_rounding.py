"""Which linear layers fp8 harms, by the error that they put into the gradients of one step."""

from collections.abc import Iterable, Sequence
from typing import get_args

import torch
from torch import Tensor, nn

from autoprec.core.wording import counted, percent, times
from autoprec.recipes.fp8_settings import Fp8, Scaling
from autoprec.recipes.knobs import Problem
from autoprec.trials.model_state import ModelState
from autoprec.trials.replayable import ReplayableStep, strict_fp32
from autoprec.trials.same_step import gradient_error, gradients_of
from autoprec.verdict.findings import Diagnosis, Finding

# A remedy is worth a trial if it removes this much of the error. A later round may find more.
_CURED_SHARE = 0.5
# Up to this share of the fp8 weights, leaving layers out costs less speed than finer scaling.
_SMALL_SHARE = 0.25


def fp8_at_fault(step: ReplayableStep, update: int | None) -> Diagnosis | None:
    """None if the step is about as far off in plain bf16."""
    recipe = step.precision.recipe
    if recipe.fp8 is None:
        return None
    errors = _Errors(step, recipe.fp8)
    whole = errors.of(errors.layers)
    enough = _CURED_SHARE * whole
    if not errors.of([]) < enough:
        return None
    guilty = errors.to_leave_out(enough)
    skipping = errors.settings(name for name in errors.layers if name not in guilty)
    finer = get_args(Scaling)[get_args(Scaling).index(recipe.fp8.scaling) + 1 :]
    scalings = [recipe.fp8.replace(scaling=scaling) for scaling in finer]
    # Few cards have mxfp8, so it is left for a trial to judge.
    fixes = [one for one in scalings if one.scaling == "mxfp8" or errors.under(one) < enough]
    is_small = errors.share(guilty) <= _SMALL_SHARE
    if len(guilty) < len(errors.layers):
        fixes.insert(0 if is_small else len(fixes), skipping)
    others = f" and {counted(len(guilty) - 1, 'other layer')}" if guilty[1:] else ""
    finding = Finding(
        cause="rounding",
        phase="backward",
        step=update,
        module=guilty[0],
        op="linear",
        message=f"with {recipe.fp8.scaling} scaling, a weight's gradient is up to {percent(whole)} "
        f"off fp32's, and {percent(errors.under(skipping))} with this layer{others} in bf16. "
        f"Its largest input is {times(errors.outlier(guilty[0]))} the median.",
        remedy="Use finer scaling, or add the layer to `fp8.skip`.",
    )
    remedies = (recipe.replace(fp8=fix) for fix in (*fixes, *scalings))
    return Diagnosis(
        findings=(finding,),
        remedies=tuple(dict.fromkeys(remedies)),
        problems=(Problem.FP8_ROUNDING,),
    )


class _Errors:
    """The step's gradients against fp32's, with any choice of layers in fp8."""

    def __init__(self, step: ReplayableStep, fp8: Fp8) -> None:
        self._step, self._fp8, self._model = step, fp8, step.precision.model
        in_fp8 = set(step.precision.layout.fp8_layers)
        self.layers = {name: m for name, m in self._model.named_modules() if m in in_fp8}
        self._state = ModelState(self._model)
        self._known: dict[Fp8, float] = {}
        with strict_fp32(self._model) as layout:
            self._true = gradients_of(step, layout, 1.0)
        self._state.restore()

    def settings(self, names: Iterable[str]) -> Fp8:
        """With only these in fp8."""
        kept = set(names)
        left_out = (name for name in self.layers if name not in kept)
        return self._fp8.replace(skip=(*self._fp8.skip, *left_out))

    def of(self, names: Iterable[str]) -> float:
        return self.under(self.settings(names))

    def under(self, fp8: Fp8) -> float:
        if fp8 not in self._known:
            precision = self._step.precision
            layout = precision.layout.under(precision.recipe.replace(fp8=fp8, compile=False))
            with layout.borrowed():
                own = gradients_of(self._step, layout, 1.0)
            self._state.restore()
            self._known[fp8] = gradient_error(self._step.precision, own, self._true)
        return self._known[fp8]

    def to_leave_out(self, enough: float) -> list[str]:
        """The fewest layers that bring the error down to `enough`, the worst first."""
        guilty: list[str] = []
        while self.of(rest := [name for name in self.layers if name not in guilty]) > enough:
            guilty += self._worst(rest, enough)
        return guilty

    def share(self, names: Sequence[str]) -> float:
        sizes = {name: layer.weight.numel() for name, layer in self.layers.items()}
        return sum(sizes[name] for name in names) / sum(sizes.values())

    def outlier(self, name: str) -> float:
        ratios = [1.0]

        def measure(module: nn.Module, args: tuple[Tensor, ...]) -> None:
            for sizes in (values.detach().float().abs() for values in args[:1] if values.any()):
                ratios.append(float(sizes.max() / sizes[sizes > 0].median()))

        watching = self.layers[name].register_forward_pre_hook(measure)
        with watching, torch.no_grad(), strict_fp32(self._model) as layout:
            self._step.forward(self._step.prepare(), layout)
        self._state.restore()
        return max(ratios)

    def _worst(self, names: list[str], enough: float) -> list[str]:
        """By halving. Where no half does enough harm by itself, the worse one goes whole."""
        if len(names) == 1:
            return names
        worse = max(names[: len(names) // 2], names[len(names) // 2 :], key=self.of)
        return self._worst(worse, enough) if self.of(worse) > enough else worse
