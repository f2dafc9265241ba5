"""Undoing what a forward pass did to BatchNorm statistics and other buffers."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from autoprec.torch_compat import bulk
from autoprec.torch_compat.internals import buffer_slots


class _Saved(NamedTuple):
    module: nn.Module
    name: str
    buffer: Tensor
    copy: Tensor

    @property
    def now(self) -> Tensor | None:
        """A module may replace its buffer instead of updating it."""
        return getattr(self.module, self.name, None)

    def restore(self) -> None:
        # Through `data`, since a graph that is still to be used may have saved the buffer.
        if self.buffer.shape == self.copy.shape:
            self.buffer.data.copy_(self.copy)
        else:
            self.buffer.data = self.copy.clone()
        buffer_slots(self.module)[self.name] = self.buffer


class BufferSnapshot:
    def __init__(self, model: nn.Module) -> None:
        self._names = {module: name for name, module in model.named_modules()}
        self._slots: dict[nn.Module, dict[str, Tensor | None]] = {}
        self._saved: list[_Saved] = []

    def take(self) -> None:
        earlier = {_kind(saved.module, saved.name, saved.copy): saved.copy for saved in self._saved}
        # A TorchScript module's `_buffers` has only part of a dict's methods.
        self._slots = {
            m: dict(buffer_slots(m).items()) for m in self._names if len(buffer_slots(m))
        }
        self._saved = []
        for module, buffers in self._slots.items():
            for name, buffer in buffers.items():
                if buffer is not None and _is_writable(buffer):
                    copy = earlier.get(_kind(module, name, buffer))
                    copy = torch.empty_like(buffer) if copy is None else copy
                    self._saved.append(_Saved(module, name, buffer, copy))
        bulk.copy_([saved.copy for saved in self._saved], [saved.buffer for saved in self._saved])

    def restore(self) -> None:
        """All of them. That is sound only if the modules' plain attributes are restored too."""
        for module, buffers in self._slots.items():
            for name, buffer in buffers.items():
                buffer_slots(module)[name] = buffer
        for saved in self._saved:
            saved.restore()

    def suspects(self) -> Tensor:
        """How many were finite and no longer are, without waiting for the device."""
        pairs = [
            (saved.copy, now)
            for saved in self._saved
            if (now := saved.now) is not None and _is_statistic(now) and _is_statistic(saved.copy)
        ]
        if not pairs:
            return torch.zeros(())
        before, after = map(bulk.finite_each, zip(*pairs, strict=True))
        return (before & ~after).sum()

    def spoiled(self) -> list[str]:
        """Those that have come to hold NaN or inf. A mask's -inf is there on purpose."""
        return [
            f"{self._names[saved.module]}.{saved.name}".lstrip(".")
            for saved in self._saved
            if _is_spoiled(saved)
        ]

    def restore_statistics(self) -> None:
        """Only norm layers, and modules with a spoiled buffer.

        Any other may be a cache, which would then disagree with what its module remembers of it.
        """
        owners = {saved.module for saved in self._saved if _is_spoiled(saved)}
        for saved in self._saved:
            if saved.module in owners or getattr(saved.module, "track_running_stats", False):
                saved.restore()


def _kind(module: nn.Module, name: str, tensor: Tensor) -> tuple[object, ...]:
    return module, name, tensor.shape, tensor.dtype, tensor.device


def _is_writable(buffer: Tensor) -> bool:
    if nn.parameter.is_lazy(buffer) or buffer.layout != torch.strided or buffer.is_inference():
        return False
    is_expanded = 0 in buffer.stride() and not buffer.is_contiguous()
    return not is_expanded


def _is_statistic(buffer: Tensor) -> bool:
    return buffer.is_floating_point() and buffer.layout == torch.strided and buffer.numel() > 0


def _is_spoiled(saved: _Saved) -> bool:
    now = saved.now
    if now is None or not (_is_statistic(now) and _is_statistic(saved.copy)):
        return False
    return bool(saved.copy.isfinite().all()) and not bool(now.max() < math.inf)
