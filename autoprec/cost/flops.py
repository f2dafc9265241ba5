"""The multiply-add work in an ATen op.

torch's FlopCounterMode misses RNNs and the CPU's attention, and overcounts grouped convolutions.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from itertools import compress
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from autoprec.cost.op_counts import Arithmetic, Axis, Matmul
from autoprec.cost.traffic import is_channels_last
from autoprec.torch_compat.internals import sparse_count
from autoprec.torch_compat.tf32_switches import Tf32Switch, tf32_allowed

Family = Literal["matmul", "rowwise_matmul", "convolution", "depthwise", "attention", "rnn"]
Shape = Sequence[int]

# Each matrix product, with the position of its left operand.
_MATMULS = {
    **dict.fromkeys(("mm", "bmm", "mv", "dot", "vdot", "_scaled_mm", "_scaled_mm_v2"), 0),
    **dict.fromkeys(("addmm", "baddbmm", "addbmm", "addmv", "_addmm_activation"), 1),
}
_GROUPED_MATMULS = ("_grouped_mm", "_scaled_grouped_mm")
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
_PRODUCTS = {
    *(*_MATMULS, *_GROUPED_MATMULS, *_CONVOLUTIONS, *_ATTENTIONS, *_RNNS),
    *("_trilinear", "mkldnn_rnn_layer"),
}
_ARITHMETIC: dict[torch.dtype, Arithmetic] = {
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
    torch.float64: "fp64",
    torch.float8_e4m3fn: "fp8",
    torch.float8_e5m2: "fp8",
}
_ALIGNMENT_BYTES = 16
_ATTENTION_BLOCK = 128


class Product(NamedTuple):
    family: Family
    flops: float
    dtype: torch.dtype
    matmuls: tuple[Matmul, ...] = ()
    winograd: bool = False
    aligned: bool = True
    channels_last: bool = False
    scores: float = 0
    """Of attention."""

    def arithmetic(self, *, has_tf32: bool) -> Arithmetic:
        if self.dtype == torch.float32 and has_tf32 and _tf32_is_allowed(self.family):
            return "tf32"
        return _ARITHMETIC.get(self.dtype, "fp32")


def product_of(
    name: str, args: Sequence[Any], result: Any, grows: Callable[[Tensor], bool] = lambda _: True
) -> Product | None:
    """None for an op that is not a matmul, a convolution, attention or an RNN.

    `grows` says whether a tensor would be larger with a larger batch.
    """
    forward = name.removesuffix("_backward")
    backward = forward != name
    if forward not in _PRODUCTS or any(isinstance(arg, Tensor) and arg.is_nested for arg in args):
        return None  # a nested tensor has no one shape to count by
    if name in _MATMULS:
        left, right = args[_MATMULS[name] :][:2]
        product = _matmul(left, right, result, grows)
        is_rowwise = name == "_scaled_mm" and args[2].numel() > 1
        return product._replace(family="rowwise_matmul") if is_rowwise else product
    if name in _GROUPED_MATMULS:
        return _grouped_matmul(args[0], args[1], result, grows)
    if name == "_trilinear":  # nn.Bilinear, forward and backward
        return Product("matmul", _trilinear_flops(args[:3], args[3:6]), args[0].dtype)
    if name in _CONVOLUTIONS:
        transposed = name.endswith("_transpose") or args[6] is True
        steps = [*args[3], *args[5]] if name == "convolution" else []  # strides and dilations
        return _convolution(args[0], result, args[1], steps, transposed, ["output"])
    if name == "convolution_backward":
        gradient, inputs, weight, transposed, wanted = *args[:3], args[7], args[10]
        passes = list(compress(("input", "weight"), wanted))
        return _convolution(inputs, gradient, weight, [*args[4], *args[6]], transposed, passes)
    if forward in _ATTENTIONS:
        query, key, value = args[1:4] if backward else args[:3]
        return attention(query.shape, key.shape, value.shape, query.dtype, backward=backward)
    weights = [weight.shape for weight in (args[1] if forward in _RNNS else args[1:3])]
    return rnn(args[0].shape, weights, args[0].shape[0], args[0].dtype, backward=backward)


def attention(
    query: Shape,
    key: Shape,
    value: Shape,
    dtype: torch.dtype,
    *,
    backward: bool,
    causal: bool = False,
) -> Product:
    """A fused kernel keeps no scores, so its backward pass computes them a second time."""
    over_keys, over_values = (3, 2) if backward else (1, 1)
    heads, queries, keys = math.prod(query[:-2]), query[-2], key[-2]
    whole = Matmul(queries, keys, over_keys * query[-1] + over_values * value[-1], heads, "copies")
    # A causal kernel skips the blocks that lie wholly above the diagonal.
    done = whole._replace(columns=min(keys, (keys + _ATTENTION_BLOCK) / 2)) if causal else whole
    return Product("attention", whole.flops, dtype, (done,), scores=heads * queries * done.columns)


def rnn(
    inputs: Shape, weights: Iterable[Shape], steps: int, dtype: torch.dtype, *, backward: bool
) -> Product:
    """Every token meets every weight matrix once, whatever the cell, depth and direction."""
    samples, copies = math.prod(inputs[:-1]) / steps, steps * (2 if backward else 1)
    matrices = (weight for weight in weights if len(weight) == 2)
    matmuls = tuple(Matmul(samples, gates, width, copies, "rows") for gates, width in matrices)
    return Product("rnn", sum(matmul.flops for matmul in matmuls), dtype, matmuls)


def _matmul(
    left: Tensor, right: Tensor, result: Tensor, grows: Callable[[Tensor], bool]
) -> Product:
    columns = right.shape[-1] if right.ndim > 1 else 1
    if left.layout != torch.strided:
        return Product("matmul", 2.0 * sparse_count(left) * columns, right.dtype)
    rows, copies = math.prod(left.shape[-2:-1]), math.prod(left.shape[:-2])
    axis: Axis | None = None
    if grows(result):
        only_right = grows(right) and not grows(left)
        axis = "copies" if copies > 1 else "columns" if only_right else "rows"
    elif grows(left) or grows(right):
        axis = "depth"
    matmul = Matmul(rows, columns, left.shape[-1], copies, axis)
    matrices = (t for t in (left, right, result) if t.layout == torch.strided and t.ndim > 1)
    aligned = all(_is_aligned(max(t.stride()[-2:]), t) for t in matrices)
    return Product("matmul", matmul.flops, right.dtype, (matmul,), aligned=aligned)


def _grouped_matmul(
    left: Tensor, right: Tensor, result: Tensor, grows: Callable[[Tensor], bool]
) -> Product:
    """One product for each expert. The tokens are taken to be shared out evenly among them."""
    if left.ndim == right.ndim == 3:
        return _matmul(left, right, result, grows)
    tokens: Axis = "rows" if right.ndim == 3 else "columns" if left.ndim == 3 else "depth"
    experts = next(len(tensor) for tensor in (left, right, result) if tensor.ndim == 3)
    whole = Matmul(left.shape[-2], right.shape[-1], left.shape[-1], experts, tokens)
    matmul = whole.scaled(1 / experts)
    return Product("matmul", matmul.flops, right.dtype, (matmul,))


def _convolution(
    inputs: Tensor,
    outputs: Tensor,
    weight: Tensor,
    steps: list[int],
    transposed: bool,
    passes: Sequence[str],
) -> Product:
    """As cuDNN's implicit matmuls: one for the output, or one for each gradient in `passes`."""
    if transposed:  # the same work as the input's gradient in an ordinary one
        inputs, outputs = outputs, inputs
        passes = [{"input": "output", "output": "input"}.get(each, each) for each in passes]
    # The weight's second dimension is already divided by the number of groups.
    channels, taps = weight.shape[1], math.prod(weight.shape[2:])
    groups = inputs.shape[1] // channels
    filters, positions = weight.shape[0] // groups, outputs.numel() // weight.shape[0]
    pixels = max(inputs.numel() // inputs.shape[1], 1)  # a batch may be empty
    matmuls = {
        "output": Matmul(positions, filters, channels * taps, groups, "rows"),
        "input": Matmul(pixels, channels, filters * taps * positions / pixels, groups, "rows"),
        "weight": Matmul(filters, channels * taps, positions, groups, "depth"),
    }
    one_pixel = math.prod(inputs.shape[2:]) == 1  # which is in both layouts at once
    return Product(
        "depthwise" if channels == 1 and groups > 1 else "convolution",
        len(passes) * matmuls["output"].flops,
        weight.dtype,
        tuple(matmuls[each] for each in passes),
        winograd=weight.shape[2:] == (3, 3) and channels > 1 and set(steps) == {1},
        aligned=_is_aligned(inputs.shape[1], weight) and _is_aligned(outputs.shape[1], weight),
        channels_last=one_pixel or is_channels_last(inputs) or is_channels_last(weight),
    )


def _is_aligned(values: int, tensor: Tensor) -> bool:
    return values * tensor.element_size() % _ALIGNMENT_BYTES == 0


def _trilinear_flops(operands: Sequence[Tensor], new_axes: Sequence[list[int]]) -> float:
    shapes = []
    for operand, axes in zip(operands, new_axes, strict=True):
        sizes = iter(operand.shape)
        shapes.append([1 if i in axes else next(sizes) for i in range(operand.ndim + len(axes))])
    return 2.0 * math.prod(torch.broadcast_shapes(*shapes))


def _tf32_is_allowed(family: Family) -> bool:
    if family == "attention":  # the fused fp32 kernel does not look at the switches
        return False
    switches: dict[Family, Tf32Switch] = {"matmul": "matmul", "rnn": "rnn"}
    return tf32_allowed(switches.get(family, "conv"))
