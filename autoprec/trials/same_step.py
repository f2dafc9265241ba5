"""The same-step test: a recipe's gradients against fp32's, on equal weights and batches."""

import copy
import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from contextlib import ExitStack, nullcontext
from functools import partial
from statistics import median
from typing import NamedTuple

import torch
from torch import Tensor

from autoprec.recipes.formats import FP8
from autoprec.recipes.recipe import Recipe
from autoprec.step.gathered import gradients_to
from autoprec.step.gradient_hooks import scaled_by
from autoprec.step.layout import Layout
from autoprec.step.precision import Precision
from autoprec.tensors.ops import folded
from autoprec.torch_compat import bulk
from autoprec.torch_compat.dtensors import is_sharded
from autoprec.trials.model_state import ModelState, disturb, is_matrix, names_of_weights
from autoprec.trials.replayable import ReplayableStep, StepKind, backward, strict_fp32
from autoprec.trials.sensitivity import sensitive_modules, weights_outside
from autoprec.trials.unrounded import unrounded
from autoprec.verdict.limits import LIMITS
from autoprec.verdict.measures import gradients
from autoprec.verdict.runs import Distance, SameStep

Gradients = dict[str, Tensor]
# By parameter name, with None for the whole gradient.
Norms = dict[str | None, float]
Distances = dict[str | None, Distance]

_LOWER_SCALES = (1.0, 2.0**-2, 2.0**-6)
# A GPU's kernels need not repeat exactly, and two results may agree by chance.
_BEYOND_NOISE, _REPEATS = 10.0, 12


class _Truth(NamedTuple):
    gradients: Gradients
    norms: dict[str, float]
    sizes: Norms
    controls: dict[int, Norms | None]


def compare_same_step(steps: Sequence[ReplayableStep], number: int) -> SameStep | None:
    """On the first of these passes, and after a miss on the others too. The model is left as is.

    None if fp32 has no finite gradient, or none but zero, to compare with.
    """
    test, batches, found = SameStepTest(steps[0].precision), [], None
    try:
        for index, step in enumerate(steps):
            if distances := test.distances(step, seed=number + index):
                batches.append(distances)
                found = summary(batches, number).replace(sensitive=test.sensitive or ())
                if len(batches) == 1 and not gradients(found).missed:
                    break
    finally:
        test.state.restore()
    return found


def is_cache_stale(step: ReplayableStep) -> bool:
    """Whether autocast's cache changes the loss at all. A stale weight starts as a small error."""
    recipe, model = step.precision.recipe, step.precision.model
    if not recipe.autocast_cache or recipe.compile:  # its eager trial has looked
        return False
    state, plain = ModelState(model), copy.copy(step.precision.layout)
    plain.caches = False

    def loss(layout: Layout | None) -> float:
        try:
            with torch.set_grad_enabled(step.kind is StepKind.TRAINING):
                return step.forward(step.prepare(), layout).item()
        finally:
            state.restore()

    cached: list[float] = []
    uncached: list[float] = []
    for _ in range(_REPEATS):
        cached.append(loss(None))
        uncached.append(loss(plain))
        noise = max(max(losses) - min(losses) for losses in (cached, uncached))
        if not abs(cached[-1] - uncached[-1]) > _BEYOND_NOISE * noise:
            return False
    return True


class SameStepTest:
    """Each pass leaves the model as it was. After an exception, call `state.restore`."""

    def __init__(
        self, precision: Precision, *, saves_memory: bool = False, has_floors: bool = True
    ) -> None:
        """With `has_floors`, a gradient that would hardly move its weights is excused."""
        self.state = ModelState(precision.model)
        self.sensitive: tuple[str, ...] | None = None
        """None until they have been looked for."""
        self._precision, self._model, self._saves_memory = precision, precision.model, saves_memory
        self.nudge: int | None = None
        """A seed. Each pass is then made on weights that are a few roundings away."""
        self._has_floors = has_floors
        self._latest: _Truth | None = None

    def distances(self, step: ReplayableStep, seed: int) -> Distances | None:
        true = self.in_fp32(step)
        own = true and self._under_the_recipe(step)
        return self.distances_of(own, true, step, seed) if true and own is not None else None

    def distances_of(
        self, own: Gradients, true: Gradients, step: ReplayableStep, seed: int | None
    ) -> Distances | None:
        """With a seed, a miss gets a control."""
        if not self._latest or self._latest.gradients is not true:
            norms = _norms(true)
            floors = _floors(self._precision, true) if self._has_floors else {}
            self._latest = _Truth(true, norms, _sizes(true, norms, floors), {})
        _, norms, sizes, controls = self._latest
        if not any(norms.values()) or (errors := _errors(own, true)) is None:
            return None
        judged = [None, *(name for name in true if norms[name])]
        distances = {name: Distance(errors[name] / sizes[name]) for name in judged}
        if seed is None or not gradients(summary([distances], 0)).missed:
            return distances
        if seed not in controls:
            controls[seed] = self._control(step, seed, true, sizes[None])
        if (control := controls[seed]) is None:
            return None
        return {
            name: distance._replace(control=control[name] / sizes[name])
            for name, distance in distances.items()
            if name is None or control[name] < LIMITS.blind_distance * norms[name]
        }

    def under(self, step: ReplayableStep, recipe: Recipe, scale: float) -> Gradients | None:
        is_own = recipe == self._precision.recipe
        layout = None if is_own else self._precision.layout.under(recipe)
        self._apply_nudge()
        try:
            with layout.borrowed() if layout else nullcontext():
                return gradients_of(step, layout, scale, saves_memory=self._saves_memory)
        finally:
            self.state.restore()

    def _apply_nudge(self) -> None:
        if self.nudge is not None:
            share = LIMITS.control_disturbance * self._precision.recipe.precision.rounding
            disturb((w for w in self._model.parameters() if w.requires_grad), share, self.nudge)

    def _control(
        self, step: ReplayableStep, seed: int, true: Gradients, size: float
    ) -> Norms | None:
        """fp32's errors from disturbed weights, as far as no recipe could avoid them."""

        def errors_from(weights: Collection[Tensor]) -> Norms | None:
            return _errors(self.in_fp32(step, weights, seed), true)

        def total_from(weights: Collection[Tensor]) -> float:
            return errors[None] if (errors := errors_from(weights)) else math.inf

        control = errors_from(weights_outside(self._model, self.sensitive or ()))
        if control and self.sensitive is None and control[None] > LIMITS.coarse_distance * size:
            self.sensitive = sensitive_modules(self._model, control[None], total_from)
            if self.sensitive:
                return errors_from(weights_outside(self._model, self.sensitive))
        return control

    def in_fp32(
        self, step: ReplayableStep, disturbed: Collection[Tensor] = (), seed: int = 0
    ) -> Gradients | None:
        self._apply_nudge()
        in_fp8 = (layer.weight for layer in self._precision.layout.fp8_layers)
        with unrounded(self._model, weights=False), strict_fp32(self._model) as layout:
            weights = (weight for weight in self._model.parameters() if weight in disturbed)
            disturb(weights, self._precision.recipe.precision.rounding, seed)
            disturb((weight for weight in in_fp8 if weight in disturbed), FP8.rounding, seed)
            found = gradients_of(step, layout, 1.0, saves_memory=self._saves_memory)
        self.state.restore()
        return found

    def _under_the_recipe(self, step: ReplayableStep) -> Gradients | None:
        """As in training, where an overflow lowers the scale."""
        for factor in _LOWER_SCALES if self._precision.scaler else (1.0,):
            scale = factor * self._precision.scale_of_a_pass
            if (found := self.under(step, self._precision.recipe, scale)) is not None:
                return found
        return None


def gradients_of(
    step: ReplayableStep, layout: Layout | None, scale: float, *, saves_memory: bool = False
) -> Gradients | None:
    """At their true size, on the host. None unless all are finite.

    With `saves_memory`, each leaves the device as soon as it is complete. A sharded weight's always
    does, and is `folded`.
    """
    names = names_of_weights(step.precision.model)
    found = Gradients()

    def add(weight: Tensor, gradient: Tensor) -> None:
        name, dtype = names[weight], torch.promote_types(weight.dtype, torch.float32)
        gradient = gradient.detach().to("cpu", dtype).to_dense() / scale
        found[name] = found[name] + gradient if name in found else gradient

    def take(weight: Tensor, *_: object) -> None:
        if (gradient := weight.grad) is not None:
            weight.grad = None
            add(weight, gradient)

    loss = step.forward(step.prepare(), layout)
    with ExitStack() as hooks, (layout or step.precision.layout).backward_pass():
        for weight in (w for w in names if saves_memory and w.requires_grad and not is_sharded(w)):
            accumulator = torch.autograd.graph.get_gradient_edge(weight).node
            hooks.enter_context(accumulator.register_hook(partial(take, weight)))
        hooks.enter_context(gradients_to(lambda weight, whole: add(weight, folded(whole))))
        hooks.enter_context(scaled_by(scale))
        backward(step, loss.float() * scale)
    for weight in names:
        take(weight)
    return None if any(bulk.non_finite(found.values())) else found


def gradient_error(precision: Precision, found: Gradients | None, true: Gradients | None) -> float:
    """The largest distance of any one tensor's gradient, or of the whole."""
    if not true:
        return 0.0
    if (errors := _errors(found, true)) is None:
        return math.inf
    sizes = _sizes(true, _norms(true), _floors(precision, true))
    return max((errors[name] / size for name, size in sizes.items() if size), default=0.0)


def _errors(found: Gradients | None, true: Gradients) -> Norms | None:
    if found is None:
        return None
    errors = {name: _norm(found.get(name, 0) - gradient) for name, gradient in true.items()}
    return {None: math.hypot(*errors.values())} | errors


def _sizes(true: Gradients, norms: dict[str, float], floors: dict[str, float]) -> Norms:
    """What each error is a share of."""
    own = {name: max(norm, floors.get(name, 0.0)) for name, norm in norms.items()}
    of_module: dict[str, float] = defaultdict(float)
    for name, size in own.items():
        module = name.rpartition(".")[0]
        of_module[module] = math.hypot(of_module[module], size)
    # By itself, a bias before a softmax or a batch norm has only rounding noise for a gradient.
    sizes: Norms = {
        name: size if is_matrix(true[name]) else of_module[name.rpartition(".")[0]]
        for name, size in own.items()
    }
    return sizes | {None: math.hypot(*own.values())}


def _floors(precision: Precision, true: Gradients) -> dict[str, float]:
    """The norm under which a gradient hardly moves its weights, in fp32 either."""
    updater = precision.updater
    names = names_of_weights(precision.model)
    floors = dict.fromkeys(true, 0.0)
    for optimizer, group in ((o, g) for o in updater.optimizers for g in o.param_groups):
        members = {names[p]: p.numel() for p in group["params"] if names.get(p) in true}
        smallest = group["eps"] if isinstance(group.get("eps"), float) else 0.0
        if members and isinstance(optimizer, torch.optim.SGD):
            norm = math.hypot(*(_norm(true[name]) for name in members))
            smallest = LIMITS.negligible_gradient * norm / math.sqrt(sum(members.values()))
        for name, size in members.items():
            in_use = int(true[name].count_nonzero()) / max(1, true[name].numel())
            floors[name] = smallest * math.sqrt(in_use * size)
    return floors


def _norms(gradients: Gradients) -> dict[str, float]:
    return {name: _norm(gradient) for name, gradient in gradients.items()}


def _norm(values: Tensor) -> float:
    # In fp32 the squares of a faint gradient would underflow.
    real = values.abs() if values.is_complex() else values
    return float(torch.linalg.vector_norm(real, dtype=torch.float64))


def summary(batches: Sequence[Distances], step: int) -> SameStep:
    """Damage shows on most batches; a flipped ReLU or a rerouted token shows on one."""

    def merged(name: str | None) -> Distance:
        found = [batch.get(name, Distance(0.0)) for batch in batches]
        controls = [distance.control for distance in found if distance.control is not None]
        return Distance(median(d.own for d in found), median(controls) if controls else None)

    tensors = {name: merged(name) for name in batches[0] if name}
    floor = LIMITS.tensor_gradient_error
    tensor = max(tensors, key=lambda n: tensors[n].own / tensors[n].allowed(floor), default=None)
    return SameStep(
        step=step,
        batches=len(batches),
        total=merged(None),
        tensor=tensor,
        of_tensor=tensors[tensor] if tensor else None,
    )
