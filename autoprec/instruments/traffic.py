"""The memory traffic and the kernel launches of an ATen op."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor

from autoprec.instruments.ops import op_name, tensors_of

# These overwrite their first argument, or take only its shape.
_IGNORE_FIRST = frozenset(
    {
        *("copy", "fill", "zero", "bernoulli", "uniform", "normal", "_foreach_copy"),
        *("_foreach_zero", "zeros_like", "ones_like", "full_like", "rand_like", "randn_like"),
        *("new_zeros", "new_ones", "new_full"),
    }
)
# These read no more of their first argument than they return.
_GATHERS = frozenset({"embedding", "_embedding_bag", "index", "index_select", "gather", "take"})
# Statistics over the whole batch must be known before anything can be written.
_READ_TWICE = ("native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm")
# One launch of a foreach op takes at most 320 chunks of 65,536 elements, and at most this many
# tensors from each of one to five lists (MultiTensorApply.cuh; the newest builds take more).
_FOREACH_ELEMENTS = 320 * 65536
_FOREACH_TENSORS = (110, 64, 48, 36, 30)


def dense_parts(values: Any) -> Iterator[Tensor]:
    """The tensors among `values` that hold memory; of a sparse one, its indices and values."""
    if isinstance(values, list | tuple):
        for value in values:
            yield from dense_parts(value)
    elif isinstance(values, Tensor) and values.is_sparse:
        yield from tensors_of([values._indices(), values._values()])
    else:
        yield from tensors_of(values)


def accesses(
    op: Any, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any
) -> Iterator[tuple[Tensor, float]]:
    """Each tensor that the op reads or writes, with the bytes moved."""
    name = op_name(op)
    written = list(dense_parts(result)) or list(dense_parts(_changed_in_place(op, args)))
    for tensor in written:
        yield tensor, distinct_bytes(tensor)
    if name in _GATHERS and written:
        yield written[0], min(written[0].nbytes, args[0].nbytes)
    skipped = name in _IGNORE_FIRST or name in _GATHERS
    reads = 2 if name.startswith(_READ_TWICE) else 1
    for tensor in dense_parts([*args[skipped:], *(v for k, v in kwargs.items() if k != "out")]):
        yield tensor, reads * distinct_bytes(tensor)


def launches(op: Any, args: Sequence[Any], result: Any) -> int:
    if not op_name(op).startswith(("_foreach_", "_fused_")) or not isinstance(args[0], list):
        return 1
    lists = sum(isinstance(arg, list) and any(True for _ in tensors_of(arg)) for arg in args)
    limit = _FOREACH_TENSORS[min(max(lists + bool(result), 1), 5) - 1]
    elements = sum(tensor.numel() for tensor in tensors_of(args[0]))
    return max(math.ceil(len(args[0]) / limit), math.ceil(elements / _FOREACH_ELEMENTS), 1)


def distinct_bytes(tensor: Tensor) -> int:
    """A broadcast dimension is read once."""
    sizes = (size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride)
    return math.prod(sizes) * tensor.element_size()


def _changed_in_place(op: Any, args: Sequence[Any]) -> list[Any]:
    declared = zip(op._schema.arguments, args, strict=False)
    return [arg for spec, arg in declared if spec.alias_info and spec.alias_info.is_write]
