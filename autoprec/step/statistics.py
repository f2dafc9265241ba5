"""Keeping a faulty step from a model's running statistics, cheaply enough for every step."""

import math
from operator import attrgetter
from typing import NamedTuple

import torch
from torch import Tensor, nn

from autoprec.step.buffers import is_writable, put_back
from autoprec.torch_compat import bulk
from autoprec.torch_compat.internals import buffer_slots, version_of

_FORM = attrgetter("shape", "dtype", "device")

Slots = dict[str, Tensor | None]


class _Owner(NamedTuple):
    """A module with buffers. It is not held, so that the script can free it."""

    name: str
    slots: Slots
    is_norm: bool


class _Saved(NamedTuple):
    owner: _Owner
    name: str
    buffer: Tensor
    copy: Tensor

    @property
    def is_spoiled(self) -> bool:
        """A mask's -inf is there on purpose."""
        now = self.owner.slots[self.name]
        if now is None or not (_is_statistic(now) and _is_statistic(self.copy)):
            return False
        return bool(self.copy.isfinite().all()) and not bool(now.max() < math.inf)

    def restore(self) -> None:
        put_back(self.buffer, self.copy)
        self.owner.slots[self.name] = self.buffer


class Statistics:
    def __init__(self, model: nn.Module) -> None:
        self._owners = [
            _Owner(name, buffer_slots(module), getattr(module, "track_running_stats", False))
            for name, module in model.named_modules()
            if len(buffer_slots(module))
        ]
        self._has_changed = any(owner.is_norm for owner in self._owners)
        self._others: list[Tensor] = []
        self._list(self._present())

    @property
    def are_constant(self) -> bool:
        """So far, no pass has written to a buffer, or replaced one."""
        if not self._has_changed and self._owners:
            is_written = self._versions != list(map(version_of, self._buffers))
            self._has_changed = is_written or list(map(id, self._present())) != self._identities
        return not self._has_changed

    def take(self) -> None:
        if self._owners:
            if _outline(present := self._present()) != self._outline:
                self._has_changed = True
                self._list(present)
            bulk.copy_(self._copies, self._buffers)

    def suspects(self) -> list[Tensor]:
        """Flags, on the device, that are set if one may have been spoiled."""
        if not self._owners:
            return []
        if list(map(id, present := self._present())) != self._identities:
            now = (buffer for buffer in present if buffer is not None and is_writable(buffer))
            return bulk.non_finite(filter(_is_statistic, now), may_write=False)
        flags = bulk.non_finite(self._others, may_write=False) if self._others else []
        if self._of_norms:
            total = torch.cat(self._of_norms).sum(dtype=torch.float32)
            flags.append(total - total)
        return flags

    def spoiled(self) -> list[str]:
        """Those that have come to hold NaN or inf since `take`."""
        names = [f"{s.owner.name}.{s.name}".lstrip(".") for s in self._saved if s.is_spoiled]
        if not names:  # so that a mask's -inf is a suspect only once
            self._others = [buffer for buffer in self._others if buffer.isfinite().all()]
        return names

    def restore(self) -> None:
        """Only norm layers, and modules with a spoiled buffer.

        Any other may be a cache, which would then disagree with what its module remembers of it.
        """
        owners = {saved.owner.name for saved in self._saved if saved.is_spoiled}
        for saved in self._saved:
            if saved.owner.name in owners or saved.owner.is_norm:
                saved.restore()

    def _present(self) -> list[Tensor | None]:
        # A TorchScript module's slots have only part of a dict's methods.
        return [buffer for owner in self._owners for _, buffer in owner.slots.items()]

    def _list(self, present: list[Tensor | None]) -> None:
        self._present_then = present  # so that no identity is used again
        self._identities, self._outline = list(map(id, present)), _outline(present)
        with torch.inference_mode(False):
            self._saved = [
                _Saved(owner, name, buffer, buffer.detach().clone())
                for owner in self._owners
                for name, buffer in owner.slots.items()
                if buffer is not None and is_writable(buffer)
            ]
        self._buffers, self._copies = [s.buffer for s in self._saved], [s.copy for s in self._saved]
        self._versions = list(map(version_of, self._buffers))
        floats = [saved for saved in self._saved if _is_statistic(saved.buffer)]
        self._of_norms = [s.buffer for s in floats if s.owner.is_norm and s.buffer.ndim == 1]
        self._others = [s.buffer for s in floats if not (s.owner.is_norm and s.buffer.ndim == 1)]


def _outline(buffers: list[Tensor | None]) -> list[object]:
    """What a copy must share with its buffer."""
    plain = [buffer for buffer in buffers if type(buffer) is Tensor and not buffer.is_nested]
    return [*map(id, buffers), *map(_FORM, plain)]


def _is_statistic(buffer: Tensor) -> bool:
    return buffer.is_floating_point() and buffer.layout == torch.strided and buffer.numel() > 0
