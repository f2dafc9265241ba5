"""Checks that the CPU's kernels make by raising, and CUDA's by an assert that ends the process."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from autoprec.torch_compat.overrides import Kernel, Override, overriding


def raising_like_the_cpu(device: torch.device) -> AbstractContextManager[None]:
    """For the two ops that a NaN trips. As an exception, the NaN can be traced and repaired."""
    return overriding(host_checks("CUDA")) if device.type == "cuda" else nullcontext()


def host_checks(key: str) -> list[Override]:
    return [Override("binary_cross_entropy", key, _bce), Override("multinomial", key, _multinomial)]


def _bce(native: Kernel, values: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    if not ((values >= 0) & (values <= 1)).all():
        raise RuntimeError("the input of binary_cross_entropy is not all from 0 to 1")
    return native(values, *args, **kwargs)


def _multinomial(native: Kernel, weights: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    if not (weights.isfinite() & (weights >= 0)).all() or not weights.any(-1).all():
        raise RuntimeError("the weights of multinomial hold NaN, inf or a negative, or only zeros")
    return native(weights, *args, **kwargs)
