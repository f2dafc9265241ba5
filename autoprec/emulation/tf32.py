"""TF32: fp32 products whose operands keep ten mantissa bits."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from autoprec.torch_compat.overrides import Kernel, Override
from autoprec.torch_compat.tf32_switches import Tf32Switch, tf32_allowed

_DROPPED_BITS = 13
# The switch each op obeys, and the arguments that it multiplies. A bias is added in full fp32.
_OPERANDS: dict[str, tuple[Tf32Switch, tuple[int, ...]]] = {
    "mm": ("matmul", (0, 1)),
    "bmm": ("matmul", (0, 1)),
    "addmm": ("matmul", (1, 2)),
    "baddbmm": ("matmul", (1, 2)),
    "addbmm": ("matmul", (1, 2)),
    "convolution": ("conv", (0, 1)),
    "convolution_backward": ("conv", (0, 1, 2)),
}


def tf32_overrides() -> Iterator[Override]:
    for name, (switch, operands) in _OPERANDS.items():
        yield Override(name, "CPU", partial(_with_rounded_operands, switch, operands))


def round_to_tf32(values: Tensor) -> Tensor:
    """To nearest, with ties away from zero."""
    values = values.resolve_neg()
    bits = values.view(torch.int32) + (1 << (_DROPPED_BITS - 1))
    rounded = bits.bitwise_and_(-1 << _DROPPED_BITS).view(torch.float32)
    # The addition can carry a NaN over into zero. A sum is the cheapest way to look for one.
    if values.sum().isnan():
        return torch.where(values.isnan(), values, rounded)
    return rounded


def _with_rounded_operands(
    switch: Tf32Switch, operands: tuple[int, ...], native: Kernel, /, *args: Any, **kwargs: Any
) -> Any:
    if not tf32_allowed(switch) or any(args[i].dtype != torch.float32 for i in operands):
        return native(*args, **kwargs)
    rounded = [round_to_tf32(value) if i in operands else value for i, value in enumerate(args)]
    return native(*rounded, **kwargs)
