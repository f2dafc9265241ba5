"""TF32: fp32 products whose operands keep ten mantissa bits."""

from collections.abc import Iterator
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor

from autoprec.torch_compat.overrides import Kernel, Override

Switch = Literal["matmul", "conv", "rnn"]

_DROPPED_BITS = 13
# The switch each op obeys, and the arguments that it multiplies. A bias is added in full fp32.
_OPERANDS: dict[str, tuple[Switch, tuple[int, ...]]] = {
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


def tf32_allowed(switch: Switch) -> bool:
    # The `allow_tf32` switches write to this setting too. Unlike them, it never raises when read.
    return bool(torch._C._get_fp32_precision_getter("cuda", switch) == "tf32")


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
    switch: Switch, operands: tuple[int, ...], native: Kernel, /, *args: Any, **kwargs: Any
) -> Any:
    if not tf32_allowed(switch) or any(args[i].dtype != torch.float32 for i in operands):
        return native(*args, **kwargs)
    rounded = [round_to_tf32(value) if i in operands else value for i, value in enumerate(args)]
    return native(*rounded, **kwargs)
