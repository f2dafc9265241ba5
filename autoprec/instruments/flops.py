"""The multiply-add work in an ATen op.

torch's FlopCounterMode misses RNNs and the CPU's attention, and overcounts grouped convolutions.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from autoprec.core.op_counts import Arithmetic

Family = Literal["matmul", "convolution", "attention", "rnn"]
Shape = Sequence[int]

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
    winograd: bool = False

    def arithmetic(self, *, has_tf32: bool) -> Arithmetic:
        if self.dtype == torch.float32 and has_tf32 and _tf32_is_allowed(self.family):
            return "tf32"
        return _ARITHMETIC.get(self.dtype, "fp32")


def product_of(name: str, args: Sequence[Any], result: Any) -> Product | None:
    """None for an op that is not a matmul, a convolution, attention or an RNN."""
    if any(isinstance(arg, Tensor) and arg.is_nested for arg in args):
        return None  # it has no one shape to count by
    forward = name.removesuffix("_backward")
    backward = forward != name
    if name in _MATMULS:
        left, right = args[_MATMULS[name] :][:2]
        columns = right.shape[-1] if right.ndim > 1 else 1
        entries = left.numel() if left.layout == torch.strided else left._nnz()
        return Product("matmul", 2.0 * entries * columns, right.dtype)
    if name == "_trilinear":  # nn.Bilinear, forward and backward
        return Product("matmul", _trilinear_flops(args[:3], args[3:6]), args[0].dtype)
    if name in _CONVOLUTIONS:
        transposed = name.endswith("_transpose") or args[6] is True
        steps = [*args[3], *args[5]] if name == "convolution" else []  # strides and dilations
        return _convolution(args[0] if transposed else result, args[1], steps, passes=1)
    if name == "convolution_backward":
        gradient, inputs, weight, transposed, wanted = *args[:3], args[7], args[10]
        positions = inputs if transposed else gradient
        return _convolution(positions, weight, [*args[4], *args[6]], passes=sum(wanted[:2]))
    if forward in _ATTENTIONS:
        query, key, value = args[1:4] if backward else args[:3]
        flops = attention_flops(query.shape, key.shape, value.shape, backward=backward)
        return Product("attention", flops, query.dtype)
    if forward in _RNNS or forward == "mkldnn_rnn_layer":
        weights = args[1] if forward in _RNNS else args[1:3]
        flops = rnn_flops(args[0].shape, [weight.shape for weight in weights], backward=backward)
        return Product("rnn", flops, args[0].dtype)
    return None


def attention_flops(query: Shape, key: Shape, value: Shape, *, backward: bool) -> float:
    """A fused kernel keeps no scores, so its backward pass computes them a second time."""
    scores = math.prod(query[:-1]) * key[-2]
    over_keys, over_values = (3, 2) if backward else (1, 1)
    return 2.0 * scores * (over_keys * query[-1] + over_values * value[-1])


def rnn_flops(inputs: Shape, weights: Iterable[Shape], *, backward: bool) -> float:
    """Every token meets every weight matrix once, whatever the cell, depth and direction."""
    entries = sum(math.prod(weight) for weight in weights if len(weight) == 2)
    return (4.0 if backward else 2.0) * math.prod(inputs[:-1]) * entries


def _convolution(positions: Tensor, weight: Tensor, steps: list[int], *, passes: int) -> Product:
    # The weight's second dimension is already divided by the number of groups.
    flops = 2.0 * passes * positions.numel() * math.prod(weight.shape[1:])
    winograd = weight.shape[2:] == (3, 3) and weight.shape[1] > 1 and set(steps) == {1}
    return Product("convolution", flops, weight.dtype, winograd)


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
