"""Giving untrained BatchNorm layers a batch's statistics before the first validation.

With the default ones a deep network's first validation loss can be in the thousands. That would
count as learning, and make any gap look small.
"""

from typing import Any

import torch
from torch import Tensor, nn

from autoprec.training.buffers import BufferSnapshot
from autoprec.trials.step import ReplayableStep, strict_fp32


def calibrate_batch_norms(step: ReplayableStep) -> None:
    model = step.precision.model
    layers: list[Any] = [module for module in model.modules() if _has_untrained_statistics(module)]
    if not layers:
        return
    with strict_fp32(model) as layout, torch.no_grad():
        own = [(layer, layer.momentum) for layer in layers]
        before = BufferSnapshot(model)
        before.take()
        for layer in layers:
            layer.momentum = 1.0
        finite = step.forward(step.prepare(), layout).isfinite()
        statistics = [{n: b.clone() for n, b in layer.named_buffers()} for layer in layers]
        before.restore()
    for (layer, momentum), found in zip(own, statistics, strict=True):
        layer.momentum = momentum
        if finite:  # otherwise the first step will show the fault
            layer.load_state_dict(found, strict=False)


def _has_untrained_statistics(module: nn.Module) -> bool:
    variance = getattr(module, "running_var", None)
    tracks = isinstance(variance, Tensor) and hasattr(module, "momentum")
    return tracks and bool(torch.as_tensor(variance).eq(1).all())
