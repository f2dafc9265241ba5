"""How much a batch holds, and a checksum of it."""

import pickle
import zlib
from collections import UserDict
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autoprec.tensors.batches import is_machinery, tensors_in


class Contents(NamedTuple):
    checksum: int
    size: int | None
    """In bytes, if it can be told."""


def contents_of(batch: Any) -> Contents:
    """Pickling reaches strings, arrays and images as well as tensors. Nothing is stored."""
    tally = _Tally()
    try:
        _Reader(tally).dump(batch)
    except Exception:  # an object that cannot be pickled may raise anything
        tally = _Tally()
        _Reader(tally).dump(tensors_in(batch))
        return Contents(tally.checksum, None)
    return Contents(tally.checksum, tally.size)


class _Tally:
    checksum = size = 0

    def write(self, data: Any) -> None:
        self.checksum = zlib.crc32(data, self.checksum)
        self.size += memoryview(data).nbytes


class _Reader(pickle.Pickler):
    def __init__(self, tally: _Tally) -> None:
        super().__init__(tally, protocol=4)
        self._tally = tally

    def persistent_id(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            for part in _dense_parts(value.detach()):
                flat = torch.empty(part.shape, dtype=part.dtype, device="cpu").copy_(part).view(-1)
                self._tally.write(flat.view(torch.uint8).numpy())
            return str(value.dtype), None if value.is_nested else tuple(value.shape)
        if isinstance(value, UserDict):  # a tokenizer's own records pickle in no fixed order
            return value.data
        # By name, since a notebook's classes cannot be looked up.
        return getattr(value, "__name__", type(value).__name__) if is_machinery(value) else None


def _dense_parts(tensor: Tensor) -> list[Tensor]:
    if tensor.is_nested:
        return list(tensor.unbind())
    if tensor.layout == torch.strided:
        return [tensor]
    sparse = tensor.to_sparse().coalesce()
    return [sparse.indices(), sparse.values()]
