"""Kernels that have no fp32 form, such as FlashAttention's. Everything around them can be fp32."""

import threading
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from autoprec.core.user_code import is_device_error, is_out_of_memory
from autoprec.step.forwards import widened
from autoprec.tensors.containers import leaves, map_leaves
from autoprec.torch_compat import targets
from autoprec.torch_compat.internals import (
    custom_function_call,
    is_bare,
    op_call_name,
    running_node,
)
from autoprec.torch_compat.patching import Function, Patches

# bf16 first, since the reference has no loss scale to keep fp16's gradients from underflowing.
_HALVES = (torch.bfloat16, torch.float16)
# Checkpointing ends a recomputation with an exception of its own, which must pass.
_REFUSALS = (RuntimeError, AssertionError, TypeError, ValueError)


class _Nesting(threading.local):
    in_a_kernel = False


class HalfOnly:
    """An op, Function or bare layer that raises on fp32 gets 16 bits. Its result is widened."""

    def __init__(self, known: Iterable[str], *, discovers: bool) -> None:
        self.names = dict.fromkeys(known)
        self._discovers, self._nesting = discovers, _Nesting()

    def install(self, patches: Patches) -> None:
        if not (self.names or self._discovers):
            return
        apply = custom_function_call()
        patches.set(targets.CUSTOM_FUNCTION, classmethod(self._wrap(apply, _function_name)))
        for target in targets.OP_CALLS:
            patches.replace(target, lambda stock: self._wrap(stock, op_call_name))
        patches.wrap(targets.ATTENTION, lambda stock: self._wrap(stock, lambda *_: "attention"))
        patches.replace(targets.MODULE_BODY, self._wrap_layer)

    def _wrap_layer(self, stock: Function) -> Function:
        """For one with no weights that checks its input's dtype before it calls a kernel."""

        def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            name = type(module).__name__
            is_wanted = self._discovers or name in self.names
            if is_wanted and is_bare(module) and not self._nesting.in_a_kernel:
                return self._call(name, partial(stock, module), args, kwargs)
            return stock(module, *args, **kwargs)

        return call

    def _wrap(self, stock: Function, name_of: Callable[..., str | None]) -> Function:
        def call(*args: Any, **kwargs: Any) -> Any:
            name = name_of(*args)
            if name is None or self._nesting.in_a_kernel:
                return stock(*args, **kwargs)
            # A Function's own backward pass calls its ops on what it saved, and that is half.
            may_be_new = self._discovers and running_node() is None
            if not (may_be_new or name in self.names):
                return stock(*args, **kwargs)
            self._nesting.in_a_kernel = True
            try:
                return self._call(name, stock, args, kwargs)
            finally:
                self._nesting.in_a_kernel = False

        return call

    def _call(self, name: str, stock: Function, args: Any, kwargs: Any) -> Any:
        try:
            return stock(*args, **kwargs)
        except _REFUSALS as error:
            is_accident = is_out_of_memory(error) or is_device_error(error)
            if is_accident or not any(map(_is_wide, leaves([args, [*kwargs.values()]]))):
                raise
            for dtype in _HALVES:
                try:
                    result = _in_half(stock, dtype, args, kwargs)
                except _REFUSALS:
                    continue
                self.names[name] = None
                return result
            raise


def _function_name(kind: type, *args: Any) -> str | None:
    """None for one that runs a whole block, as checkpointing does."""
    return None if any(map(callable, args)) else kind.__name__


def _in_half(stock: Function, dtype: torch.dtype, args: Any, kwargs: Any) -> Any:
    args, kwargs = map_leaves(lambda v: v.to(dtype) if _is_wide(v) else v, (args, kwargs))
    return widened(stock(*args, **kwargs))


def _is_wide(value: Any) -> bool:
    """Such a kernel wants its slopes and scales, which are vectors, in fp32."""
    return isinstance(value, Tensor) and value.dtype == torch.float32 and value.ndim > 1
