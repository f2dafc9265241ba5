"""Fourier transforms in fp16, which cuFFT has for powers of two, and the CPU lacks."""

import warnings
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from autoprec.emulation.casts import cast
from autoprec.torch_compat.overrides import COMPOSITE, Kernel, Override

_KINDS = ("fft", "ifft", "rfft", "irfft", "hfft", "ihfft")
_ONE_SIDED = ("rfft", "ihfft")
_TAKES_BF16 = torch.__version__ >= "2.14.0a0"  # by widening it, and it returns fp32
_WIDER = {torch.float16: torch.float32, torch.complex32: torch.complex64}


def spectral_overrides() -> Iterator[Override]:
    for kind in _KINDS:
        for suffix, dims in (("", -1), ("2", (-2, -1)), ("n", None)):
            kernel = partial(_transform, kind in _ONE_SIDED, dims)
            yield Override(f"fft_{kind}{suffix}", COMPOSITE, kernel)
    for name in ("stft", "stft.center") if _TAKES_BF16 else ():
        yield Override(name, COMPOSITE, _with_bf16_widened)


def _with_bf16_widened(native: Kernel, /, *args: Any) -> Any:
    is_widened = _TAKES_BF16 and args[0].dtype == torch.bfloat16
    return native(*cast(args, torch.float32) if is_widened else args)


def _transform(is_one_sided: bool, dims: Any, native: Kernel, values: Tensor, /, *rest: Any) -> Any:
    if values.dtype not in _WIDER:
        return _with_bf16_widened(native, values, *rest)
    result = native(values.to(_WIDER[values.dtype]), *rest)
    sizes, dims = (*rest, None)[0], rest[1] if len(rest) > 1 else dims
    sizes, dims = ([one] if isinstance(one, int) else one for one in (sizes, dims))
    dims = dims or range(-len(sizes or values.shape), 0)
    lengths = [result.shape[dim] for dim in dims]
    if is_one_sided:
        lengths[-1] = sizes[-1] if sizes and sizes[-1] > 0 else values.shape[dims[-1]]
    if any(length & (length - 1) for length in lengths):
        raise RuntimeError(
            f"in fp16, cuFFT takes only lengths that are powers of two, not {lengths}. Cast the "
            "input to fp32."
        )
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "ComplexHalf support is experimental")
        return result.to(torch.complex32 if result.is_complex() else torch.float16)
