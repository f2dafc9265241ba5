"""Tensors on pages that read as zeros, and take no memory until they are written."""

import mmap
import sys

import torch
from torch import Tensor

from autoprec.cost.shapes import Shape

# Linux would otherwise refuse a mapping that is larger than the machine's memory.
_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)


def untouched_zeros(shape: Shape) -> Tensor:
    size, stride, dtype = shape.size, shape.stride, shape.dtype
    span = 1 + sum((length - 1) * step for length, step in zip(size, stride, strict=True))
    zeros = mmap.mmap(-1, span * dtype.itemsize, flags=mmap.MAP_PRIVATE | _NO_RESERVE)
    pages = torch.frombuffer(zeros, dtype=dtype)
    return torch.empty(0, dtype=dtype, device="cpu").set_(pages.untyped_storage(), 0, size, stride)
