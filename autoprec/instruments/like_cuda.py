"""Counting a step that runs on the CPU as CUDA would run it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

from torch import Tensor, nn
from torch.optim import Optimizer

from autoprec.instruments.counter import Counter


@contextmanager
def counting_like_cuda(counter: Counter, model: nn.Module, optimizer: Optimizer) -> Iterator[None]:
    with ExitStack() as stack:
        for group in optimizer.param_groups:
            if group.get("foreach", False) is None and not group.get("fused"):
                stack.callback(group.update, foreach=None)
                group["foreach"] = True
        stack.enter_context(_waiting_for_lists(counter))
        yield


def _waiting_for_lists(counter: Counter) -> Any:
    """On the CPU `tolist` runs no op. On CUDA it is a copy that the host waits for."""
    tolist = Tensor.tolist

    def counted(tensor: Tensor) -> Any:
        counter.record("tolist", [], waits=True)
        return tolist(tensor)

    return patch.object(Tensor, "tolist", counted)
