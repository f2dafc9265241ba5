"""Batches of any shape: nested containers, dataclasses and framework types."""

import copy
import dataclasses
from collections import UserDict
from collections.abc import Callable, Mapping, MutableMapping
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

TRAINING_FLOATS = (torch.float32, torch.float16, torch.bfloat16)


def map_tensors(change: Callable[[Tensor], Any], value: Any) -> Any:
    """A copy of `value` with each tensor changed. Containers keep their types."""
    if isinstance(value, Tensor):
        return change(value)
    if isinstance(value, PackedSequence):  # its batch sizes must stay on the CPU
        data = change(value.data)
        indices = [None if index is None else index.to(data.device) for index in value[2:]]
        return PackedSequence(data, value.batch_sizes, *indices)
    if isinstance(value, list | tuple):
        items = [map_tensors(change, item) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, Mapping):
        changed = {key: map_tensors(change, item) for key, item in value.items()}
        if not isinstance(value, dict | UserDict):
            return changed
        mapping: MutableMapping[Any, Any] = copy.copy(value)
        for key, item in changed.items():
            mapping[key] = item
        return mapping
    if names := attribute_names(value):
        holder = copy.copy(value)
        for name in names:
            object.__setattr__(holder, name, map_tensors(change, getattr(value, name)))
        return holder
    return value


def attribute_names(value: Any) -> list[str]:
    """The fields of an object that only holds data; none for any other object."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [field.name for field in dataclasses.fields(value) if hasattr(value, field.name)]
    return list(vars(value)) if isinstance(value, SimpleNamespace) else []


def tensors_in(value: Any) -> list[Tensor]:
    found: list[Tensor] = []

    def collect(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    map_tensors(collect, value)
    return found


def cast_floats(value: Any, dtype: torch.dtype) -> Any:
    """Cast floating-point tensors. Integers and deliberate float64 are left alone."""
    return map_tensors(lambda t: t.to(dtype) if t.dtype in TRAINING_FLOATS else t, value)


def copy_to(batch: Any, device: torch.device) -> Any:
    """A private copy on the device, so that code which edits a batch cannot spoil the next run."""
    if not tensors_in(batch) and callable(getattr(batch, "to", None)):
        return copy.deepcopy(batch).to(device)
    return map_tensors(lambda tensor: tensor.detach().to(device, copy=True), batch)


def batch_size(batch: Any) -> int:
    """The leading dimension of the first tensor that has one."""
    return next((len(tensor) for tensor in tensors_in(batch) if tensor.ndim), 1)


def size_in_bytes(batch: Any) -> int:
    dense = (tensor for tensor in tensors_in(batch) if tensor.layout == torch.strided)
    return sum(tensor.nbytes for tensor in dense)


def can_split(batch: Any, parts: int) -> bool:
    sizes = {len(tensor) for tensor in tensors_in(batch) if tensor.ndim}
    return len(sizes) == 1 and sizes.pop() >= parts


def split(batch: Any, parts: int) -> list[Any]:
    """The batch in `parts` pieces along its leading dimension; a short one in fewer."""

    def piece(index: int) -> Any:
        return map_tensors(lambda t: t.tensor_split(parts)[index] if t.ndim else t, batch)

    parts = min(parts, batch_size(batch))
    return [batch] if parts <= 1 else [piece(index) for index in range(parts)]
