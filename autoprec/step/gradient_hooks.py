"""Users' code that meets a gradient during the backward pass gets it at its true size.

A hook that clips at 0.1 would otherwise clip the scaled gradient, and leave next to nothing.
"""

import weakref
from collections.abc import Callable, Iterable
from functools import cache, wraps
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from autoprec.core.user_code import origin_of_function
from autoprec.tensors.containers import leaves, map_leaves
from autoprec.torch_compat import targets
from autoprec.torch_compat.internals import tensor_hooks
from autoprec.torch_compat.patching import Arguments, Function, Patches

_pass = SimpleNamespace(scale=1.0)
_retained: list[weakref.ref[Tensor]] = []


class scaled_by:
    """Around a backward pass."""

    def __init__(self, scale: float) -> None:
        self._scale = scale

    def __enter__(self) -> None:
        self._before, _pass.scale = _pass.scale, self._scale

    def __exit__(self, *error: object) -> None:
        _pass.scale = self._before


def retained() -> list[Tensor]:
    """The results on which `retain_grad` was called, and which are still alive."""
    if not _retained:
        return []
    alive = [tensor for reference in _retained if (tensor := reference()) is not None]
    _retained[:] = map(weakref.ref, alive)
    return alive


def follow_hooks(weights: Iterable[Tensor]) -> None:
    """Those that these have already, and any from now on. With no scale, it changes nothing."""
    _patch_torch()
    for weight in weights:
        for hooks, wrap in zip(tensor_hooks(weight), (_on_values, _on_a_weight), strict=True):
            for key, hook in (hooks or {}).items():
                hooks[key] = wrap(hook)


@cache
def _patch_torch() -> Patches:
    def on_registering(wrap: Callable[[Function], Function]) -> Callable[[Function], Function]:
        return lambda stock: lambda tensor, hook: stock(tensor, wrap(hook))

    def on_retaining(stock: Function) -> Function:
        def retain_grad(tensor: Tensor) -> None:
            if not (tensor.is_leaf or tensor.retains_grad):
                _retained.append(weakref.ref(tensor))
            stock(tensor)

        return retain_grad

    def on_a_module(arguments: Arguments) -> None:
        for name in ("user_hooks", "user_pre_hooks"):
            arguments[name] = list(map(_on_values, arguments[name]))

    patches = Patches()
    patches.wrap(targets.GRADIENT_HOOK, on_registering(_on_values))
    patches.wrap(targets.ACCUMULATED_HOOK, on_registering(_on_a_weight))
    patches.wrap(targets.RETAIN_GRAD, on_retaining)
    patches.before(targets.MODULE_BACKWARD_HOOKS, on_a_module)
    return patches


def _is_users(hook: Any) -> bool:
    """torch's own hooks, autoprec's and those that are wrapped already expect the scale."""
    return origin_of_function(hook) != "machinery"


def _on_values(hook: Function) -> Function:
    @wraps(hook)
    def with_true_gradients(*args: Any) -> Any:
        if (scale := _pass.scale) == 1:
            return hook(*args)
        given = [leaf for leaf in leaves(args) if isinstance(leaf, Tensor)]
        true = map_leaves(lambda v: _widened(v) / scale if isinstance(v, Tensor) else v, args)
        if (result := hook(*true)) is None:
            return None
        # A module's hook returns what stands for its first argument after the module.
        dtypes = iter([tensor.dtype for tensor in given])
        return map_leaves(
            lambda v: (v * scale).to(next(dtypes, v.dtype)) if isinstance(v, Tensor) else v, result
        )

    return with_true_gradients if _is_users(hook) else hook


def _on_a_weight(hook: Function) -> Function:
    @wraps(hook)
    def with_a_true_gradient(weight: Tensor) -> None:
        scale = _pass.scale
        _multiply(weight, 1 / scale)
        try:
            hook(weight)
        finally:
            _multiply(weight, scale)

    return with_a_true_gradient if _is_users(hook) else hook


def _multiply(weight: Tensor, factor: float) -> None:
    if factor != 1 and weight.grad is not None:
        weight.grad.detach().mul_(factor)


def _widened(gradient: Tensor) -> Tensor:
    return gradient.to(torch.promote_types(gradient.dtype, torch.float32))
