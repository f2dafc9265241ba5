"""Casting an op's arguments and results."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

HALVES = (torch.float16, torch.bfloat16)
FLOATS = (*HALVES, torch.float32)
"""What autocast casts. It leaves float64 alone."""

_AUTOCAST = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCPU)


def without_autocast() -> Any:
    return torch._C._ExcludeDispatchKeyGuard(_AUTOCAST)


def cast(value: Any, dtype: torch.dtype) -> Any:
    """The value with its half and fp32 tensors in `dtype`."""
    if isinstance(value, Tensor):
        return value.to(dtype=dtype) if value.dtype != dtype and value.dtype in FLOATS else value
    if type(value) in (list, tuple):
        return type(value)([cast(item, dtype) for item in value])
    if type(value) is dict:
        return {name: cast(item, dtype) for name, item in value.items()}
    return value


def float_dtypes(values: Any) -> Iterator[torch.dtype]:
    """The dtypes of the floating-point tensors among an op's arguments."""
    for value in values:
        if isinstance(value, Tensor):
            if value.is_floating_point():
                yield value.dtype
        elif isinstance(value, list | tuple):
            yield from float_dtypes(value)
