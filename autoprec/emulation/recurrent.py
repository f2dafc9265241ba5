"""cuDNN's RNNs, approximated: rounded on the way in and out, and fp32 in between."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from autoprec.emulation.casts import HALVES, cast, float_dtypes
from autoprec.emulation.tf32 import round_to_tf32
from autoprec.torch_compat.internals import without_autocast, without_dispatch_modes
from autoprec.torch_compat.overrides import COMPOSITE, Kernel, Override
from autoprec.torch_compat.tf32_switches import tf32_allowed

_CUDNN_TAKES_BF16 = torch.__version__ >= "2.10.0a0"
_RNNS = tuple(
    f"{kind}.{form}"
    for kind in ("lstm", "gru", "rnn_tanh", "rnn_relu")
    for form in ("input", "data")
)


def half_rnn_overrides() -> Iterator[Override]:
    return (Override(name, COMPOSITE, _in_half) for name in _RNNS)


def tf32_rnn_overrides() -> Iterator[Override]:
    return (Override(name, COMPOSITE, _in_tf32) for name in _RNNS)


def _in_half(native: Kernel, /, *args: Any) -> Any:
    dtypes = set(float_dtypes(args))
    if torch.is_autocast_enabled("cpu") and torch.float64 not in dtypes:
        half = _autocast_dtype(args[0])
    elif len(dtypes) == 1 and args[0].dtype in HALVES:
        half = args[0].dtype
    else:
        return native(*args)
    with without_autocast():
        return cast(native(*cast(cast(args, half), torch.float32)), half)


def _autocast_dtype(inputs: Tensor) -> torch.dtype:
    """Autocast runs cuDNN's RNNs in fp16 even when asked for bf16, so they can still overflow."""
    bypasses_cudnn = inputs.dtype == torch.bfloat16 and not _CUDNN_TAKES_BF16
    return torch.get_autocast_dtype("cpu") if bypasses_cudnn else torch.float16


def _in_tf32(native: Kernel, /, *args: Any) -> Any:
    if not tf32_allowed("rnn") or set(float_dtypes(args)) != {torch.float32}:
        return native(*args)
    position = 2 if isinstance(args[3], bool) else 3  # packed sequences have one more argument
    rounded: Kernel = _RoundToTF32.apply
    weights = [rounded(weight) if weight.ndim > 1 else weight for weight in args[position]]
    return native(rounded(args[0]), *args[1:position], weights, *args[position + 1 :])


class _RoundToTF32(torch.autograd.Function):
    @staticmethod
    def forward(_context: Any, values: Tensor) -> Tensor:
        # A tracer would take the integer arithmetic for part of the model.
        with without_dispatch_modes():
            return round_to_tf32(values)

    @staticmethod
    def backward(_context: Any, gradient: Tensor) -> Tensor:
        return gradient
