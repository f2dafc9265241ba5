"""Random draws that are the same in every precision, so that two runs can be paired.

CUDA's kernels hand out random numbers in an order that depends on a tensor's dtype, layout and
alignment. Here every draw is made in a fresh, contiguous fp32 tensor and copied from there.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from autoprec.emulation.casts import HALVES, cast, float_dtypes
from autoprec.emulation.dropout import fused_dropout
from autoprec.torch_compat.overrides import (
    COMPOSITE,
    Kernel,
    Override,
    has_kernel,
    key_of,
    overriding,
)

# rand, randn, the *_like forms and the in-place, feature and alpha dropouts all end in these.
_FILLS = (
    *("normal_", "bernoulli_.float", "bernoulli_.Tensor", "exponential_"),
    *("cauchy_", "log_normal_", "geometric_"),
)
_SAMPLERS = (
    *("normal.Tensor_float", "normal.float_Tensor", "normal.Tensor_Tensor"),
    *("multinomial", "poisson", "_standard_gamma"),
)
_ATTENTION_DROPOUT_POSITION = 4


@contextmanager
def paired_randomness(
    model: nn.Module, device_type: str, *, keep_dtypes: bool = False
) -> Iterator[None]:
    """Make draws independent of dtype and layout, and switch off attention and RNN dropout.

    Those two draw inside fused kernels, out of reach. With `keep_dtypes` the draws themselves
    are left alone: dropout is one `native_dropout` in its input's dtype, as on CUDA.
    """
    overrides = [
        Override("dropout", COMPOSITE, fused_dropout),
        Override("scaled_dot_product_attention", COMPOSITE, _attention_without_dropout),
    ]
    if not keep_dtypes:
        overrides += _draws(key_of(device_type))
    with overriding(overrides), without_fused_dropout(model):
        yield


@contextmanager
def without_fused_dropout(model: nn.Module) -> Iterator[None]:
    with ExitStack() as undo:
        for module in model.modules():
            if isinstance(module, nn.MultiheadAttention | nn.RNNBase) and module.dropout:
                undo.callback(setattr, module, "dropout", module.dropout)
                module.dropout = 0.0
        yield


def _draws(key: str) -> Iterator[Override]:
    kernels: dict[str, Kernel] = {"native_dropout": _dropout, "uniform_": _uniform}
    kernels |= dict.fromkeys(_FILLS, _fill) | dict.fromkeys(_SAMPLERS, _sample)
    for name, kernel in kernels.items():
        # Not every backend has every sampler.
        if has_kernel(name, key):
            yield Override(name, key, kernel)


def _is_standard(tensor: Tensor) -> bool:
    return tensor.dtype not in HALVES and tensor.is_contiguous() and not tensor.storage_offset()


def _standard_like(tensor: Tensor) -> Tensor:
    dtype = torch.float32 if tensor.dtype in HALVES else tensor.dtype
    return torch.empty_like(tensor, dtype=dtype, memory_format=torch.contiguous_format)


def _standard(value: Any) -> Any:
    if isinstance(value, Tensor) and not _is_standard(value):
        return _standard_like(value).copy_(value)
    return value


def _dropout(native: Kernel, values: Tensor, p: float, train: bool | None) -> Any:
    if _is_standard(values):
        return native(values, p, train)
    result, mask = native(_standard(values), p, train)
    # In the input's own layout, which a later `view` may rely on.
    return torch.empty_like(values).copy_(result), mask


def _fill(native: Kernel, target: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    parameters = [_standard(value) for value in args]
    if _is_standard(target):
        return native(target, *parameters, **kwargs)
    return target.copy_(native(_standard_like(target), *parameters, **kwargs))


def _uniform(
    native: Kernel, target: Tensor, low: float = 0.0, high: float = 1.0, /, **kwargs: Any
) -> Tensor:
    _fill(native, target, low, high, **kwargs)
    if target.dtype in HALVES:  # rounding may have reached the bound, which is excluded
        bounds = torch.tensor([high, low], dtype=target.dtype, device="cpu")
        target.clamp_(max=torch.nextafter(bounds[0], bounds[1]).item())
    return target


def _sample(native: Kernel, /, *args: Any, **kwargs: Any) -> Any:
    result = native(*map(_standard, args), **kwargs)
    dtypes = set(float_dtypes(args))
    return cast(result, dtypes.pop()) if len(dtypes) == 1 else result


def _attention_without_dropout(native: Kernel, /, *args: Any, **kwargs: Any) -> Any:
    position = _ATTENTION_DROPOUT_POSITION
    if len(args) > position:
        args = (*args[:position], 0.0, *args[position + 1 :])
    return native(*args, **kwargs)
