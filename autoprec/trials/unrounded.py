"""The fp32 values that half weights and buffers were rounded from.

Without them, a replay in fp32 would inherit the very rounding that it is meant to rule out.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from autoprec.tensors.ops import tensors_of

_originals: Any = WeakIdKeyDictionary()


def remember_unrounded(model: nn.Module) -> None:
    """Just before a mode with half weights is installed."""
    tensors = [t for t in (*model.parameters(), *model.buffers()) if not nn.parameter.is_lazy(t)]
    for tensor in tensors_of(tensors):
        if tensor.dtype == torch.float32:
            _originals[tensor] = tensor.detach().cpu()


@contextmanager
def unrounded(model: nn.Module, *, weights: bool = True) -> Iterator[None]:
    """In this block, each tensor that training has not changed has its fp32 values again."""
    with ExitStack() as undo:
        for tensor in (*(model.parameters() if weights else ()), *model.buffers()):
            if (original := _originals.get(tensor)) is None or tensor.dtype == original.dtype:
                continue
            if torch.equal(original.to(tensor.dtype), tensor.detach().cpu()):
                undo.callback(setattr, tensor, "data", tensor.data)
                undo.callback(setattr, tensor, "grad", None)
                tensor.grad, tensor.data = None, original.to(tensor.device, copy=True)
        yield
