"""How near a forward pass comes to the fp16 limit."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from autoprec.recipes.formats import FP16, Format
from autoprec.tensors.ops import FILLS, PRODUCTS, extremes, read_all, tensors_of
from autoprec.tracing.observer import Observer


def peak_of(op: str, low: float, high: float) -> float:
    """The magnitude that counts against the limit.

    Attention masks put huge negative values into tensors on purpose, so the negative side counts
    only for sums of products, which is where real values overflow.
    """
    if op in FILLS or math.isnan(high):
        return 0.0
    return max(high, -low) if op in PRODUCTS else max(high, 0.0)


class RangeWatcher(Observer):
    """Records the extremes of every result in one format. Nothing is read back until `peaks`."""

    def __init__(self, model: nn.Module, watched: Format = FP16) -> None:
        super().__init__(model)
        self._dtype = getattr(torch, watched.dtype)
        self._places: list[tuple[str | None, str]] = []
        self.unread: list[Tensor] = []
        self.depths: dict[str | None, float] = {}
        """After `peaks`: each module's largest finite negative magnitude, masks included."""

    def observe(self, name: str | None, run: Callable[[], Any], args: Any, kwargs: Any) -> Any:
        result = run()
        # Further results are an op's workspace and statistics.
        tensor = next(tensors_of(result), None) if name else None
        if name and tensor is not None and tensor.dtype == self._dtype:
            self._places.append((self.modules.current, name))
            self.unread += extremes(tensor)
        return result

    def peaks(self, values: Sequence[float] = ()) -> dict[str | None, float]:
        """The largest fp16 magnitude in each module since the last call; inf for an overflow.

        A caller that has already read `unread` back passes its `values`.
        """
        values = values or read_all(self.unread)
        peaks: dict[str | None, float] = {}
        self.depths, infinity_is_deliberate = {}, False
        for (module, op), low, high in zip(self._places, values[::2], values[1::2], strict=True):
            infinity_is_deliberate |= op in FILLS and high == math.inf
            if op not in FILLS and math.isfinite(low):
                self.depths[module] = max(self.depths.get(module, 0.0), -low)
            peak = peak_of(op, low, high)
            if math.isfinite(peak) or not infinity_is_deliberate:
                peaks[module] = max(peaks.get(module, 0.0), peak)
        self._places, self.unread = [], []
        return peaks
