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
    pages = torch.frombuffer(_zero_pages(span * dtype.itemsize), dtype=dtype)
    return torch.empty(0, dtype=dtype, device="cpu").set_(pages.untyped_storage(), 0, size, stride)


def _zero_pages(nbytes: int) -> mmap.mmap:
    if sys.platform == "win32":
        return mmap.mmap(-1, nbytes)
    return mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE | _NO_RESERVE)
