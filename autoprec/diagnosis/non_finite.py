"""Tracing an inf, a NaN or an exception back to the op where it began."""

import math
from collections.abc import Callable

from autoprec.diagnosis.culprits import Culprit, edit_for_constant, number, subject
from autoprec.diagnosis.exceptions import culprit_of_exception
from autoprec.diagnosis.replay import Trace
from autoprec.recipes.formats import FP16, Format, format_of
from autoprec.tensors.ops import FILLS, PRODUCTS
from autoprec.tracing.ranges import peak_of
from autoprec.tracing.tracer import Op, counterparts

_FINITE_MASK = "mask with -1e4, and not with the lowest number or -inf"
# Ops that give inf or NaN for an operand of zero.
_SINGULAR_AT_ZERO = frozenset(
    {"div", "reciprocal", "rsqrt", "log", "log2", "log10", "pow", "atan2"}
)
_SINGULAR_AT_ONE = frozenset({"acos", "asin", "acosh", "atanh", "erfinv", "logit", "log1p"})
_PLACES_FOR_EPSILON = {
    **dict.fromkeys(("log", "log2", "log10"), "inside the logarithm"),
    **dict.fromkeys(
        ("sqrt", "rsqrt", "std", "linalg_vector_norm", "_cdist_forward"), "under the root"
    ),
    **dict.fromkeys(("div", "reciprocal"), "to the divisor"),
    "pow": "to the base",
}


def find_culprit(
    trace: Trace, headroom: Callable[[str | None], float], fp32: Trace | None = None
) -> Culprit | None:
    """The root culprit of a pass. `headroom` is how far below overflow a module must stay.

    The same pass in fp32, if given, supplies the true values for the message.
    """
    if trace.raised:
        return culprit_of_exception(trace.raised)
    truth = counterparts(trace.ops, fp32.ops) if fp32 else {}
    too_large = [
        op
        for op in trace.ops
        if format_of(op.dtype).needs_scaling
        and not op.in_backward
        and _peak(op) > format_of(op.dtype).largest / headroom(op.module)
        and (op.finite or _has_finite_arguments(op))
    ]
    # An overflow comes first even if a clamp or a division hid it: what follows is its doing.
    origins = [op for op in too_large if math.isinf(_peak(op))]
    if trace.spoiled:
        origins.append(origin_of(trace.spoiled))
    if origins:
        origin = min(origins, key=lambda op: op.index)
        return _non_finite(origin, truth.get(origin), trace)
    if not too_large:
        return None
    op = too_large[0]
    held_in = format_of(op.dtype)
    return Culprit.at(
        op,
        "overflow",
        f"{subject(op)} reaches {number(_peak(op))}, only {held_in.largest / _peak(op):.1f}x "
        f"below {_limit(held_in)}.",
    )


def origin_of(spoiled: Op) -> Op:
    """Follow non-finite values upstream. A mask's -inf is passed over: it is there on purpose."""
    upstream, frontier = {spoiled}, [spoiled]
    while frontier:
        for op in frontier.pop().inputs:
            if not op.finite and op not in upstream:
                upstream.add(op)
                frontier.append(op)
    in_order = sorted(upstream, key=lambda op: op.index)
    births = [op for op in in_order if op.name not in FILLS and _has_finite_arguments(op)]
    unmistakable = [op for op in births if not _could_be_a_mask(op)]
    first_nan = [op for op in in_order if math.isnan(op.high)]
    return (unmistakable or births or first_nan or in_order)[0]


def _limit(narrow: Format) -> str:
    return f"{narrow}'s limit of {narrow.largest:,.0f}"


def _peak(op: Op) -> float:
    return peak_of(op.name, op.low, op.high)


def _has_finite_arguments(op: Op) -> bool:
    return all(source.finite for source in op.inputs) and all(
        bool(leaf.isfinite().all()) for leaf in op.leaves
    )


def _could_be_a_mask(op: Op) -> bool:
    return math.isfinite(op.high) and op.name not in PRODUCTS and not op.in_backward


def _largest_argument(op: Op) -> float:
    leaves = [leaf.abs().max().item() for leaf in op.leaves]
    return max([*(source.magnitude for source in op.inputs), *leaves], default=0.0)


def _zero_operand(op: Op, what: str, true: Op | None, narrow: Format) -> Culprit:
    in_fp32 = f" In fp32 it stays within {number(true.magnitude)}." if true else ""
    nearby = [near for last in (op.forward or op).inputs[-1:] for near in (last, *last.inputs)]
    cancels = any(near.name in ("sub", "rsub") and near.dtype.itemsize == 2 for near in nearby)
    if cancels or not narrow.needs_scaling:
        message = f"{what}: a difference that should be small is exactly zero in {narrow}.{in_fp32}"
        return Culprit.at(op, "rounding", message)
    place = _PLACES_FOR_EPSILON.get((op.forward or op).name, "to that operand")
    epsilon = "that fp16 can hold, such as 1e-4," if op.dtype.itemsize == 2 else "such as 1e-12"
    return Culprit.at(
        op,
        "underflow",
        f"{what}: an operand that should be small has become exactly zero ({narrow} holds nothing "
        f"under {narrow.smallest:.0e}).{in_fp32}",
        f"add an epsilon {epsilon} {place}",
    )


def _non_finite(op: Op, true: Op | None, trace: Trace) -> Culprit:
    # An op in fp32 may be the first to show what an fp16 op did to its operands.
    held_in = format_of(op.dtype)
    narrow = held_in if held_in.needs_scaling else FP16
    what, result = subject(op), "NaN" if math.isnan(op.high) else "inf"
    at_scale = f" at a loss scale of {trace.scale:g}" if op.in_backward else ""
    if constant := next((c for c in op.constants if narrow.largest < abs(c) < math.inf), None):
        message = f"{what} uses the constant {constant:g}, which is beyond {_limit(narrow)}."
        return Culprit.at(op, "overflow", message, edit_for_constant(constant))
    if (op.forward or op).name in _SINGULAR_AT_ONE and _has_finite_arguments(op.forward or op):
        message = (
            f"{what} is {result}{at_scale}: an operand that should be near 1 has rounded to it."
        )
        return Culprit.at(op, "rounding", message, "call .float() on that operand, then clamp it")
    zero_operand = result == "NaN" or (op.inputs and op.inputs[-1].low == 0)
    if op.name in _SINGULAR_AT_ZERO and (zero_operand or op.name.startswith("log")):
        computed_in = trace.mode.compute if trace.mode.half else narrow
        return _zero_operand(op, f"{what} is {result}{at_scale}", true, computed_in)
    if not _has_finite_arguments(op):
        message = f"{what} is {result}: it is given inf, as when a whole row is masked."
        return Culprit.at(op, "overflow", message, _FINITE_MASK)
    if (
        trace.mode.half_weights
        and op.name == "_to_copy"
        and op.module is None
        and not op.in_backward
    ):
        message = f"the batch holds {number(_largest_argument(op))}, beyond {_limit(narrow)}."
        edit = "with half weights the batch is cast too: scale it down, or use a mixed mode"
        return Culprit.at(op, "overflow", message, edit)
    value = _largest_argument(op) if op.name == "_to_copy" else true and true.magnitude
    limit = _limit(held_in) if held_in.needs_scaling else f"what {held_in} holds"
    if value and value > narrow.largest:
        message = f"{what} reaches {number(value)}{at_scale}, beyond {limit}."
    else:
        message = (
            f"{what} is {result}{at_scale}, from inputs up to {number(_largest_argument(op))}."
        )
    if trace.clean:
        message += " A later op hides it, so the loss is finite but wrong."
    elif op.in_backward and held_in.needs_scaling:
        message += " The scaler skips step after step, and its scale collapses."
    if not op.in_backward and "sum" in (op.name, *(source.name for source in op.inputs)):
        return Culprit.at(
            op, "overflow", message, "sum in fp32, as with `.sum(dtype=torch.float32)`"
        )
    is_mask = op.name in ("_to_copy", "add") and _could_be_a_mask(op)
    return Culprit.at(op, "overflow", message, _FINITE_MASK if is_mask else None)
