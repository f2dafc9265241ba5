"""Sums that CUDA keeps in half precision, where they stall or overflow.

Each kernel here lets the CPU's own run first, so that torch checks the arguments and lays out the
result, and then replaces the values.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from autoprec.emulation.casts import HALVES
from autoprec.emulation.cumsum import cumsum_in_half
from autoprec.emulation.upsampling import linear_upsampling_backward
from autoprec.torch_compat.overrides import Kernel, Override

_SCATTERS = (
    *("scatter_add", "scatter_add_", "scatter_add.out"),
    *("scatter.reduce", "scatter_.reduce", "scatter.reduce_out"),
    *("scatter.value_reduce", "scatter_.value_reduce", "scatter.value_reduce_out"),
    *("scatter_reduce.two", "scatter_reduce_.two", "scatter_reduce.two_out"),
)
_WARP = 32
# nll_loss2d deals a sample's pixels out to its blocks in runs, and adds a block per 128 runs.
_PIXELS_PER_RUN = 1024
_RUNS_PER_BLOCK = 128
_NO_REDUCTION, _MEAN = 0, 1

_values_unused = ContextVar("values_unused", default=False)


def accumulation_overrides() -> Iterator[Override]:
    # index_reduce and the backward of index_select, gather and repeat_interleave call these.
    for name in _SCATTERS:
        yield Override(name, "CPU", partial(_with_values_from, _scatter))
    for name in ("index_add", "index_add_", "index_add.out"):
        yield Override(name, "CPU", partial(_with_values_from, _index_add))
    yield Override("_index_put_impl_", "CPU", _index_put)
    for name in ("cumsum", "cumsum_", "cumsum.out"):
        yield Override(name, "CPU", cumsum_in_half)
    yield Override("nll_loss2d_forward", "CPU", _nll_loss2d)
    for name in ("linear1d", "bilinear2d", "trilinear3d"):
        yield Override(f"upsample_{name}_backward", "CPU", linear_upsampling_backward)


def _with_values_from(
    add_into: Callable[..., Tensor | None], native: Kernel, start: Tensor, /, *args: Any, **kw: Any
) -> Any:
    """`add_into` takes a contiguous copy of `start`. It returns None to keep the CPU's values."""
    if start.dtype not in HALVES or _values_unused.get():
        return native(start, *args, **kw)
    totals = torch.atleast_1d(start.clone(memory_format=torch.contiguous_format))
    token = _values_unused.set(True)  # the CPU's index_add calls scatter_add
    try:
        result = native(start, *args, **kw)
    finally:
        _values_unused.reset(token)
    kw.pop("out", None)
    if (values := add_into(totals, *args, **kw)) is not None:
        result.copy_(values.view(result.shape))
    return result


def _scatter(
    totals: Tensor,
    dim: int,
    index: Tensor,
    source: Tensor | float,
    reduce: str = "sum",
    include_self: bool = True,
) -> Tensor | None:
    if reduce not in ("add", "sum", "mean") or not index.numel():
        return None
    index, dim = torch.atleast_1d(index), dim % totals.dim()
    if isinstance(source, Tensor):
        terms = torch.atleast_1d(source)[tuple(map(slice, index.shape))]
        whole_rows = not any(step for axis, step in enumerate(index.stride()) if axis != dim)
        once = _deterministic_and_narrow(totals.shape[dim + 1 :] if whole_rows else ())
    else:
        terms, once = totals.new_full(index.shape, source), False
    positions = _positions(totals, dim, index)
    if not include_self:
        totals.view(-1).index_fill_(0, positions.flatten(), 0)
    totals = _add(totals, positions, terms, once=once)
    if reduce != "mean":
        return totals
    # The count is a sum in half as well.
    counts = torch.full_like(totals, include_self)
    counts = _add(counts, positions, torch.ones_like(terms), once=once)
    return totals / counts.clamp_(min=1)


def _index_add(
    totals: Tensor, dim: int, index: Tensor, source: Tensor, alpha: float = 1
) -> Tensor | None:
    if not source.numel():
        return None
    terms, dim = torch.atleast_1d(source), dim % totals.dim()
    if alpha != 1:
        terms = terms * terms.new_full((), alpha)
    positions = _positions(totals, dim, _along(index, dim, totals).expand(terms.shape))
    return _add(totals, positions, terms, once=_deterministic_and_narrow(totals.shape[dim + 1 :]))


def _positions(totals: Tensor, dim: int, index: Tensor) -> Tensor:
    """Where in the flattened `totals` each element of a scatter's index points."""
    positions = index.long() * totals.stride(dim)
    for axis, size in enumerate(index.shape):
        if axis != dim:
            offsets = torch.arange(size, device=totals.device) * totals.stride(axis)
            positions += _along(offsets, axis, totals)
    return positions


def _along(vector: Tensor, dim: int, like: Tensor) -> Tensor:
    return vector.reshape([-1 if axis == dim else 1 for axis in range(like.dim())])


def _add(totals: Tensor, positions: Tensor, terms: Tensor, *, once: bool) -> Tensor:
    """Round after every addition, as atomics do and the CPU's `put_` does, or else `once`."""
    if once:
        return totals.float().put_(positions, terms.float(), accumulate=True).to(totals.dtype)
    return totals.put_(positions, terms, accumulate=True)


def _deterministic_and_narrow(row: Sequence[int]) -> bool:
    """In deterministic mode, CUDA's scatters go through `index_put` instead of atomics."""
    return torch.are_deterministic_algorithms_enabled() and math.prod(row) <= _WARP


def _index_put(
    native: Kernel,
    totals: Tensor,
    indices: Sequence[Tensor | None],
    terms: Tensor,
    accumulate: bool = False,
    unsafe: bool = False,
) -> Any:
    """CUDA sums rows that fit a warp in fp32. Wider ones round at every term, as the CPU's do."""
    if not accumulate or totals.dtype not in HALVES or _row_size(totals, indices) > _WARP:
        return native(totals, indices, terms, accumulate, unsafe)
    exact = totals.float()
    result = native(totals, indices, terms, accumulate, unsafe)
    # An expanded tensor is allowed here, but cannot be copied into.
    if all(step or size == 1 for size, step in zip(totals.shape, totals.stride(), strict=True)):
        result.copy_(native(exact, indices, terms.float(), accumulate, unsafe))
    return result


def _row_size(totals: Tensor, indices: Sequence[Tensor | None]) -> int:
    """The elements after the indexed dimensions, which move to the front if they are apart."""
    indexed: list[bool] = []
    for index in indices:
        if index is not None and index.dtype in (torch.bool, torch.uint8):
            indexed += [True] * index.dim()
        else:
            indexed.append(index is not None)
    axes = [axis for axis, flag in enumerate(indexed) if flag]
    if axes and axes[-1] - axes[0] < len(axes):
        return math.prod(totals.shape[axes[-1] + 1 :])
    return math.prod(size for axis, size in enumerate(totals.shape) if axis not in axes)


def _nll_loss2d(
    native: Kernel,
    scores: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignore_index: int,
) -> Any:
    """The loss and the total weight are both rounded to half before the mean divides them."""
    if scores.dtype not in HALVES or reduction == _NO_REDUCTION or not target.numel():
        return native(scores, target, weight, reduction, ignore_index)
    losses, _ = native(scores, target, weight, _NO_REDUCTION, ignore_index)
    counted = target != ignore_index
    weights = counted if weight is None else weight.take(target.long() * counted).where(counted, 0)
    loss, total_weight = (_sum_by_blocks(terms, scores.dtype) for terms in (losses, weights))
    return loss / total_weight if reduction == _MEAN else loss, total_weight


def _sum_by_blocks(pixels: Tensor, dtype: torch.dtype) -> Tensor:
    """Each block sums its share of one sample in fp32, and adds that to a total in half."""
    pixels = pixels.flatten(1).float()
    blocks = max(1, math.ceil(pixels.shape[1] / _PIXELS_PER_RUN) // _RUNS_PER_BLOCK)
    if blocks > 1:
        pixels = pad(pixels, (0, -pixels.shape[1] % (blocks * _PIXELS_PER_RUN)))
        pixels = pixels.unflatten(1, (-1, blocks, _PIXELS_PER_RUN)).transpose(1, 2).flatten(2)
    shares = pixels.sum(-1).to(dtype)
    positions = torch.zeros_like(shares, dtype=torch.long)
    return _add(shares.new_zeros(()), positions, shares, once=False)
