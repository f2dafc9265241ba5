"""Operations on many tensors at once, without a kernel launch for each."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from operator import attrgetter

import torch
from torch import Tensor

from autoprec.torch_compat.dtensors import local

_KIND = attrgetter("device", "dtype", "is_sparse", "__class__")


def _values(tensor: Tensor) -> Tensor:
    """The real, dense values that this rank has of a tensor, sharing their memory."""
    dense = tensor._values() if tensor.is_sparse else local(tensor)
    return torch.view_as_real(dense) if dense.is_complex() else dense


def _by_kind(tensors: Iterable[Tensor]) -> list[list[Tensor]]:
    """torch takes its fast path only for lists of one device and dtype."""
    tensors = list(tensors)
    if len(kinds := set(map(_KIND, tensors))) == 1:
        [(_, dtype, is_sparse, kind)] = kinds
        if kind is Tensor and not (is_sparse or dtype.is_complex):
            return [tensors]
    groups: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
    for tensor in map(_values, tensors):
        groups.setdefault((tensor.device, tensor.dtype), []).append(tensor)
    return list(groups.values())


def total_norm(tensors: Iterable[Tensor]) -> Tensor:
    """The L2 norm of all this rank's values, in fp32. It is finite only if every value is."""
    norms = []
    for group in _by_kind(tensors):
        if group[0].is_floating_point():
            dtype = torch.promote_types(group[0].dtype, torch.float32)
            norms.append(torch.stack(torch._foreach_norm(group, 2, dtype=dtype)).float())
    if not norms:
        return torch.zeros(())
    norm: Tensor = torch.linalg.vector_norm(torch.cat([n.to(norms[0].device) for n in norms]))
    return norm


def non_finite(tensors: Iterable[Tensor], *, may_write: bool = True) -> list[Tensor]:
    """Scalars whose sum is zero only if every value is finite. It may write each value back."""
    flags = []
    for group in _by_kind(tensors):
        # On a GPU a norm moves half the bytes. On a CPU it takes four times the calls.
        is_quick = may_write and group[0].is_cpu and group[0].dtype == torch.float32
        flags += unscale_(group, 1.0) if is_quick else [(~total_norm(group).isfinite()).float()]
    return flags


def multiply_(tensors: Iterable[Tensor], factor: float | Tensor) -> None:
    for group in _by_kind(tensors):
        if isinstance(factor, Tensor):
            torch._foreach_mul_(group, factor.to(group[0].device))
        else:
            torch._foreach_mul_(group, factor)


def zero_(tensors: Iterable[Tensor]) -> None:
    for group in _by_kind(tensors):
        torch._foreach_zero_(group)


def unscale_(tensors: Iterable[Tensor], scale: float) -> list[Tensor]:
    """Divide by the scale. Returns scalars whose sum is zero only if every value is finite."""
    flags, had_gradients = [], torch.is_grad_enabled()
    torch._C._set_grad_enabled(False)  # `no_grad` would take as long as the kernel does
    try:
        for group in _by_kind(tensors):
            if group[0].dtype == torch.bfloat16:  # CUDA has no fused kernel for it
                torch._foreach_mul_(group, 1 / scale)
                flags.append((~total_norm(group).isfinite()).float())
                continue
            flag = torch.zeros((), dtype=torch.float32, device=(device := group[0].device))
            torch._amp_foreach_non_finite_check_and_unscale_(group, flag, _inverse(scale, device))
            flags.append(flag)
    finally:
        torch._C._set_grad_enabled(had_gradients)
    return flags


def _inverse(scale: float, device: torch.device) -> Tensor:
    # An instrument must see it made, and may make it a fake.
    make = _scalar.__wrapped__ if torch._C._len_torch_dispatch_stack() else _scalar
    return make(1 / scale, device)


@lru_cache(maxsize=8)
def _scalar(value: float, device: torch.device) -> Tensor:
    return torch.full((), value, dtype=torch.float32, device=device)


def copy_(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    if targets:
        with torch.no_grad():
            torch._foreach_copy_(list(targets), list(sources))
