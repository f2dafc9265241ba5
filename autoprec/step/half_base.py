"""Weights that the user made small: a frozen base in 16 bits, as under LoRA, or a quantised one.

They are never stored in another dtype. A pass that wants one casts a weight for one op at a time.
"""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from autoprec.step.own_form import own_dtype
from autoprec.tensors.containers import leaves, map_leaves
from autoprec.torch_compat.dtensors import is_sharded
from autoprec.torch_compat.internals import (
    is_wrapper_subclass,
    no_torch_function,
    schema_of,
    wrapper_like,
)

Distortion = Callable[[Tensor], Tensor]

state = SimpleNamespace(includes_trained=False)
"""Where fp32 weights do not fit, those that a script trains in half stay so in fp32 passes too."""
distortions: dict[Tensor, Distortion] = {}
"""What a test would do to a weight in place, had it the bits. It is done to each cast instead."""

_HALF = (torch.float16, torch.bfloat16)
_PACKED = (torch.uint8, torch.int8, torch.int32)


def is_half_base(tensor: Tensor, *, in_fp32: bool = True) -> bool:
    is_as_loaded = tensor.dtype in _HALF and own_dtype(tensor) == tensor.dtype
    is_frozen = not tensor.requires_grad or (in_fp32 and state.includes_trained)
    is_plain = isinstance(tensor, nn.Parameter) and not is_sharded(tensor)
    return is_as_loaded and is_frozen and is_plain and not is_packed(tensor)


def is_packed(tensor: Tensor) -> bool:
    """Its bits are codes, whatever its dtype says."""
    is_quantised = hasattr(tensor, "quant_state") or is_wrapper_subclass(type(tensor))
    return not tensor.requires_grad and is_quantised and not is_sharded(tensor)


def is_frozen_small(tensor: Tensor) -> bool:
    """Nothing changes it, so it needs no snapshot."""
    return is_half_base(tensor, in_fp32=False) or is_packed(tensor)


def quantised_tensors(model: nn.Module) -> set[Tensor]:
    """Packed weights, with the scales and biases that their kernels read in fixed dtypes."""
    found: set[Tensor] = set()
    for module in model.modules():
        own = [*module.parameters(recurse=False), *module.buffers(recurse=False)]
        if any(is_packed(t) or (t.dtype in _PACKED and t.ndim == 2) for t in own):
            found.update(tensor for tensor in own if not tensor.requires_grad)
    return found


def recast(weight: Tensor, dtype: torch.dtype) -> Tensor:
    if weight.dtype == dtype and weight not in distortions:
        return weight
    if weight.ndim < 2:  # too small to matter, and a norm's custom kernel needs a plain tensor
        return distortions.get(weight, lambda values: values)(weight).to(dtype)
    return lazily_cast(weight, dtype)


def lazily_cast(weight: Tensor, dtype: torch.dtype) -> Tensor:
    if weight.requires_grad:
        trained: Tensor = _WithGradient.apply(weight, dtype)  # type: ignore[no-untyped-call]
        return trained
    return Recast(weight.detach(), dtype, distortions.get(weight))


class Recast(Tensor):
    """A weight that acts as if it had another dtype. Autograd saves it at its stored size."""

    stored: Tensor
    distortion: Distortion | None
    __torch_function__ = no_torch_function

    def __new__(cls, stored: Tensor, dtype: torch.dtype, distortion: Distortion | None) -> "Recast":
        self: Recast = wrapper_like(cls, stored, dtype, stored.device)
        self.stored, self.distortion = stored, distortion
        return self

    def __init__(self, *args: Any) -> None:
        """`__new__` has done it all."""

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Recast({self.stored.dtype} as {self.dtype}, {tuple(self.shape)})"

    def data_ptr(self) -> int:
        raise RuntimeError(
            f"a custom kernel needs this weight in its own dtype, {self.stored.dtype}"
        )

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return ["stored"], (self.dtype, self.distortion)

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], settings: Any, *shape: Any) -> "Recast":
        return Recast(inner["stored"], *settings)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first, kwargs = args[0], kwargs or {}
        if isinstance(first, Recast) and op.is_view and op is not torch.ops.aten.view.dtype:
            views = op(first.stored, *args[1:], **kwargs)
            return map_leaves(lambda view: Recast(view, first.dtype, first.distortion), views)
        if isinstance(first, Recast) and op is torch.ops.aten.embedding.default:
            return first._cast(op(first.stored, *args[1:], **kwargs))  # only the rows in use
        casts = {
            id(v): v._cast(v.stored)
            for v in leaves([args, [*kwargs.values()]])
            if isinstance(v, Recast)
        }
        args, kwargs = map_leaves(lambda value: casts.get(id(value), value), (args, kwargs))
        result = op(*args, **kwargs)
        if schema_of(op).is_mutable and isinstance(first, Recast) and not first.distortion:
            first.stored.copy_(args[0])
        return first if isinstance(first, Recast) and result is args[0] else result

    def _cast(self, values: Tensor) -> Tensor:
        return (self.distortion(values) if self.distortion else values).to(self.dtype)


class _WithGradient(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, weight: Tensor, dtype: torch.dtype) -> Tensor:
        return Recast(weight.detach(), dtype, distortions.get(weight))

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return gradients[0], None  # autograd rounds it to the weight's dtype
