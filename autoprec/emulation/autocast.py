"""CUDA's autocast rules, in place of the CPU's."""

import json
from collections.abc import Iterator
from functools import cache, partial
from importlib.resources import files
from typing import Any

import torch

from autoprec.emulation.casts import FLOATS, cast, float_dtypes
from autoprec.torch_compat.internals import without_autocast
from autoprec.torch_compat.overrides import Kernel, Override, aten_op, registered_ops

_KEY = "AutocastCPU"
# The CPU has the same rule for these, and its C++ kernels are quicker than ours.
_SAME_ON_CPU = frozenset(
    {"linear", "matmul", "mm", "addmm", "bmm", "baddbmm", "conv1d", "conv2d", "conv3d"}
)
_BCE_REFUSED = (
    "torch.nn.functional.binary_cross_entropy and torch.nn.BCELoss are unsafe to autocast, and "
    "CUDA refuses them. Remove the sigmoid before the loss and use torch.nn.BCEWithLogitsLoss or "
    "torch.nn.functional.binary_cross_entropy_with_logits instead."
)


def cuda_rules() -> dict[str, str]:
    """Each op's rule in the installed torch.

    The file covers every supported release. An op follows its rule only where this release
    registers one for CUDA: `rms_norm`, for one, has none in 2.9.
    """
    shipped = json.loads(files(__package__).joinpath("autocast_rules.json").read_text())
    registered = registered_ops("AutocastCUDA")
    return {op: rule for rule, ops in shipped.items() for op in ops if op in registered}


@cache
def autocast_overrides() -> tuple[Override, ...]:
    return tuple(_overrides())


def _overrides() -> Iterator[Override]:
    rules = cuda_rules()
    for name in registered_ops(_KEY) - rules.keys():
        yield Override(name, _KEY, None)
    for name, rule in rules.items():
        if rule != "cudnn_only" and name not in _SAME_ON_CPU:
            yield Override(name, _KEY, partial(_apply, _RULES[rule], aten_op(name)))


def _apply(rule: Kernel, op: Any, _covered: Kernel, /, *args: Any, **kwargs: Any) -> Any:
    half = torch.get_autocast_dtype("cpu")
    with without_autocast():
        return rule(op, half, args, kwargs)


def _half(op: Any, half: torch.dtype, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return op(*cast(args, half), **cast(kwargs, half))


def _fp32(op: Any, _: torch.dtype, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return op(*cast(args, torch.float32), **cast(kwargs, torch.float32))


def _fp32_unless_dtype_given(
    op: Any, _: torch.dtype, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    # cross_entropy names its input's dtype here, so its log-softmax stays in half on CUDA.
    given = any(isinstance(value, torch.dtype) for value in (*args, *kwargs.values()))
    if args[0].dtype in FLOATS and not given:
        kwargs = kwargs | {"dtype": torch.float32}
    return op(*args, **kwargs)


def _fp32_result(op: Any, _: torch.dtype, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return op(cast(args[0], torch.float32), *args[1:], **kwargs)


def _widest(op: Any, half: torch.dtype, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    widest = half
    for dtype in float_dtypes(args):
        if torch.float32 in (widest, dtype):
            widest = torch.float32
        elif dtype not in (half, torch.float64):
            raise RuntimeError(f"CUDA refuses a {dtype} operand of {op} under {half} autocast")
    return op(*cast(args, widest), **kwargs)


def _refused(*_: Any) -> Any:
    raise RuntimeError(_BCE_REFUSED)


_RULES: dict[str, Kernel] = {
    "half": _half,
    "fp32": _fp32,
    "fp32_unless_dtype_given": _fp32_unless_dtype_given,
    "fp32_result": _fp32_result,
    "widest": _widest,
    "refused": _refused,
}
