"""CUDA's cumsum, which keeps its running total in half precision."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from autoprec.emulation.casts import HALVES
from autoprec.torch_compat.overrides import Kernel

_MIN_LEVELS, _MAX_LEVELS = 5, 10


def cumsum_in_half(native: Kernel, values: Tensor, dim: int, /, **kwargs: Any) -> Any:
    dtype = kwargs.get("dtype") or kwargs.get("out", values).dtype
    if dtype not in HALVES:
        return native(values, dim, **kwargs)
    totals = values.to(dtype, memory_format=torch.contiguous_format, copy=True)
    result = native(values, dim, **kwargs)  # for torch's checks and the result's layout
    # A lone vector goes to CUB, whose order of additions depends on the card.
    if totals.numel() <= 1 or totals.numel() == totals.shape[dim]:
        return result
    if dim % totals.dim() == totals.dim() - 1:
        return result.copy_(_scan_rows(totals.flatten(0, -2)).reshape(totals.shape))
    # Each step needs the last one's rounded total, and no CPU kernel scans that way.
    for before, current in pairwise(totals.unbind(dim)):
        current.add_(before)
    return result.copy_(totals)


def _scan_rows(rows: Tensor) -> Tensor:
    """Each stretch of a row is scanned as a tree, starting from the total before it."""
    count, length = rows.shape
    levels = min(_tree_levels(count, length), (length - 1).bit_length())
    stretches = pad(rows, (0, -length % 2**levels)).view(count, -1, 2**levels)
    carried = rows.new_zeros(count)
    for stretch in stretches.unbind(1):
        stretch[:, 0].add_(carried)
        for level in range(levels):
            first, second = stretch.view(count, -1, 2, 2**level).unbind(2)
            second.add_(first[..., -1:])
        carried = stretch[:, -1]
    return stretches.flatten(1)[:, :length]


def _tree_levels(count: int, length: int) -> int:
    """CUDA shares 512 threads between rows and columns, in about the ratio of the tensor's."""
    balance = 9 + (length - 1).bit_length() - (count - 1).bit_length()
    if balance < 0:  # which wraps round, because CUDA works it out unsigned
        return _MAX_LEVELS
    return min(max(balance // 2 + 1, _MIN_LEVELS), _MAX_LEVELS)
