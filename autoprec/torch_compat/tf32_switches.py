"""torch's TF32 switches. It has two generations of them, and raises if they disagree."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal

import torch

Tf32Switch = Literal["matmul", "conv", "rnn"]


def tf32_allowed(switch: Tf32Switch) -> bool:
    # The `allow_tf32` switches write to this setting too. Unlike them, it never raises when read.
    return bool(torch._C._get_fp32_precision_getter("cuda", switch) == "tf32")


def allow_tf32(*, matmul: bool, convolution: bool) -> None:
    backends: Any = torch.backends
    backends.fp32_precision = backends.cudnn.fp32_precision = "none"
    torch.set_float32_matmul_precision("highest")  # it covers the CPU's matmuls too
    # The older pair comes last, since Lightning and Inductor read those.
    backends.cuda.matmul.allow_tf32, backends.cudnn.allow_tf32 = matmul, convolution


@contextmanager
def tf32_matmuls(*, allowed: bool) -> Iterator[None]:
    before, convolution = tf32_allowed("matmul"), tf32_allowed("conv")
    allow_tf32(matmul=allowed, convolution=convolution)
    try:
        yield
    finally:
        allow_tf32(matmul=before, convolution=convolution)
