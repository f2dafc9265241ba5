"""`flex_attention` is counted as dense attention, since no dispatch mode sees inside it."""

from typing import Any

import torch
from torch import Tensor, nn

from autoprec.torch_compat import targets
from autoprec.torch_compat.patching import Patches


def count_as_dense(patches: Patches) -> None:
    patches.set(targets.FLEX_ATTENTION, _dense)


def _dense(op: Any, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Any:
    is_grouped = query.shape[1] != key.shape[1]
    result = nn.functional.scaled_dot_product_attention(query, key, value, enable_gqa=is_grouped)
    statistics = torch.empty(result.shape[:-1], dtype=torch.float32, device=result.device)
    return result, statistics, statistics
