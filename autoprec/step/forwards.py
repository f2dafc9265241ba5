"""What a layout puts in place of a module's `forward`."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from autoprec.step.fp8_linear import forward_in_fp8
from autoprec.step.own_form import scope
from autoprec.tensors.batches import cast_floats, tensors_in
from autoprec.tensors.containers import map_leaves


def forward_in_fp32(
    forward: Callable[..., Any],
    device_type: str,
    handed_on: SimpleNamespace,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    args, kwargs = _cast((args, kwargs), torch.float32)
    with torch.autocast(device_type, enabled=False):
        output = forward(*args, **kwargs)
    dtype = handed_on.dtype
    return output if dtype is None or scope.left_alone else _cast(output, dtype)


def forward_in_half(
    forward: Callable[..., Any], device_type: str, dtype: torch.dtype, /, *args: Any, **kwargs: Any
) -> Any:
    """For a layer with half weights that autocast would run in fp32."""
    if scope.left_alone:
        return forward(*args, **kwargs)
    args, kwargs = _cast((args, kwargs), dtype)
    with torch.autocast(device_type, enabled=False):
        return forward(*args, **kwargs)


def forward_on_half_inputs(
    forward: Callable[..., Any], dtype: torch.dtype, /, *args: Any, **kwargs: Any
) -> Any:
    if not scope.left_alone:
        args, kwargs = _cast((args, kwargs), dtype)
    return forward(*args, **kwargs)


def widen_arguments(module: nn.Module, args: Any, kwargs: Any) -> Any:
    return widened((args, kwargs))


def widened(value: Any, *, keep: torch.dtype | None = None) -> Any:
    """In fp32. The very same object if it needs no cast: a model may fill a list that it gets."""
    halves = {torch.float16, torch.bfloat16} - {keep}
    if type(value) is torch.Tensor:
        return value.float() if value.dtype in halves else value
    if halves.isdisjoint(tensor.dtype for tensor in tensors_in(value)):
        return value
    return cast_floats(value, torch.float32)


def _cast(value: Any, dtype: torch.dtype) -> Any:
    """`cast_floats`, with the usual cases in a form that torch.compile traces without a break."""
    scalars = (type(None), bool, int, float, str)
    return map_leaves(
        lambda leaf: leaf if type(leaf) in scalars else cast_floats(leaf, dtype), value
    )


def is_replaced(forward: Any) -> bool:
    """Whether this is what a layout has put in place of a module's `forward`."""
    wrappers = (forward_in_fp32, forward_in_half, forward_on_half_inputs, forward_in_fp8)
    return getattr(forward, "func", None) in wrappers


def own_forward(module: nn.Module) -> Any:
    """Its class's, or what the user has put in its place, as some LoRA code does."""
    forward: Any = module.forward
    return forward.args[0] if is_replaced(forward) else forward


def reduce_without_wrappers(module: nn.Module, protocol: int) -> Any:
    """A pickle or a copy of a model has no trace of autoprec in it."""
    reduced = object.__reduce_ex__(module, protocol)
    state = reduced[2] if len(reduced) > 2 else None
    if not (isinstance(state, dict) and "forward" in state):
        return reduced
    forward, state = state["forward"], dict(state)
    state["forward"] = forward = forward.args[0] if is_replaced(forward) else forward
    if getattr(forward, "__func__", None) is type(module).forward:
        del state["forward"]
    return (*reduced[:2], state, *reduced[3:])
