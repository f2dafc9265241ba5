"""Giving BatchNorm layers one batch's statistics, where their running ones are of no use.

With the default ones, or with ones that lag behind fast-moving weights, a deep network's validation
loss can be in the thousands, in any precision.
"""

from typing import Any

import torch
from torch import Tensor, nn

from autoprec.step.buffers import BufferSnapshot
from autoprec.trials.replayable import ReplayableStep, strict_fp32


def batch_norms(model: nn.Module) -> list[Any]:
    """Every layer with running statistics, whatever its class."""
    return [
        module
        for module in model.modules()
        if isinstance(getattr(module, "running_var", None), Tensor) and hasattr(module, "momentum")
    ]


def calibrate_untrained(step: ReplayableStep) -> None:
    """Otherwise a huge first loss would count as learning, and make any gap look small."""
    layers = batch_norms(step.precision.model)
    if untrained := [layer for layer in layers if layer.running_var.eq(1).all()]:
        calibrate(step, untrained)


def calibrate(step: ReplayableStep, layers: list[Any]) -> None:
    model = step.precision.model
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
