"""Changing a model for a moment, and putting it back exactly as it was."""

from collections.abc import Iterable
from functools import partial
from itertools import filterfalse

import torch
from torch import Tensor, nn

from autoprec.step import gathered
from autoprec.step.buffers import BufferSnapshot
from autoprec.step.half_base import distortions, is_frozen_small, is_half_base, is_packed
from autoprec.tensors.batches import TRAINING_FLOATS
from autoprec.torch_compat.dtensors import is_sharded, local

_PATTERNS = 2**15  # of 16 bits, on either side of zero


class ModelState:
    """The weights, the buffers, and plain attributes such as a counter or a carried state."""

    def __init__(self, model: nn.Module, *, weights: bool = True) -> None:
        # On the host: the device may have no room for a second copy.
        saved = filterfalse(_stays, model.parameters()) if weights else ()
        self._distortions = dict(distortions) if weights else None
        self._weights = {weight: weight.detach().to("cpu", copy=True) for weight in saved}
        self._attributes = {module: dict(vars(module)) for module in model.modules()}
        self._buffers = BufferSnapshot(model)
        self._buffers.take()

    def restore(self) -> None:
        for weight, saved in self._weights.items():
            weight.data.copy_(saved)
            weight.grad = None
        if self._distortions is not None:
            distortions.clear()
            distortions.update(self._distortions)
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
        if _is_distorted_instead(weight):
            key = torch.randint(_PATTERNS // 4, _PATTERNS, (), generator=generator, device="cpu")
            distortions[weight] = partial(_disturbed, share, int(key))
            if undo:
                del distortions[weight]
        elif (weight.is_floating_point() or weight.is_complex()) and not is_packed(weight):
            values = local(weight).data
            factors = torch.empty(values.shape, dtype=torch.float32, device="cpu")
            factors.uniform_(1 - share, 1 + share, generator=generator)
            values.mul_((1 / factors if undo else factors).to(weight.device))


def shrink(weights: Iterable[Tensor], factor: float) -> None:
    for weight in weights:
        if _is_distorted_instead(weight):
            distortions[weight] = lambda values: values.float() * factor
        elif weight.is_floating_point() and not is_packed(weight):
            weight.data.mul_(factor)


def _stays(weight: Tensor) -> bool:
    return is_frozen_small(weight) or is_sharded(weight)


def _is_distorted_instead(weight: Tensor) -> bool:
    """A shard must stay as it is, since other ranks gather it for replays of their own."""
    is_gathered = gathered.state.is_replaying and is_sharded(weight)
    return is_half_base(weight) or (is_gathered and weight.dtype in TRAINING_FLOATS)


def _disturbed(share: float, key: int, values: Tensor) -> Tensor:
    """As in rounding, the error depends on the value alone, so every view of a weight agrees."""
    bits = values.detach().view(torch.int16 if values.itemsize == 2 else torch.int32)
    bits = bits if values.itemsize == 2 else (bits ^ (bits >> 16)).to(torch.int16)
    scrambled = bits.bitwise_xor(key).mul_(key | 1)
    return scrambled.float().mul_(share / _PATTERNS).add_(1).mul_(values)


def names_of_weights(model: nn.Module) -> dict[Tensor, str]:
    return {weight: name for name, weight in model.named_parameters()}


def is_matrix(tensor: Tensor) -> bool:
    """As opposed to a gain, a bias or a scalar, however it is shaped for broadcasting."""
    return sum(length > 1 for length in tensor.shape) > 1
