"""Batches of any shape: nested containers, dataclasses, framework types and the user's classes."""

import copy
import dataclasses
import math
from collections import UserDict
from collections.abc import Callable, Mapping, MutableMapping
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence
from torch.utils.data import Dataset

TRAINING_FLOATS = (torch.float32, torch.float16, torch.bfloat16)
_SCALARS = (type(None), bool, int, float, str, bytes)


def map_tensors(change: Callable[[Tensor], Any], value: Any) -> Any:
    """A copy of `value` with each tensor changed. Containers keep their types."""
    return _Walk(change).over(value)


@dataclasses.dataclass
class _Walk:
    change: Callable[[Tensor], Any]
    enters: Callable[[Any], bool] = lambda value: True
    """Whether to look inside an object that is neither a container nor a dataclass."""
    otherwise: Callable[[Any], Any] = lambda value: value
    """For what shows no tensors."""
    _open: set[int] = dataclasses.field(default_factory=set)
    _changes: int = 0

    def over(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            self._changes += 1
            return self.change(value)
        if isinstance(value, _SCALARS) or id(value) in self._open:
            return value
        self._open.add(id(value))  # an object may point back at its owner
        try:
            return self._rebuilt(value)
        finally:
            self._open.remove(id(value))

    def _rebuilt(self, value: Any) -> Any:
        if isinstance(value, PackedSequence):  # its batch sizes must stay on the CPU
            data = self.over(value.data)
            indices = [None if index is None else index.to(data.device) for index in value[2:]]
            return PackedSequence(data, value.batch_sizes, *indices)
        if isinstance(value, list | tuple):
            items = [self.over(item) for item in value]
            return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
        if isinstance(value, Mapping):
            return self._mapping(value)
        names = attribute_names(value) or (_all_attributes(value) if self.enters(value) else [])
        changes = self._changes
        attributes = {name: self.over(getattr(value, name)) for name in names}
        if changes == self._changes:
            return self.otherwise(value)
        holder = copy.copy(value)
        for name, item in attributes.items():
            object.__setattr__(holder, name, item)
        return holder

    def _mapping(self, value: Mapping[Any, Any]) -> Any:
        changed = {key: self.over(item) for key, item in value.items()}
        if not isinstance(value, MutableMapping):
            return changed
        mapping = copy.copy(value)
        if not isinstance(value, dict | UserDict):  # the copy must not write to the same store
            for name, item in getattr(mapping, "__dict__", {}).items():
                if isinstance(item, dict):
                    vars(mapping)[name] = copy.copy(item)
        for key, item in changed.items():
            mapping[key] = item
        return mapping


def attribute_names(value: Any) -> list[str]:
    """The fields of an object that only holds data; none for any other object."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [field.name for field in dataclasses.fields(value) if hasattr(value, field.name)]
    return list(vars(value)) if isinstance(value, SimpleNamespace) else []


def is_machinery(value: Any) -> bool:
    """What a batch may point at, but is no part of it: a model, a tokenizer, its data set."""
    return isinstance(value, ModuleType | Dataset) or (callable(value) and not _moves_itself(value))


def _moves_itself(value: Any) -> bool:
    """torch's convention for a batch of one's own class is a `to` or a `pin_memory` method."""
    has_method = hasattr(type(value), "to") or hasattr(type(value), "pin_memory")
    return has_method and not isinstance(value, torch.nn.Module)


def _all_attributes(value: Any) -> list[str]:
    if is_machinery(value):
        return []
    slots = (name for kind in type(value).__mro__ for name in vars(kind).get("__slots__", ()))
    filled = [name for name in slots if not name.startswith("__") and hasattr(value, name)]
    return [*getattr(value, "__dict__", ()), *filled]


def tensors_in(value: Any) -> list[Tensor]:
    found: list[Tensor] = []
    if _gather_plainly(value, found):
        return found
    found.clear()

    def collect(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    map_tensors(collect, value)
    return found


def is_plain(value: Any) -> bool:
    return _gather_plainly(value, [])


def _gather_plainly(value: Any, found: list[Tensor], depth: int = 3) -> bool:
    """Whether it holds only tensors and scalars, in plain containers. Most calls' arguments do."""
    if isinstance(value, Tensor):
        found.append(value)
    elif type(value) in (tuple, list, dict) and depth:
        for item in value.values() if type(value) is dict else value:
            if not _gather_plainly(item, found, depth - 1):
                return False
    else:
        return isinstance(value, _SCALARS)
    return True


def cast_floats(value: Any, dtype: torch.dtype) -> Any:
    """Cast floating-point tensors. Integers and deliberate float64 are left alone.

    So is an object that does not look like a batch: a module's arguments pass through here too,
    and a key-value cache must stay the object that its owner holds.
    """
    if isinstance(value, Tensor):
        return value.to(dtype) if value.dtype in TRAINING_FLOATS else value
    return _Walk(lambda tensor: cast_floats(tensor, dtype), _moves_itself).over(value)


def copy_to(batch: Any, device: torch.device) -> Any:
    """A private copy on the device, so that code which edits a batch cannot spoil the next run."""

    def tensor(value: Tensor) -> Tensor:
        # A blocking copy to a GPU would wait for the last step's update.
        own = value.detach().to(device, non_blocking=device.type == "cuda", copy=True)
        return own.requires_grad_(value.requires_grad)

    def opaque(value: Any) -> Any:
        if isinstance(value, np.ndarray):
            return value.copy()
        if is_machinery(value) or not hasattr(type(value), "to"):
            return value
        own = copy.deepcopy(value)
        moved = own.to(device)
        return own if moved is None else moved

    return _Walk(tensor, otherwise=opaque).over(batch)


def _arrays_in(batch: Any) -> list[Any]:
    """Its tensors and NumPy arrays that have a leading dimension."""
    found: list[Any] = []

    def collect(value: Any) -> Any:
        if isinstance(value, Tensor | np.ndarray) and value.ndim:
            found.append(value)
        return value

    _Walk(collect, otherwise=collect).over(batch)
    return found


def listed_samples(batch: Any) -> int | None:
    """How many, in a batch as detection models take it: a list of images, and one of targets."""
    if not isinstance(batch, list | tuple) or not all(isinstance(c, list | tuple) for c in batch):
        return None
    kinds = {
        kind
        for column in batch
        for kind in (Tensor, Mapping)
        if all(isinstance(sample, kind) for sample in column)
    }
    return len(batch[0]) if len(kinds) == 2 and len(set(map(len, batch))) == 1 else None


def batch_size(batch: Any) -> int:
    """The leading dimension of the first tensor that has one, unless the samples are listed."""
    return listed_samples(batch) or next((len(array) for array in _arrays_in(batch)), 1)


def can_split(batch: Any, parts: int) -> bool:
    if listed := listed_samples(batch):
        return listed >= parts
    arrays = _arrays_in(batch)
    sizes = {len(array) for array in arrays}
    return len(sizes) == 1 and sizes.pop() >= parts and all(map(torch.is_tensor, arrays))


def _samples_at(listed: Any, positions: list[int]) -> Any:
    columns = [type(column)(column[position] for position in positions) for column in listed]
    return type(listed)(*columns) if hasattr(listed, "_fields") else type(listed)(columns)


def with_batch_size(batch: Any, size: int) -> Any:
    """The batch's first samples, repeated if it has too few."""
    if listed := listed_samples(batch):
        return _samples_at(batch, [index % listed for index in range(size)])

    def resized(tensor: Tensor) -> Tensor:
        if not tensor.ndim or len(tensor) == size:
            return tensor
        # Both keep the layout, such as channels last.
        if size < len(tensor):
            return tensor[:size].clone()
        return torch.cat([tensor] * math.ceil(size / len(tensor)))[:size]

    return map_tensors(resized, batch)


def split(batch: Any, parts: int) -> list[Any]:
    """The batch in `parts` pieces along its leading dimension; a short one in fewer."""

    def piece(index: int) -> Any:
        if listed := listed_samples(batch):
            return _samples_at(batch, torch.arange(listed).tensor_split(parts)[index].tolist())
        return map_tensors(lambda t: t.tensor_split(parts)[index] if t.ndim else t, batch)

    parts = 1 if parts == 1 else min(parts, batch_size(batch))
    return [batch] if parts <= 1 else [piece(index) for index in range(parts)]
