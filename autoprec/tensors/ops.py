"""What kind of work an ATen op does."""

from collections.abc import Callable, Iterator
from functools import partial
from operator import attrgetter, methodcaller
from typing import Any

import torch
from torch import Tensor

from autoprec.tensors.containers import leaves
from autoprec.torch_compat.compiler import is_observed
from autoprec.torch_compat.internals import without_any_autocast

# Sums of products: where half precision overflows, with either sign.
PRODUCTS = frozenset(
    {"mm", "addmm", "bmm", "addbmm", "mv", "addmv", "dot", "convolution", "_convolution"}
)
# They add many values into a few, and in half precision round after each.
SCATTERED_SUMS = frozenset(
    {"index_add", "index_put", "index_reduce", "put", "scatter_add", "scatter_reduce", "scatter"}
)
# They squeeze a wide range of inputs up against a limit, where few numbers are left.
SATURATING = frozenset({"sigmoid", "tanh", "erf", "_softmax", "cos", "exp", "hardsigmoid"})
# These write a constant that the author chose, so an extreme value from them is deliberate.
FILLS = frozenset(
    {
        *("full", "full_like", "new_full", "fill", "fill_diagonal", "masked_fill", "where"),
        *("scalar_tensor", "lift_fresh", "constant_pad_nd", "nan_to_num", "triu", "tril"),
    }
)
_UNINITIALISED = frozenset(
    {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "resize", "set"}
)
_FEW = 8
_IS_CPU, _ITEM = attrgetter("is_cpu"), methodcaller("item")
_FOLDED_SIDE = 127  # a prime, so that no column of a weight lands in one place
_FOLDS_AT_ONCE = 256


def op_name(op: Any) -> str:
    """`add` for both aten::add.Tensor and aten::add_.Tensor."""
    return str(op.overloadpacket.__name__).removesuffix("_")


def computes_values(op: Any) -> bool:
    """False for views, which hold nothing new, and for fresh memory, which holds garbage."""
    is_view = op.is_view or torch.Tag.inplace_view in op.tags or op_name(op) == "_unsafe_view"
    return not is_view and op_name(op) not in _UNINITIALISED


def tensors_of(values: Any) -> Iterator[Tensor]:
    """The dense, non-empty tensors among an op's arguments or results."""
    tensors = (leaf for leaf in leaves(values) if isinstance(leaf, Tensor))
    return (t for t in tensors if t.layout == torch.strided and not t.is_nested and t.numel())


def extremes(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """The lowest and highest value, in one pass and without waiting for the device."""
    if not tensor.is_contiguous():  # in memory order the reduction needs no copy
        tensor = tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True))
    low, high = torch.aminmax(tensor)
    return low, high


def read_all(scalars: list[Tensor]) -> list[float]:
    """The values of many scalar tensors, with one synchronisation."""
    if not scalars:
        return []
    if len(scalars) <= _FEW and all(map(_IS_CPU, scalars)) and not is_observed():
        return list(map(float, map(_ITEM, scalars)))
    device = next((scalar.device for scalar in scalars if not scalar.is_cpu), None)
    with torch.no_grad(), without_any_autocast():
        return torch.stack([scalar.to(device) for scalar in scalars]).float().tolist()


def sample_of(tensor: Tensor, size: int) -> Tensor:
    """At most `size` values, from positions that depend on the shape alone."""
    flat = tensor.detach().reshape(-1)
    if len(flat) <= size:
        return flat.clone()
    # A plain stride would often read one column only; a prime one wraps around evenly.
    return flat[torch.arange(size, device=flat.device) * 2_147_483_647 % len(flat)]


def folded(tensor: Tensor) -> Tensor:
    """A small matrix with the same norm, to about 1%. Sums and differences keep theirs too.

    Every value is added into it with a random sign that depends on its position alone.
    """
    if (size := tensor.numel()) <= _FOLDED_SIDE**2:
        return tensor
    generator = torch.Generator(tensor.device).manual_seed(size)
    total = torch.zeros(_FOLDED_SIDE**2, dtype=torch.float32, device=tensor.device)
    for piece in tensor.detach().reshape(-1).split(_FOLDS_AT_ONCE * len(total)):
        signs = torch.empty_like(piece, dtype=torch.int8).random_(2, generator=generator) * 2 - 1
        signed = torch.nn.functional.pad(piece.float() * signs, (0, -len(piece) % len(total)))
        total += signed.view(-1, len(total)).sum(0)
    return total.view(_FOLDED_SIDE, _FOLDED_SIDE)


def read_later(scalars: list[Tensor]) -> Callable[[], list[float]]:
    """Start copying them to the host. What it returns waits for that, and for no later work."""
    device = next((scalar.device for scalar in scalars if scalar.is_cuda), None)
    if device is None:
        return partial(read_all, scalars)
    with torch.no_grad(), without_any_autocast():
        together = torch.stack([scalar.to(device, torch.float32) for scalar in scalars])
    on_host, copied = together.to("cpu", non_blocking=True), torch.cuda.Event()
    copied.record(torch.cuda.current_stream(device))

    def read() -> list[float]:
        copied.synchronize()
        return on_host.tolist()

    return read
