"""Compiling a model in place, so that its `state_dict` and its copies stay as they are."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, partial
from types import FunctionType
from typing import Any

import torch
from torch import nn

from autoprec.step.own_form import scope
from autoprec.torch_compat.compiler import (
    call_eagerly,
    compiled_call_of,
    heed_late_hooks,
    is_in_compiled_code,
    is_observed,
    not_a_frame,
)

_stance: Callable[[], AbstractContextManager[Any]] = nullcontext


def entry_points(model: nn.Module) -> Iterator[nn.Module]:
    """The model, and its parts, which a loss may call one by one."""
    if not _is_container(model):
        yield model
    for child in model.children():
        if _is_container(model) or _is_container(child):
            yield from entry_points(child)
        elif next(child.parameters(), None) is not None:
            yield child


def compiled_call(module: nn.Module) -> Callable[..., Any]:
    """For the module's compiled call. After `module.compile()`, it keeps those options."""
    not_a_frame(_call)
    return partial(_call, module, compiled_call_of(module))


def own_compiled_call(module: nn.Module) -> Callable[..., Any] | None:
    """The module's compiled call as it would be under no recipe."""
    call: Any = compiled_call_of(module)
    own: Callable[..., Any] | None = call.args[1] if getattr(call, "func", None) is _call else call
    return own


@contextmanager
def only_recipes_compile() -> Iterator[None]:
    """For trials: the user's own `torch.compile` is off, since pairing and tracing need each op."""
    global _stance
    with torch.compiler.set_stance("force_eager"):
        before, _stance = _stance, partial(torch.compiler.set_stance, "default")
        try:
            yield
        finally:
            _stance = before


def _is_container(module: nn.Module) -> bool:
    return type(module).forward is nn.Module.forward


def _call(module: nn.Module, own: Callable[..., Any] | None, /, *args: Any, **kwargs: Any) -> Any:
    if is_in_compiled_code() or is_observed() or (scope.left_alone and own is None):
        return call_eagerly(module, *args, **kwargs)
    kind: type = type(module)
    with _stance():
        return (own or partial(_compiled(kind), module))(*args, **kwargs)


@cache
def _compiled(kind: type) -> Callable[..., Any]:
    """`module.compile()` would skip the frames of torch's own layers, such as a Sequential."""

    def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return call_eagerly(module, *args, **kwargs)

    heed_late_hooks()
    # Dynamo gives up on a code object after a few variants, so each class gets its own.
    code = call.__code__.replace(co_name=f"call_{kind.__name__}")
    return torch.compile(FunctionType(code, globals()))
