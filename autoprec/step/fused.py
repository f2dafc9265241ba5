"""Taking a step of one of torch's optimizers with its fused kernel."""

from collections.abc import Mapping
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from autoprec.torch_compat.compiler import is_counted

_GRADIENT, _IS_SPARSE = attrgetter("grad"), attrgetter("is_sparse")


def has_faulty_kernel(group: Mapping[str, Any]) -> bool:
    """On a CPU, torch 2.13's fused SGD leaves half weights as they are. CUDA's does not."""
    is_sgd = "nesterov" in group
    halves = (weight.is_cpu and weight.element_size() == 2 for weight in group["params"])
    return is_sgd and any(halves) and not is_counted()


def prepare_for_fusing(optimizer: Optimizer, group: Mapping[str, Any]) -> bool:
    """Whether this step of the group can be fused. If so, its tensors are made ready.

    The kernel walks a weight, its gradient and its state side by side, and on a CPU does not look
    at their strides. A checkpoint from before a change of layout would be scrambled in silence.
    """
    if group.get("differentiable"):
        return False
    weights = [weight for weight in group["params"] if weight.grad is not None]
    gradients = list(map(_GRADIENT, weights))
    if any(map(_IS_SPARSE, gradients)) or not all(map(Tensor.is_floating_point, weights)):
        return False
    states = [optimizer.state.get(weight, {}) for weight in weights]
    # SGD's kernel starts the momentum of all its weights at once, or of none.
    if "momentum" in group and len({s.get("momentum_buffer") is None for s in states}) > 1:
        return False
    kept = [value for state in states for value in state.values() if isinstance(value, Tensor)]
    if _are_alike([*weights, *kept]) and all(map(Tensor.is_contiguous, gradients)):
        return True
    for weight, state in zip(weights, states, strict=True):
        strides = weight.stride()
        if weight.grad.stride() != strides:
            weight.grad = _laid_out_like(weight, weight.grad)
        for key, value in state.items():
            if not isinstance(value, Tensor):
                continue
            if key == "step":
                if value.device != weight.device:  # unfused, it is kept on the host
                    state[key] = value.to(weight.device, torch.float32)
            elif value.stride() != strides and value.shape == weight.shape:
                state[key] = _laid_out_like(weight, value)
    return all(weight.grad.stride() == weight.stride() for weight in weights)


def _are_alike(tensors: list[Tensor]) -> bool:
    """The usual case, in half the time: all in the default layout, and on one device."""
    devices = set(map(Tensor.get_device, tensors))
    return len(devices) == 1 and all(map(Tensor.is_contiguous, tensors))


def _laid_out_like(weight: Tensor, values: Tensor) -> Tensor:
    return torch.empty_like(weight, dtype=values.dtype).copy_(values.detach())
