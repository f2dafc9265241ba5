"""The gradient of linear upsampling, which CUDA sums with half-precision atomics."""

import math
from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor

from autoprec.emulation.casts import HALVES
from autoprec.torch_compat.overrides import Kernel

# Sums this short are far from stalling, and the CPU's own kernel is many times faster.
_SHORT_SUM = 64
_TERMS_AT_A_TIME = 2**22


def linear_upsampling_backward(
    native: Kernel,
    gradient: Tensor,
    output_size: Sequence[int],
    input_size: Sequence[int],
    align_corners: bool,
    *scales: float | None,
) -> Any:
    result = native(gradient, output_size, input_size, align_corners, *scales)
    terms_per_pixel = 2 ** len(output_size) * gradient.numel() / max(1, result.numel())
    if gradient.dtype not in HALVES or terms_per_pixel <= _SHORT_SUM:
        return result
    if torch.are_deterministic_algorithms_enabled():  # CUDA then uses index_put, which sums in fp32
        return result
    # For each output pixel, the input pixels that it was mixed from and their weights.
    positions = gradient.new_zeros((1, 1), dtype=torch.long)
    weights = gradient.new_ones((1, 1), dtype=torch.float32)
    for size, enlarged, scale in zip_longest(input_size[2:], output_size, scales):
        neighbours, shares = _neighbours(size, enlarged, scale, align_corners)
        pixels = len(positions) * enlarged
        positions = (positions[:, None, :, None] * size + neighbours[:, None]).reshape(pixels, -1)
        weights = (weights[:, None, :, None] * shares[:, None]).reshape(pixels, -1)
    planes = gradient.reshape(-1, len(positions), 1)
    totals = gradient.new_zeros(len(planes), math.prod(input_size[2:]))
    step = max(1, _TERMS_AT_A_TIME // positions.numel())
    for some_totals, some_planes in zip(totals.split(step), planes.split(step), strict=True):
        starts = torch.arange(len(some_totals), device="cpu")[:, None, None] * totals.shape[1]
        terms = (some_planes * weights).to(gradient.dtype)
        some_totals.put_(starts + positions, terms, accumulate=True)  # rounds at every term
    return result.copy_(totals.view(result.shape))


def _neighbours(
    size: int, enlarged: int, scale: float | None, align_corners: bool
) -> tuple[Tensor, Tensor]:
    """Along one axis, the two inputs either side of each output, and their weights."""
    outputs = torch.arange(enlarged, dtype=torch.float32, device="cpu")
    if align_corners:
        places = outputs * ((size - 1) / max(1, enlarged - 1))
    else:
        places = ((outputs + 0.5) * (1 / scale if scale else size / enlarged) - 0.5).clamp(min=0)
    below = places.long()
    beyond = places - below
    neighbours = torch.stack([below, below + 1], 1).clamp(max=size - 1)
    return neighbours, torch.stack([1 - beyond, beyond], 1)
