"""The dtype and layout that the user gave each weight, for code that no trial has compared."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from autoprec.torch_compat.internals import BatchNorm, buffer_slots, version_of, weight_slots


class _Scope(threading.local):
    left_alone = False
    """The call in progress runs as its author wrote it. A recipe's wrappers stand aside."""
    is_training = False
    """Within a layout's `training`."""


scope = _Scope()
open_swaps: list[object] = []
"""While there is one, a model's `parameters()` may be copies."""
# These outlive a layout, since a later one finds the weights already changed.
_CAST = "_cast_from_to"  # an attribute, since torch cannot swap a tensor that has a weak reference
own_strides: Any = WeakIdKeyDictionary()


def store_as(tensor: Tensor, dtype: torch.dtype) -> None:
    vars(tensor)[_CAST] = own_dtype(tensor), dtype
    tensor.grad = None
    tensor.data = tensor.data.to(dtype)


def own_dtype(tensor: Tensor) -> torch.dtype:
    """If the user has cast it since, as for export, that is its own."""
    own, assigned = vars(tensor).get(_CAST, (tensor.dtype, tensor.dtype))
    found: torch.dtype = own if assigned == tensor.dtype else tensor.dtype
    return found


def is_rounded(tensor: Tensor) -> bool:
    return tensor.element_size() == 2 and own_dtype(tensor) != tensor.dtype


def is_reordered(tensor: Tensor) -> bool:
    return tensor.ndim > 3 and tensor in own_strides and own_strides[tensor] != tensor.stride()


def in_own_form(weight: Tensor, values: Tensor | None = None) -> Tensor:
    """The weight, or `values` that are taken from it, in fp32 and in the weight's own layout."""
    values = weight if values is None else values
    dtype = torch.float32 if is_rounded(weight) and values.dtype == weight.dtype else values.dtype
    if is_reordered(weight) and values.stride() == weight.stride() and values.shape == weight.shape:
        return values.new_empty_strided(values.shape, own_strides[weight], dtype=dtype).copy_(
            values
        )
    return values.to(dtype)


@contextmanager
def left_alone(model: nn.Module, *, narrows: bool = False) -> Iterator[None]:
    """In this block, the model computes as it would under no recipe.

    With `narrows`, weights that were loaded in half and have been widened are half again.
    """
    norms = [m for m in model.modules() if isinstance(m, BatchNorm)] if narrows else []
    wide = {weight for module in norms for weight in module.parameters()}  # like their statistics

    def narrowed(weight: Tensor) -> Tensor:
        return in_own_form(weight).to(torch.float32 if weight in wide else own_dtype(weight))

    with (
        standing_aside(),
        swapped(model, narrowed if narrows else in_own_form),
        _own_buffers(model, narrows),
    ):
        yield


@contextmanager
def standing_aside() -> Iterator[None]:
    """As `left_alone`, where the recipe has changed no weight."""
    before, scope.left_alone = scope.left_alone, True
    try:
        yield
    finally:
        scope.left_alone = before


@contextmanager
def swapped(
    model: nn.Module, copy_of: Callable[[Tensor], Tensor]
) -> Iterator[dict[Tensor, Tensor]]:
    """For one block, the model's modules hold these copies. Gradients flow back through them."""
    slots = [
        (weight_slots(module), name, weight)
        for module in model.modules()
        for name, weight in weight_slots(module).items()
        if isinstance(weight, nn.Parameter) and not nn.parameter.is_lazy(weight)
    ]
    wants_gradients = torch.is_grad_enabled()
    # An inference tensor would have no version.
    with torch.inference_mode(False), torch.set_grad_enabled(wants_gradients):
        copies: dict[Tensor, Tensor] = {w: copy_of(w) for w in {w for _, _, w in slots}}
    slots = [slot for slot in slots if copies[slot[2]] is not slot[2]]
    # A tensor subclass passes its writes on by itself.
    versions = {w: version_of(copies[w]) for _, _, w in slots if type(copies[w]) is Tensor}
    open_swaps.append(slots)
    for weights, name, weight in slots:
        weights[name] = copies[weight]
    try:
        yield copies
    finally:
        for weights, name, weight in slots:
            weights[name] = weight
        open_swaps.pop()
        for weight, version in versions.items():
            # As by a constraint. A frozen weight's moving average is often kept through `data`.
            if version_of(copies[weight]) != version or (
                not weight.requires_grad and weight.itemsize > 2
            ):
                new = copies[weight].detach()  # a master keeps the bits that its copy never had
                weight.data.copy_(torch.where(weight.data.to(new.dtype) == new, weight.data, new))


@contextmanager
def _own_buffers(model: nn.Module, narrows: bool) -> Iterator[None]:
    """In place, since a call may update them."""
    changed = [
        (module, name, buffer.dtype, torch.float32 if is_rounded(buffer) else own_dtype(buffer))
        for module in model.modules()
        for name, buffer in buffer_slots(module).items()
        if buffer is not None and own_dtype(buffer) != buffer.dtype
        if is_rounded(buffer) or (narrows and not isinstance(module, BatchNorm))
    ]

    def convert(to_own: bool) -> None:
        with torch.inference_mode(False):
            for module, name, dtype, own in changed:
                buffer = buffer_slots(module)[name]
                if buffer is not None and buffer.is_inference():  # the call has replaced it
                    buffer = buffer_slots(module)[name] = buffer.clone()
                if buffer is not None and buffer.dtype in (dtype, own):
                    store_as(buffer, own if to_own else dtype)

    convert(to_own=True)
    try:
        yield
    finally:
        convert(to_own=False)
