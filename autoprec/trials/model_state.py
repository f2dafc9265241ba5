"""Changing a model for a moment, and putting it back exactly as it was."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from autoprec.step.buffers import BufferSnapshot


class ModelState:
    """The weights, the buffers, and plain attributes such as a counter or a carried state."""

    def __init__(self, model: nn.Module, *, weights: bool = True) -> None:
        # On the host: the device may have no room for a second copy.
        saved = model.parameters() if weights else ()
        self._weights = {weight: weight.detach().to("cpu", copy=True) for weight in saved}
        self._attributes = {module: dict(vars(module)) for module in model.modules()}
        self._buffers = BufferSnapshot(model)
        self._buffers.take()

    def restore(self) -> None:
        for weight, saved in self._weights.items():
            weight.data.copy_(saved)
            weight.grad = None
        for module, attributes in self._attributes.items():
            vars(module).clear()
            vars(module).update(attributes)
        self._buffers.restore()


def disturb(weights: Iterable[Tensor], share: float, seed: int, *, undo: bool = False) -> None:
    """Move each value at random, by up to this share of itself.

    Rounding would do nothing to weights that were stored in half, or saved in it.
    """
    generator = torch.Generator().manual_seed(seed)
    for weight in weights:
        if weight.is_floating_point() or weight.is_complex():
            factors = torch.empty(weight.shape, dtype=torch.float32, device="cpu")
            factors.uniform_(1 - share, 1 + share, generator=generator)
            weight.data.mul_((1 / factors if undo else factors).to(weight.device))


def is_matrix(tensor: Tensor) -> bool:
    """As opposed to a gain, a bias or a scalar, however it is shaped for broadcasting."""
    return sum(length > 1 for length in tensor.shape) > 1
