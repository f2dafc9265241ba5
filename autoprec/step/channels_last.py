"""Storing the weights of convolutions with their channels innermost."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from autoprec.step.own_form import own_strides
from autoprec.torch_compat.internals import state_dict_hooks

_CONVOLUTIONS = (nn.Conv2d, nn.Conv3d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def to_channels_last(weights: Iterable[Tensor]) -> None:
    for weight in filter(lambda weight: not is_channels_last(weight), weights):
        own_strides.setdefault(weight, weight.stride())
        weight.grad = None
        weight.data = weight.data.to(memory_format=_CHANNELS_LAST[weight.ndim])


def convolution_weights(model: nn.Module) -> list[Tensor]:
    """Those that have a channels-last form."""
    layers = (module for module in model.modules() if isinstance(module, _CONVOLUTIONS))
    weights = (weight for layer in layers for weight in layer.parameters())
    return [w for w in weights if not nn.parameter.is_lazy(w) and w.ndim in _CHANNELS_LAST]


def is_channels_last(weight: Tensor) -> bool:
    """`is_contiguous` would not do: with one input channel, it holds in both layouts."""
    wanted = torch.empty_like(weight, device="meta", memory_format=_CHANNELS_LAST[weight.ndim])
    return weight.stride() == wanted.stride()


def save_in_own_layout(optimizer: Optimizer) -> None:
    """A fused optimizer would scramble channels-last state, on resuming without the recipe."""
    if (
        isinstance(optimizer, Optimizer)
        and _to_own_layout not in state_dict_hooks(optimizer).values()
    ):
        optimizer.register_state_dict_post_hook(_to_own_layout)


def _to_own_layout(optimizer: Optimizer, saved: dict[str, Any]) -> None:
    for group, packed in zip(optimizer.param_groups, saved["param_groups"], strict=True):
        for weight, index in zip(group["params"], packed["params"], strict=True):
            if weight in own_strides and (state := saved["state"].get(index)):
                saved["state"][index] = {k: in_own_layout(weight, v) for k, v in state.items()}


def in_own_layout(weight: Tensor, state: Any) -> Any:
    """Whatever has the weight's shape, such as its gradient or its momentum."""
    if isinstance(state, Tensor) and state.shape == weight.shape:
        return state.new_empty_strided(state.shape, own_strides[weight]).copy_(state)
    return state
