"""A step that can be replayed: all that diagnosis, counting and timing know of the user's code."""

import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from enum import Enum, auto
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from autoprec.core.user_code import calling
from autoprec.recipes.recipe import Recipe
from autoprec.step.layout import Layout
from autoprec.step.precision import Precision
from autoprec.tensors.containers import leaves, map_leaves
from autoprec.torch_compat.autocast_blocks import autocast_ignored
from autoprec.torch_compat.tf32_switches import allow_tf32, tf32_allowed


class StepKind(Enum):
    TRAINING = auto()
    VALIDATION = auto()
    SCORE = auto()
    """A call of `evaluate`. Its batch is a list of batches, and its loss is minus the score."""


class ReplayableStep(Protocol):
    """One batch's forward pass, which can be made again on the present weights."""

    @property
    def precision(self) -> Precision:
        """The model and its optimizer, under the run's recipe."""

    @property
    def kind(self) -> StepKind: ...

    @property
    def batch(self) -> Any: ...

    @property
    def position(self) -> int | None:
        """The batch's place in its data, for a finding to name."""

    def prepare(self) -> Any:
        """Rewind the random generators and set the model's mode. Returns the batch to use."""

    def forward(self, batch: Any, layout: Layout | None = None) -> Tensor:
        """The loss, under the run's recipe or under a borrowed layout."""

    def report(self, passes: int) -> None:
        """Count backward passes toward the run's cost. 0 is just a sign of life."""


def backward(step: ReplayableStep, scaled_loss: Tensor) -> None:
    try:
        with calling("the backward pass"):
            scaled_loss.backward()
    finally:
        step.report(1)


def losses_of(steps: Sequence[ReplayableStep], layout: Layout | None = None) -> list[float]:
    """Without gradients, and with one wait for the device."""
    with torch.no_grad():
        losses = [step.forward(step.prepare(), layout) for step in steps]
    steps[0].report(0)
    widest = torch.promote_types(losses[0].dtype, torch.float32)
    return torch.stack([loss.to(widest) for loss in losses]).tolist()


@contextmanager
def strict_fp32(model: nn.Module) -> Iterator[Layout]:
    """Compute as fp32 would on these weights, whatever they are stored in."""
    matmul, convolution = tf32_allowed("matmul"), tf32_allowed("conv")
    layout = Layout(Recipe(), model)
    allow_tf32(matmul=False, convolution=False)
    try:
        with layout.borrowed(), _carried_state_in_fp32(model), autocast_ignored():
            yield layout
    finally:
        allow_tf32(matmul=matmul, convolution=convolution)


@contextmanager
def _carried_state_in_fp32(model: nn.Module) -> Iterator[None]:
    """A tensor that a module keeps as a plain attribute, such as an RNN's last state."""

    def is_half(leaf: Any) -> bool:
        return isinstance(leaf, Tensor) and leaf.is_floating_point() and leaf.element_size() == 2

    swapped = [
        (
            module,
            name,
            value,
            map_leaves(lambda leaf: leaf.float() if is_half(leaf) else leaf, value),
        )
        for module in model.modules()
        for name, value in vars(module).items()
        if any(map(is_half, leaves(value)))
    ]
    for module, name, _, widened in swapped:
        vars(module)[name] = widened
    try:
        yield
    finally:
        for module, name, value, widened in swapped:
            if vars(module).get(name) is widened:
                vars(module)[name] = value


def module_that_raised(model: nn.Module, error: BaseException) -> str | None:
    """The innermost one in the traceback: empty for the model itself, None outside it."""
    names = {id(module): name for name, module in model.named_modules()}
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    owners = (id(frame.f_locals.get("self")) for frame in reversed(frames))
    return next((names[owner] for owner in owners if owner in names), None)
