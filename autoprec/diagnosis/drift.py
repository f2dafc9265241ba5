"""Faults that make no NaN, found by comparing a pass with fp32's, op by op."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from autoprec.diagnosis.culprits import Culprit, number, subject
from autoprec.diagnosis.replay import Trace
from autoprec.recipes.formats import FP16, TF32, format_of
from autoprec.tensors.ops import PRODUCTS, SATURATING, SCATTERED_SUMS
from autoprec.tracing.tracer import Op, counterparts
from autoprec.verdict.limits import LIMITS

# An op stands out if it is this wrong, and this many times more wrong than its inputs.
_LARGE_ERROR, _JUMP = 0.05, 4.0
_FLUSHED_SHARE = 0.05
_OWN_SHARE = 0.5


@dataclass(frozen=True)
class Drift:
    gradient_error: float
    flushed_share: float
    """Of the gradient values that are not zero in fp32, those that are here."""
    culprit: Culprit | None


def drift(
    trace: Trace, fp32: Trace, control: Trace | None = None, tensor: str | None = None
) -> Drift:
    """All traces need samples, and the same loss scale.

    No op is blamed for an error that the control shows too. `tensor` names a parameter whose
    gradient counts by itself, however small a part of the whole it is.
    """
    if not trace.clean:
        return Drift(math.inf, 0.0, None)
    error, flushed = _compare_gradients(trace, fp32)
    if tensor in trace.gradients and tensor in fp32.gradients:
        own, true = trace.gradients[tensor][0], fp32.gradients[tensor][0]
        error, flushed = max(error, _error(own, true)), _flushed(own, true)
    return Drift(error, flushed, _first_to_stray(trace, fp32, control))


def last_rounded(trace: Trace, among: Callable[[str], bool]) -> Culprit | None:
    """For an error that no single op shows: the last half-precision result in these modules."""
    rounded = [op for op in trace.ops if op.dtype.itemsize == 2 and op.module and among(op.module)]
    op = next((op for op in reversed(rounded) if op.finite), None)
    return Culprit.at(op, "rounding", f"{_spacing(op)}.") if op else None


def _compare_gradients(trace: Trace, fp32: Trace) -> tuple[float, float]:
    wrong = whole = each = flushed = size = 0.0
    for name, (true, count) in fp32.gradients.items():
        if name in trace.gradients and true.any():
            own = trace.gradients[name][0]
            wrong += count * (own - true).abs().square().mean().item()
            whole += count * true.abs().square().mean().item()
            each += count * min(1.0, _error(own, true))
            flushed += count * _flushed(own, true)
            size += count
    if not size:
        return 0.0, 0.0
    # Adam scales each weight's step by itself, so a layer with tiny gradients matters as much.
    return max(math.sqrt(wrong / whole), each / size), flushed / size


def _error(own: Tensor, true: Tensor) -> float:
    norm = true.norm().item()
    return float((own - true).norm().item() / norm) if norm else 0.0


def _flushed(own: Tensor, true: Tensor) -> float:
    return ((own == 0) & (true != 0)).sum().item() / max(1, int(true.count_nonzero()))


def _comparable(op: Op, true: Op) -> tuple[Tensor, Tensor]:
    """The two samples without masked positions, whose constants differ by dtype."""
    assert op.sample is not None
    assert true.sample is not None
    own, other = op.sample.cpu().double(), true.sample.cpu().double()
    masked = (own < -FP16.largest / 2) & (other < -FP16.largest / 2)
    keep = own.isfinite() & other.isfinite() & ~masked
    return own[keep], other[keep]


def _first_to_stray(trace: Trace, fp32: Trace, control: Trace | None) -> Culprit | None:
    truth = counterparts(trace.ops, fp32.ops)
    disturbed = counterparts(fp32.ops, control.ops) if control else {}
    errors: dict[Op, float] = {}
    # A sum in a loop goes wrong a little at each turn, so all its turns count as one op.
    inherited: dict[Op, float] = {}
    for op in trace.ops:
        given = ((inherited if source.site == op.site else errors)[source] for source in op.inputs)
        inherited[op] = max(given, default=0.0)
        passed_on = max((errors[source] for source in op.inputs), default=0.0)
        errors[op] = _error(*_comparable(op, truth[op])) if op in truth else passed_on
        if op in truth and errors[op] > max(_LARGE_ERROR, _JUMP * inherited[op]):
            true = truth[op]
            noise = _error(*_comparable(disturbed[true], true)) if true in disturbed else 0.0
            if errors[op] > _LARGE_ERROR + LIMITS.control_multiple * noise:
                return _describe(op, truth, errors[op], trace)
    return None


def _describe(op: Op, truth: Mapping[Op, Op], error: float, trace: Trace) -> Culprit:
    true = truth[op]
    own, other = _comparable(op, true)
    held_in = format_of(op.dtype)
    tiny = held_in.needs_scaling and other.abs().median() < held_in.smallest_normal
    if tiny and (flushed := _flushed(own, other)) > _FLUSHED_SHARE:
        at_scale = f" at a loss scale of {trace.scale:g}" if op.in_backward else ""
        return Culprit.at(
            op,
            "underflow",
            f"{subject(op)} is flushed to zero in {flushed:.0%} of its values{at_scale}: they are "
            f"about {other[other != 0].abs().median():.0e}, and {held_in} holds nothing under "
            f"{held_in.smallest:.0e}.",
        )
    message, start = f"{subject(op)} is {error:.0%} off its fp32 value.", op
    if changed := _changed_selection(op, true):
        start = max(op.selectors, key=lambda selector: selector.magnitude)
        message = f"{changed:.0%} of the integers that are made from them change, and {message}"
    elif _has_stalled(op, true):
        edit = "add up in fp32: start from a float32 total, and add `.float()` values to it"
        return Culprit.at(op, "rounding", f"{_spacing(op)}, so the sum stalls: {message}", edit)
    rounded = start
    if start is op or not _rounds(start, trace):
        rounded = _rounding_behind(start, trace, truth)
    if _is_in_tf32(rounded, trace):
        kept = f"TF32 keeps {TF32.mantissa_bits} bits of the operands of {subject(rounded)}"
        edit = "centre its input, or turn torch.backends' `allow_tf32` switches off around it"
        return Culprit.at(rounded, "rounding", f"{kept}. As a result {message}", edit)
    if rounded is not op and rounded.magnitude:
        message = f"{_spacing(rounded)}. As a result {message}"
    return Culprit.at(rounded, "rounding", message)


def _changed_selection(op: Op, true: Op) -> float:
    """The share of its indices, or of its mask, that is not as in fp32."""
    own, other = op.selection, true.selection
    if own is None or other is None:
        return 0.0
    return (own != other).float().mean().item() if own.shape == other.shape else 1.0


def _has_stalled(op: Op, true: Op) -> bool:
    in_a_loop = op.name == "add" and any(source.site == op.site for source in op.inputs)
    is_sum = in_a_loop or op.name in SCATTERED_SUMS
    return is_sum and op.dtype.itemsize == 2 and op.magnitude < true.magnitude


def _spacing(op: Op) -> str:
    spacing = torch.finfo(op.dtype).eps * 2 ** math.floor(math.log2(op.magnitude or 1.0))
    return (
        f"{subject(op)} gives values up to {number(op.magnitude)}, where {format_of(op.dtype)}'s "
        f"numbers are {spacing:.3g} apart"
    )


def _is_in_tf32(op: Op, trace: Trace) -> bool:
    """A convolution is in every mode, on a card that has TF32."""
    allowed = trace.mode.compute is TF32 or (not trace.mode.half and "convolution" in op.name)
    is_product = op.name.removesuffix("_backward") in (*PRODUCTS, "baddbmm")
    return allowed and is_product and op.dtype == torch.float32


def _rounds(op: Op, trace: Trace) -> bool:
    return op.dtype.itemsize == 2 or _is_in_tf32(op, trace)


def _rounding_behind(op: Op, trace: Trace, truth: Mapping[Op, Op]) -> Op:
    """An op usually only magnifies an error: find where its large input was first rounded."""
    rounded = source = op
    while not _is_in_tf32(source, trace) and (
        inputs := [one for one in source.inputs or source.selectors if one.finite]
    ):
        source = max(inputs, key=lambda candidate: candidate.magnitude)
        if rounded is not op and source.magnitude < rounded.magnitude / 2:
            break
        if _rounds(source, trace):
            rounded = source
            if source.name in PRODUCTS or _loses_it_alone(source, truth.get(source)):
                break
    return rounded


def _loses_it_alone(op: Op, true: Op | None) -> bool:
    """Whether its result would be nearly as wrong with exact inputs, as a sigmoid near 1 is."""
    if true is None or op.name not in SATURATING:
        return False
    own, other = _comparable(op, true)
    return _error(other.to(op.dtype).double(), other) > _OWN_SHARE * _error(own, other)
