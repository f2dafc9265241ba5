"""The shapes of an op's results, found on fake tensors without running it."""

import logging
import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cache
from typing import Any

import torch
from torch import Tensor

from autoprec.tensors.containers import leaves, map_leaves
from autoprec.tensors.ops import op_name
from autoprec.torch_compat.internals import fake_tensors


@dataclass(frozen=True)
class Shape:
    """All there is to a tensor but its values."""

    size: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: Tensor) -> "Shape":
        return cls(tuple(tensor.shape), tensor.stride(), tensor.dtype)

    def numel(self) -> int:
        return math.prod(self.size)


@dataclass(frozen=True)
class Argument:
    """A result that is one of the op's own arguments, changed in place."""

    position: int
    """Among its tensors."""


class NoShape(Enum):
    DEPENDS_ON_VALUES = auto()
    UNKNOWN = auto()
    """The op has no fake kernel, resizes an argument, or was called wrongly."""


_results: dict[Hashable, Any] = {}


def results_of(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """What the op returns, with a `Shape` or an `Argument` for each tensor. Or a `NoShape`.

    A fake op takes up to milliseconds, and a model repeats a few hundred of them.
    """
    key = op, _signature(args), _signature(list(kwargs.items()))
    if key not in _results:
        find = _in_any_dtype if op_name(op) == "_grouped_mm" else _on_fake_tensors
        _results[key] = find(op, args, kwargs)
    return _results[key]


def _signature(value: Any) -> Hashable:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype
    if isinstance(value, list | tuple):
        return tuple(map(_signature, value))
    # 1, 1.0 and True are equal, but promote differently.
    return id(type(value)), (value if isinstance(value, Hashable) else None)


@cache
def _fake_mode() -> Any:
    # It logs a traceback for a wrong call, which the real op is about to raise anyway.
    logging.getLogger(fake_tensors().__name__).setLevel(logging.CRITICAL)
    return fake_tensors().FakeTensorMode(allow_fallback_kernels=False)


def _on_fake_tensors(
    op: Any, args: Sequence[Any], kwargs: dict[str, Any], floats: torch.dtype | None = None
) -> Any:
    def fake(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf
        dtype = floats if floats and leaf.is_floating_point() else leaf.dtype
        return torch.empty_strided(leaf.shape, leaf.stride(), dtype=dtype, device="cpu")

    try:
        with _fake_mode():
            args, kwargs = map_leaves(fake, (list(args), kwargs))
            given = [leaf for leaf in leaves([args, *kwargs.values()]) if isinstance(leaf, Tensor)]
            before = list(map(Shape.of, given))
            results = op(*args, **kwargs)
    except fake_tensors().DynamicOutputShapeException:
        return NoShape.DEPENDS_ON_VALUES
    except Exception:
        return NoShape.UNKNOWN
    positions = {id(tensor): position for position, tensor in enumerate(given)}
    made = [leaf for leaf in leaves(results) if isinstance(leaf, Tensor)]
    if before != list(map(Shape.of, given)) or not all(map(is_plain_layout, made)):
        return NoShape.UNKNOWN

    def described(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf
        return Argument(positions[id(leaf)]) if id(leaf) in positions else Shape.of(leaf)

    return map_leaves(described, tuple(results) if isinstance(results, tuple) else results)


def _in_any_dtype(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """For an op whose fake kernel takes only bf16, though the real one takes more."""
    result = _on_fake_tensors(op, args, kwargs, torch.bfloat16)
    return replace(result, dtype=args[0].dtype) if isinstance(result, Shape) else result


def is_plain_layout(tensor: Tensor) -> bool:
    """Dense and on the CPU, so that its `Shape` says all."""
    is_dense = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized)
    return is_dense and tensor.device.type == "cpu"
