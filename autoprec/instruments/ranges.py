"""How near a forward pass comes to the fp16 limit."""

import math
from contextlib import ExitStack
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from autoprec.instruments.modules import ModuleStack
from autoprec.instruments.ops import (
    FILLS,
    PRODUCTS,
    computes_values,
    extremes,
    op_name,
    read_all,
    tensors_of,
)


def peak_of(op: str, low: float, high: float) -> float:
    """The magnitude that counts against the limit.

    Attention masks put huge negative values into tensors on purpose, so the negative side counts
    only for sums of products, which is where real values overflow.
    """
    if op in FILLS or math.isnan(high):
        return 0.0
    return max(high, -low) if op in PRODUCTS else max(high, 0.0)


@cache
def _watched_name(op: Any) -> str | None:
    return op_name(op) if isinstance(op, torch._ops.OpOverload) and computes_values(op) else None


class RangeWatcher(TorchDispatchMode):
    """Records the extremes of every fp16 result. Nothing is read back until `peaks`."""

    supports_higher_order_operators = True

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self._modules = ModuleStack(model)
        self._exit = ExitStack()
        self._places: list[tuple[str | None, str]] = []
        self._extremes: list[Tensor] = []

    def __enter__(self) -> "RangeWatcher":
        self._exit.enter_context(self._modules.following())
        super().__enter__()
        return self

    def __exit__(self, *exception: Any) -> None:
        super().__exit__(*exception)
        self._exit.close()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if name := _watched_name(op):
            # Further results are an op's workspace and statistics.
            tensor = next(tensors_of(result), None)
            if tensor is not None and tensor.dtype == torch.float16:
                self._places.append((self._modules.current, name))
                self._extremes += extremes(tensor)
        return result

    def peaks(self) -> dict[str | None, float]:
        """The largest fp16 magnitude in each module since the last call; inf for an overflow."""
        values = read_all(self._extremes)
        peaks: dict[str | None, float] = {}
        infinity_is_deliberate = False
        for (module, op), low, high in zip(self._places, values[::2], values[1::2], strict=True):
            infinity_is_deliberate |= op in FILLS and high == math.inf
            peak = peak_of(op, low, high)
            if math.isfinite(peak) or not infinity_is_deliberate:
                peaks[module] = max(peaks.get(module, 0.0), peak)
        self._places, self._extremes = [], []
        return peaks
