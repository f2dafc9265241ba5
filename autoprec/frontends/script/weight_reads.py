"""The script's own code reads its weights as it did before the recipe changed their form.

An average, a snapshot or a product that it makes of half or channels-last weights is in fp32, and
in their own layout. Views still share the weights' memory, so writes reach them.
"""

import weakref
from collections.abc import Callable, Iterable
from enum import Enum, auto
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from autoprec.step.channels_last import in_own_layout
from autoprec.step.own_form import in_own_form, is_reordered, is_rounded, own_strides
from autoprec.taping.graph import written_by
from autoprec.tensors.containers import leaves, map_leaves
from autoprec.torch_compat import targets
from autoprec.torch_compat.compiler import not_a_frame
from autoprec.torch_compat.internals import PausableMode, schema_of
from autoprec.torch_compat.patching import Arguments, Patches

_RESHAPES = ("view", "view_as", "reshape", "reshape_as", "flatten", "ravel")
_MOVES = ("cpu", "cuda")
_ARITHMETIC = ("__rsub__", "__rdiv__", "__rtruediv__", "__rmatmul__", "__pow__", "__rpow__")


class _Use(Enum):
    COMPUTES = auto()
    SHARES = auto()
    """Its result is a view, or a copy that callers expect in the same dtype."""
    RESHAPES = auto()
    EXPORTS = auto()
    DEEP_COPIES = auto()
    ASSIGNS = auto()


class WeightReads(PausableMode):
    def __init__(self, weights: Callable[[], Iterable[Tensor]]) -> None:
        super().__init__()
        self._weights, self.is_on, self._is_stale = weights, False, True
        self.is_entered = False
        self._by_memory: Any = weakref.WeakKeyDictionary()

    def install(self, patches: Patches) -> None:
        patches.before(targets.AVERAGED_WEIGHTS, _in_the_average_s_dtypes)
        not_a_frame(WeightReads.__torch_function__, nor_its_calls=True)
        self.is_on = self.is_entered = True
        self.__enter__()  # type: ignore[no-untyped-call]

    def weights_have_moved(self) -> None:
        self._is_stale = True

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling() or not self.is_on or not (use := _use_of(function)):
            return function(*args, **kwargs)
        if use is _Use.EXPORTS:  # NumPy has no bf16, so the script by itself had fp32 here
            is_rounded_away = args[0].dtype == torch.bfloat16
            args, use = (args[0].float() if is_rounded_away else args[0], *args[1:]), _Use.COMPUTES
        if use is _Use.COMPUTES:
            return self._compute(function, args, kwargs)
        first: Any = next(iter((*args, *kwargs.values())), None)
        if use is _Use.RESHAPES:
            self._restore_layout(first)
        if (weight := self._weight_behind(first)) is None:
            return (
                _viewed(function, args, kwargs)
                if use is _Use.RESHAPES
                else function(*args, **kwargs)
            )
        if use is _Use.ASSIGNS:  # to `data` or `grad`, perhaps of a snapshot that was widened
            value, self._is_stale = args[1], True
            is_widened = isinstance(value, Tensor) and value.dtype == torch.float32
            if is_widened and value.shape == first.shape:
                value = torch.empty_like(first, device=value.device).copy_(value.detach())
            return function(first, value)
        result = function(*args, **kwargs)
        if use is _Use.DEEP_COPIES:
            result.data = in_own_form(weight, result.data)
        elif _is_dense(result) and result.dtype == first.dtype:
            self._by_memory[result.untyped_storage()] = weakref.ref(weight)
        return result

    def _compute(self, function: Any, args: Any, kwargs: Any) -> Any:
        if not any(self._weight_behind(v) is not None for v in leaves([args, [*kwargs.values()]])):
            return function(*args, **kwargs)
        target = written_by(function, args, kwargs)
        is_bulk_write = function.__name__.startswith("_foreach_") and function.__name__[-1] == "_"
        targets = list(args[0]) if is_bulk_write else [] if target is None else [target]
        copies: dict[Tensor, Tensor] = {}

        def as_own(value: Any) -> Any:
            if (weight := self._weight_behind(value)) is None:
                return value
            if value not in copies:
                copies[value] = in_own_form(weight, value)
            return copies[value]

        own_args, own_kwargs = map_leaves(as_own, (tuple(args), kwargs))
        result = function(*own_args, **own_kwargs)
        for written in filter(copies.__contains__, targets):
            written.copy_(copies[written])
        return result if target is None or result is not copies.get(target) else target

    def _restore_layout(self, tensor: Any) -> None:
        """A view of a weight, or of its gradient, needs the layout that the script knows."""
        if not _is_dense(tensor) or tensor.ndim < 4 or tensor.is_contiguous():
            return
        for weight in filter(is_reordered, self._weights()):
            owners = [weight] if weight.grad is None else [weight, weight.grad]
            shared = [t for t in owners if t.untyped_storage() is tensor.untyped_storage()]
            if shared and tensor.shape == weight.shape:
                for owner in owners:
                    owner.data = in_own_layout(weight, owner.data)
                tensor.data, self._is_stale = shared[0].data, True
                return

    def _weight_behind(self, tensor: Any) -> Tensor | None:
        if not _is_dense(tensor) or (tensor.element_size() != 2 and tensor.ndim < 4):
            return None
        if self._is_stale:
            self._is_stale = False
            for weight in self._weights():
                if _is_dense(weight) and (is_rounded(weight) or weight in own_strides):
                    self._by_memory[weight.untyped_storage()] = weakref.ref(weight)
        reference = self._by_memory.get(tensor.untyped_storage())
        found: Tensor | None = reference and reference()
        return found


def _in_the_average_s_dtypes(arguments: Arguments) -> None:
    """In torch 2.9, `AveragedModel` refuses half weights before it computes anything."""
    averages, weights = arguments["tensorlistlist"]
    pairs = zip(averages, weights, strict=True)
    arguments["tensorlistlist"] = [averages, [weight.to(one.dtype) for one, weight in pairs]]


def _viewed(function: Any, args: Any, kwargs: Any) -> Any:
    """For what has taken on the weights' layout, such as their momentum or a hook's activation."""
    try:
        return function(*args, **kwargs)
    except RuntimeError:
        if not (
            args and _is_dense(tensor := args[0]) and tensor.ndim > 3 and tensor.stride(1) == 1
        ):
            raise
    if tensor.requires_grad:
        return function(tensor.contiguous(), *args[1:], **kwargs)
    tensor.data = tensor.contiguous()  # so that a write through the view reaches it
    return function(*args, **kwargs)


def computes(function: Any) -> bool:
    """Whether it works on a tensor's values, as opposed to viewing, moving or asking about it."""
    return _use_of(function) in (_Use.COMPUTES, _Use.EXPORTS)


def _is_dense(value: Any) -> bool:
    return type(value) in (Tensor, nn.Parameter) and value.layout == torch.strided


@cache
def _use_of(function: Any) -> _Use | None:
    name, module = getattr(function, "__name__", ""), getattr(function, "__module__", None) or ""
    if name == "__set__":
        return _Use.ASSIGNS if function.__self__.__name__ in ("data", "grad") else None
    if name == "__deepcopy__":
        return _Use.DEEP_COPIES
    if name in _RESHAPES:
        return _Use.RESHAPES
    if name in (*_MOVES, "__getitem__"):
        return _Use.SHARES
    if name in ("numpy", "__array__"):
        return _Use.EXPORTS
    if name in _ARITHMETIC or module == "torch.nn.functional":
        return _Use.COMPUTES
    if name.startswith("__") or module.startswith("torch.distributed"):
        return None
    return _use_by_schema(name)


def _use_by_schema(name: str) -> _Use | None:
    packet: Any = getattr(torch.ops.aten, name, None)
    overloads = [getattr(packet, each) for each in getattr(packet, "overloads", list)()]
    if not overloads or any(torch.Tag.inplace_view in op.tags for op in overloads):
        return None
    results = [result for op in overloads for result in schema_of(op).returns]
    if any(result.alias_info and not result.alias_info.is_write for result in results):
        return _Use.SHARES
    gives_values = any("Tensor" in str(result.type) for result in results)
    is_setting = name in ("requires_grad_", "data", "_has_compatible_shallow_copy_type")
    return _Use.COMPUTES if (gives_values or "_foreach" in name) and not is_setting else None
