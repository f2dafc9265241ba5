"""Half-precision kernels that work as CUDA's do: read half, compute in fp32, round once."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from autoprec.emulation.casts import HALVES, cast, float_dtypes
from autoprec.emulation.dropout import fused_dropout
from autoprec.torch_compat.internals import without_autocast
from autoprec.torch_compat.overrides import COMPOSITE, Kernel, Override

_PRODUCTS = (
    *("mm", "addmm", "bmm", "baddbmm", "addbmm", "mv", "addmv", "dot", "vdot"),
    *("convolution", "convolution_backward"),
)
# The CPU's kernels for these keep running sums in half: 5,000 ones come to 256 in bf16.
_SUMMED_IN_HALF = (
    *("embedding_dense_backward", "nll_loss_forward", "col2im"),
    *("_adaptive_avg_pool3d", "avg_pool2d_backward", "max_pool2d_with_indices_backward"),
    *("grid_sampler_2d", "grid_sampler_3d", "_log_softmax"),
)
_MISSING_IN_HALF = (
    *("trace", "avg_pool3d", "avg_pool3d_backward"),
    *("multi_margin_loss", "multi_margin_loss_backward"),
    *("multilabel_margin_loss_forward", "multilabel_margin_loss_backward"),
    *("_upsample_bilinear2d_aa", "_upsample_bilinear2d_aa_backward"),
    *("_upsample_bicubic2d_aa", "_upsample_bicubic2d_aa_backward"),
)
_MISSING_ON_CUDA = ("histc", "igamma", "igammac", "angle")
_ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"
_BAG_MODE_ARGUMENT, _BAG_MAX = 7, 2


def half_overrides() -> Iterator[Override]:
    for name in (*_PRODUCTS, *_SUMMED_IN_HALF, *_MISSING_IN_HALF, "native_dropout"):
        yield Override(name, "CPU", _rounded_once)
    # These return fp32 statistics after their result, and their backward ops take them back.
    for name, forward in (
        (_ATTENTION, _keeping_statistics),
        ("native_layer_norm", _norm),
        ("native_group_norm", _norm),
    ):
        yield Override(name, "CPU", forward)
        yield Override(f"{name}_backward", "CPU", _taking_statistics)
    yield Override("native_batch_norm", "CPU", _batch_norm)
    yield Override("native_batch_norm_backward", "CPU", _batch_norm_backward)
    yield Override("dropout", COMPOSITE, _dropout)
    for name in ("_embedding_bag", "_embedding_bag_forward_only"):
        yield Override(name, "CPU", _embedding_bag)
    yield Override("_embedding_bag_dense_backward", "CPU", _embedding_bag_backward)
    yield Override("segment_reduce", "CPU", _segment_reduce)
    if torch.__version__ >= "2.14.0a0":
        yield Override("sparse_sampled_addmm", "SparseCsrCPU", _rounded_once)
    yield Override("rrelu_with_noise", "CPU", _rrelu)
    for name in _MISSING_ON_CUDA:
        yield Override(name, "CPU", partial(_refused, name))
    yield Override("add.out", "SparseCPU", _sparse_sum)  # which `add` and `add_` call


def _in_fp32(native: Kernel, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    with without_autocast():  # which would turn the kernel's inner ops back to half
        return native(*cast(args, torch.float32), **cast(kwargs, torch.float32))


def _all_half(args: tuple[Any, ...]) -> bool:
    """False for mixed operands too, which leaves torch to raise its own error."""
    dtype = args[0].dtype
    return dtype in HALVES and all(other == dtype for other in float_dtypes(args))


def _rounded_once(native: Kernel, /, *args: Any, **kwargs: Any) -> Any:
    if not _all_half(args):
        return native(*args, **kwargs)
    return cast(_in_fp32(native, args, kwargs), args[0].dtype)


def _keeping_statistics(native: Kernel, /, *args: Any, **kwargs: Any) -> Any:
    if not _all_half(args):
        return native(*args, **kwargs)
    result, *statistics = _in_fp32(native, args, kwargs)
    return cast(result, args[0].dtype), *statistics


def _taking_statistics(native: Kernel, /, *args: Any, **kwargs: Any) -> Any:
    if args[0].dtype not in HALVES:
        return native(*args, **kwargs)
    return cast(_in_fp32(native, args, kwargs), args[0].dtype)


def _norm(native: Kernel, /, *args: Any) -> Any:
    if args[0].dtype in HALVES and not _all_half(args):  # which the CPU would accept
        raise RuntimeError(
            f"CUDA refuses a {args[0].dtype} input to a layer or group norm whose weights have "
            "another dtype. Cast the input to the weights' dtype, or run the layer under autocast."
        )
    return _keeping_statistics(native, *args)


def _batch_norm(native: Kernel, values: Tensor, weight: Tensor | None, /, *rest: Any) -> Any:
    """The CPU keeps its statistics in fp32 only if the weights are fp32, so make them that."""
    if not _all_half((values, weight, *rest)):
        return native(values, weight, *rest)
    upcast = cast(rest, torch.float32)
    result = native(values, _fp32_weight(weight, values), *upcast)
    for running, updated in zip(rest[1:3], upcast[1:3], strict=True):
        if running is not None:
            running.copy_(updated)
    return result


def _batch_norm_backward(
    native: Kernel, gradient: Tensor, values: Tensor, weight: Tensor | None, /, *rest: Any
) -> Any:
    if values.dtype not in HALVES:
        return native(gradient, values, weight, *rest)
    results = native(gradient, values, _fp32_weight(weight, values), *cast(rest, torch.float32))
    return results if weight is None else (results[0], *cast(results[1:], weight.dtype))


def _fp32_weight(weight: Tensor | None, values: Tensor) -> Tensor:
    if weight is None:
        return values.new_ones(values.shape[1], dtype=torch.float32)
    return weight.float()


def _dropout(native: Kernel, values: Tensor, p: float, train: bool) -> Any:
    # The CPU's rounds 1 / (1 - p) to half, which in bf16 shrinks every value by up to 0.4%.
    if values.dtype in HALVES:
        return fused_dropout(native, values, p, train)
    return native(values, p, train)


def _embedding_bag(native: Kernel, table: Tensor, /, *args: Any) -> Any:
    # The CPU rounds a mean's sum before it divides. Tables are large, so upcast only on overflow.
    results = native(table, *args)
    if table.dtype == torch.float16 and results[0].isinf().any():
        return _rounded_once(native, table, *args)
    return results


def _embedding_bag_backward(native: Kernel, /, *args: Any) -> Any:
    if args[_BAG_MODE_ARGUMENT] == _BAG_MAX:  # which CUDA sums in half, as the CPU does
        return native(*args)
    return _rounded_once(native, *args)


def _segment_reduce(native: Kernel, values: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    # CUDA sums a vector as a tree, which does not stall. It adds rows one by one, as the CPU does.
    if values.dim() == 1:
        return _rounded_once(native, values, *args, **kwargs)
    return native(values, *args, **kwargs)


def _refused(name: str, native: Kernel, values: Tensor, /, *args: Any) -> Any:
    if all(dtype in HALVES for dtype in [values.dtype, *float_dtypes(args)]):
        raise RuntimeError(f"CUDA has no {name} for {values.dtype}. Cast the input to fp32.")
    return native(values, *args)


def _rrelu(native: Kernel, values: Tensor, noise: Tensor, /, *args: Any) -> Any:
    if values.dtype != torch.float16:
        return native(values, noise, *args)
    result = native(values.float(), drawn := noise.float(), *args)
    noise.copy_(drawn)
    return result.half()


def _sparse_sum(
    native: Kernel, left: Tensor, right: Tensor, *, alpha: float = 1, out: Tensor
) -> Any:
    """The CPU lacks it in half, and accumulating an embedding's gradients needs it."""
    if not all(tensor.is_sparse and tensor.dtype in HALVES for tensor in (left, right)):
        return native(left, right, alpha=alpha, out=out)
    return out.copy_(left.float().add(right.float(), alpha=alpha))
