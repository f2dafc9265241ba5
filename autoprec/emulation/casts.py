"""Casting an op's arguments and results."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from autoprec.tensors.containers import leaves, map_leaves

HALVES = (torch.float16, torch.bfloat16)
FLOATS = (*HALVES, torch.float32)
"""What autocast casts. It leaves float64 alone."""


def cast(value: Any, dtype: torch.dtype) -> Any:
    """The value with its half and fp32 tensors in `dtype`."""

    def cast_one(leaf: Any) -> Any:
        needed = isinstance(leaf, Tensor) and leaf.dtype != dtype and leaf.dtype in FLOATS
        return leaf.to(dtype=dtype) if needed else leaf

    return map_leaves(cast_one, value)


def float_dtypes(values: Any) -> Iterator[torch.dtype]:
    """The dtypes of the floating-point tensors among an op's arguments."""
    return (t.dtype for t in leaves(values) if isinstance(t, Tensor) and t.is_floating_point())
