"""Undoing what a forward pass did to BatchNorm statistics and other buffers."""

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

    def restore(self) -> None:
        put_back(self.buffer, self.copy)
        buffer_slots(self.module)[self.name] = self.buffer


class BufferSnapshot:
    def __init__(self, model: nn.Module) -> None:
        self._modules = list(model.modules())
        self._slots: dict[nn.Module, dict[str, Tensor | None]] = {}
        self._saved: list[_Saved] = []

    def take(self) -> None:
        earlier = {_kind(saved.module, saved.name, saved.copy): saved.copy for saved in self._saved}
        # A TorchScript module's `_buffers` has only part of a dict's methods.
        self._slots = {
            m: dict(buffer_slots(m).items()) for m in self._modules if len(buffer_slots(m))
        }
        self._saved = []
        for module, buffers in self._slots.items():
            for name, buffer in buffers.items():
                if buffer is not None and is_writable(buffer):
                    copy = earlier.get(_kind(module, name, buffer))
                    copy = torch.empty_like(buffer) if copy is None else copy
                    self._saved.append(_Saved(module, name, buffer, copy))
        bulk.copy_([saved.copy for saved in self._saved], [saved.buffer for saved in self._saved])

    def restore(self) -> None:
        """That is sound only if the modules' plain attributes are restored too."""
        for module, buffers in self._slots.items():
            for name, buffer in buffers.items():
                buffer_slots(module)[name] = buffer
        for saved in self._saved:
            saved.restore()


def put_back(buffer: Tensor, copy: Tensor) -> None:
    # Through `data`, since a graph that is still to be used may have saved the buffer.
    if buffer.shape == copy.shape:
        buffer.data.copy_(copy)
    else:
        buffer.data = copy.clone()


def _kind(module: nn.Module, name: str, tensor: Tensor) -> tuple[object, ...]:
    return module, name, tensor.shape, tensor.dtype, tensor.device


def is_writable(buffer: Tensor) -> bool:
    if nn.parameter.is_lazy(buffer) or buffer.layout != torch.strided or buffer.is_inference():
        return False
    is_expanded = 0 in buffer.stride() and not buffer.is_contiguous()
    return not is_expanded
