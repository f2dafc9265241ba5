"""Dropout as CUDA runs it."""

from typing import Any

import torch
from torch import Tensor

from autoprec.torch_compat.overrides import Kernel


def fused_dropout(native: Kernel, values: Tensor, p: float, train: bool) -> Any:
    """One `native_dropout`, under the conditions in which CUDA chooses it."""
    if train and 0 < p < 1 and not values.is_nested and values.numel():
        return torch.native_dropout(values, p, True)[0]
    return native(values, p, train)
