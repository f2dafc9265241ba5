"""The memory traffic and the kernel launches of an ATen op."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from autoprec.cost.op_counts import Kind
from autoprec.tensors.ops import op_name, tensors_of
from autoprec.torch_compat.internals import schema_of, sparse_indices, sparse_values

# These overwrite their first argument, or take only its shape.
_IGNORE_FIRST = frozenset(
    {
        *("copy", "fill", "zero", "bernoulli", "uniform", "normal", "_foreach_copy"),
        *("_foreach_zero", "zeros_like", "ones_like", "full_like", "rand_like", "randn_like"),
        *("new_zeros", "new_ones", "new_full"),
    }
)
# These read no more of their first argument than they return.
_GATHERS = frozenset(
    {
        "embedding",
        "_embedding_bag",
        "_embedding_bag_forward_only",
        "index",
        "index_select",
        "gather",
        "take",
        "nll_loss_forward",
        "nll_loss2d_forward",
    }
)
# These take only the shape of their second argument.
_IGNORE_SECOND = frozenset(
    {
        *("nll_loss_backward", "nll_loss2d_backward", "max_pool2d_with_indices_backward"),
        *("avg_pool2d_backward", "_adaptive_avg_pool2d_backward"),
    }
)
_REDUCTIONS = frozenset(
    {
        *("sum", "nansum", "mean", "prod", "var", "std", "var_mean", "std_mean", "logsumexp"),
        *("max", "min", "amax", "amin", "aminmax", "argmax", "argmin", "all", "any"),
        *("norm", "linalg_vector_norm"),
    }
)
OVER_LISTS = ("_foreach_", "_fused_", "_amp_foreach_")
# One launch of a foreach op takes at most 320 chunks of 65,536 elements, and at most this many
# tensors from each of one to five lists (MultiTensorApply.cuh; the newest builds take more).
_FOREACH_ELEMENTS = 320 * 65536
_FOREACH_TENSORS = (110, 64, 48, 36, 30)


class Access(NamedTuple):
    tensor: Tensor
    nbytes: float


def dense_parts(values: Any) -> Iterator[Tensor]:
    """The tensors among `values` that hold memory; of a sparse one, its indices and values."""
    if isinstance(values, list | tuple):
        for value in values:
            yield from dense_parts(value)
    elif isinstance(values, Tensor) and values.is_sparse:
        yield from tensors_of([sparse_indices(values), sparse_values(values)])
    else:
        yield from tensors_of(values)


def accesses(
    op: Any, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any
) -> tuple[list[Access], list[Access]]:
    """What the op reads, and what it writes."""
    name = op_name(op)
    if _touches_only_some_rows(op, args):
        rows = [whole(part) for part in dense_parts(args[1])]
        return [*rows, *rows], rows
    written = list(dense_parts(result)) or list(dense_parts(_changed_in_place(op, args)))
    operands = [*args, *(value for key, value in kwargs.items() if key != "out")]
    if name in _IGNORE_FIRST or name in _GATHERS:
        del operands[0]
    elif name in _IGNORE_SECOND:
        del operands[1]
    reads = [whole(tensor) for tensor in dense_parts(operands)]
    if name in _GATHERS and written:
        reads.append(Access(written[0], min(written[0].nbytes, args[0].nbytes)))
    if name.startswith("_fused_adam"):  # it writes the gradients back only to unscale them
        gradients = set(map(id, args[1]))
        written = [tensor for tensor in written if id(tensor) not in gradients]
    return reads, [whole(tensor) for tensor in written]


def _touches_only_some_rows(op: Any, args: Sequence[Any]) -> bool:
    """As an optimizer does of a table that has sparse gradients."""
    is_partial = op_name(op) == "sparse_mask" or (op_name(op) == "add" and schema_of(op).is_mutable)
    return is_partial and isinstance(args[1], Tensor) and args[1].is_sparse


def whole(tensor: Tensor) -> Access:
    return Access(tensor, distinct_bytes(tensor))


def kind_of(name: str, tensors: Sequence[Tensor]) -> Kind:
    """How an op that multiplies no matrices goes through these operands and results."""
    if "batch_norm" in name:
        return "batch_norm"
    if "pool" in name or "upsample" in name:
        return "pooling"
    if "softmax" in name or "layer_norm" in name or "group_norm" in name:
        return "norm"
    if name in _REDUCTIONS:
        return "reduction"
    if name.startswith((*OVER_LISTS, "nll_loss")):
        return "pointwise"
    layouts = {_layout(tensor) for tensor in tensors if tensor.ndim}
    return "strided" if len(layouts) > 1 else "pointwise"


def reduces_rows(values: Tensor, result: Tensor) -> bool:
    """Whether each of a reduction's results comes from one run of neighbouring values."""
    is_row = values.ndim > 1 and values.stride(-1) == 1
    return is_row and result.shape in (values.shape[:-1], (*values.shape[:-1], 1))


def is_channels_last(tensor: Tensor) -> bool:
    return tensor.ndim > 3 and tensor.stride(1) == 1 and not tensor.is_contiguous()


def _layout(tensor: Tensor) -> tuple[tuple[int, int], ...]:
    return tuple(axis for axis in zip(tensor.shape, tensor.stride(), strict=True) if axis[0] > 1)


def launches(op: Any, args: Sequence[Any], result: Any) -> int:
    if not op_name(op).startswith(OVER_LISTS) or not isinstance(args[0], list):
        return 1
    lists = sum(isinstance(arg, list) and any(True for _ in tensors_of(arg)) for arg in args)
    limit = _FOREACH_TENSORS[min(max(lists + bool(result), 1), 5) - 1]
    elements = sum(tensor.numel() for tensor in tensors_of(args[0]))
    return max(math.ceil(len(args[0]) / limit), math.ceil(elements / _FOREACH_ELEMENTS), 1)


def listed_tensors(op: Any, args: Sequence[Any]) -> int:
    """The length of a foreach op's lists, which the host goes through."""
    return len(args[0]) if op_name(op).startswith(OVER_LISTS) and isinstance(args[0], list) else 0


def distinct_bytes(tensor: Tensor) -> int:
    """A broadcast dimension is read once."""
    if 0 not in tensor.stride():
        return tensor.nbytes
    sizes = (size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride)
    return math.prod(sizes) * tensor.element_size()


def _changed_in_place(op: Any, args: Sequence[Any]) -> list[Any]:
    declared = zip(schema_of(op).arguments, args, strict=False)
    return [arg for spec, arg in declared if spec.alias_info and spec.alias_info.is_write]
