"""The multiply-add work in an ATen op.

torch's FlopCounterMode misses RNNs and the CPU's attention, and overcounts grouped convolutions.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from autoprec.core.census import Arithmetic

Family = Literal["matmul", "convolution", "attention", "rnn"]

# Each matrix product, with the position of its left operand.
_MATMULS = {
    **dict.fromkeys(("mm", "bmm", "mv", "dot", "vdot"), 0),
    **dict.fromkeys(("addmm", "baddbmm", "addbmm", "addmv", "_addmm_activation"), 1),
}
_CONVOLUTIONS = frozenset(
    {
        *("convolution", "_convolution", "convolution_overrideable", "mkldnn_convolution"),
        *("cudnn_convolution", "cudnn_convolution_transpose", "miopen_convolution"),
        *("miopen_convolution_transpose", "miopen_depthwise_convolution"),
    }
)
_ATTENTIONS = frozenset(
    f"_scaled_dot_product_{kind}"
    for kind in (
        *("flash_attention", "efficient_attention", "cudnn_attention", "flash_attention_for_cpu"),
        *("fused_attention_overrideable", "attention_math_for_mps"),
    )
)
_RNNS = frozenset({"_cudnn_rnn", "miopen_rnn"})
_ARITHMETIC: dict[torch.dtype, Arithmetic] = {
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
    torch.float64: "fp64",
}


class Product(NamedTuple):
    family: Family
    flops: float
    dtype: torch.dtype

    def arithmetic(self, *, has_tf32: bool) -> Arithmetic:
        if self.dtype == torch.float32 and has_tf32 and _tf32_is_allowed(self.family):
            return "tf32"
        return _ARITHMETIC.get(self.dtype, "fp32")


def product_of(name: str, args: Sequence[Any], result: Any) -> Product | None:
    """None for an op that is not a matmul, a convolution, attention or an RNN."""
    forward = name.removesuffix("_backward")
    backward = forward != name
    if name in _MATMULS:
        left, right = args[_MATMULS[name] :][:2]
        columns = right.shape[-1] if right.ndim > 1 else 1
        return Product("matmul", 2.0 * left.numel() * columns, right.dtype)
    if name == "_trilinear":  # nn.Bilinear, forward and backward
        return Product("matmul", _trilinear_flops(args[:3], args[3:6]), args[0].dtype)
    if name in _CONVOLUTIONS:
        transposed = name.endswith("_transpose") or (len(args) > 8 and args[6] is True)
        return _convolution(args[0] if transposed else result, args[1], passes=1)
    if name == "convolution_backward":
        gradient, inputs, weight, transposed, wanted = *args[:3], args[7], args[10]
        return _convolution(inputs if transposed else gradient, weight, passes=sum(wanted[:2]))
    if forward in _ATTENTIONS:
        query, key, value = args[1:4] if backward else args[:3]
        flops = attention_flops(query, key, value, backward=backward)
        return Product("attention", flops, query.dtype)
    if forward in _RNNS or forward == "mkldnn_rnn_layer":
        weights = args[1] if forward in _RNNS else args[1:3]
        return Product("rnn", rnn_flops(args[0], weights, backward=backward), args[0].dtype)
    return None


def attention_flops(query: Tensor, key: Tensor, value: Tensor, *, backward: bool) -> float:
    """A fused kernel keeps no scores, so its backward pass computes them a second time."""
    scores = math.prod(query.shape[:-1]) * key.shape[-2]
    over_keys, over_values = (3, 2) if backward else (1, 1)
    return 2.0 * scores * (over_keys * query.shape[-1] + over_values * value.shape[-1])


def rnn_flops(inputs: Tensor, weights: Iterable[Tensor], *, backward: bool) -> float:
    """Every token meets every weight matrix once, whatever the cell, depth and direction."""
    entries = sum(weight.numel() for weight in weights if weight.ndim == 2)
    return (4.0 if backward else 2.0) * math.prod(inputs.shape[:-1]) * entries


def _convolution(positions: Tensor, weight: Tensor, *, passes: int) -> Product:
    # The weight's second dimension is already divided by the number of groups.
    flops = 2.0 * passes * positions.numel() * math.prod(weight.shape[1:])
    return Product("convolution", flops, weight.dtype)


def _trilinear_flops(operands: Sequence[Tensor], new_axes: Sequence[list[int]]) -> float:
    shapes = []
    for operand, axes in zip(operands, new_axes, strict=True):
        sizes = iter(operand.shape)
        shapes.append([1 if i in axes else next(sizes) for i in range(operand.ndim + len(axes))])
    return 2.0 * math.prod(torch.broadcast_shapes(*shapes))


def _tf32_is_allowed(family: Family) -> bool:
    if family == "attention":  # the fused fp32 kernel does not look at the switches
        return False
    # These follow the `allow_tf32` switches and, unlike those, never raise on being read.
    cudnn: Any = torch.backends.cudnn
    switches = {"matmul": torch.backends.cuda.matmul, "convolution": cudnn.conv, "rnn": cudnn.rnn}
    return bool(switches[family].fp32_precision == "tf32")
