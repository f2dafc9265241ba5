"""Faults that make no NaN, found by comparing a pass with fp32's, op by op."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from autoprec.core.formats import FP16, format_of
from autoprec.core.limits import LIMITS
from autoprec.diagnosis.culprits import Culprit, number, subject
from autoprec.diagnosis.replay import Trace
from autoprec.instruments.ops import PRODUCTS
from autoprec.instruments.tracer import Op, counterparts

# An op stands out if it is this wrong, and this many times more wrong than its inputs.
_LARGE_ERROR, _JUMP = 0.05, 4.0
_FLUSHED_SHARE = 0.05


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
    for op in trace.ops:
        inherited = max((errors[source] for source in op.inputs), default=0.0)
        errors[op] = _error(*_comparable(op, truth[op])) if op in truth else inherited
        if errors[op] > max(_LARGE_ERROR, _JUMP * inherited):
            true = truth[op]
            noise = _error(*_comparable(disturbed[true], true)) if true in disturbed else 0.0
            if errors[op] > _LARGE_ERROR + LIMITS.control_multiple * noise:
                return _describe(op, true, errors, trace.scale)
    return None


def _describe(op: Op, true: Op, errors: dict[Op, float], scale: float) -> Culprit:
    own, other = _comparable(op, true)
    held_in = format_of(op.dtype)
    tiny = held_in.needs_scaling and other.abs().median() < held_in.smallest_normal
    if tiny and (flushed := _flushed(own, other)) > _FLUSHED_SHARE:
        at_scale = f" at a loss scale of {scale:g}" if op.in_backward else ""
        return Culprit.at(
            op,
            "underflow",
            f"{subject(op)} is flushed to zero in {flushed:.0%} of its values{at_scale}: they are "
            f"about {other[other != 0].abs().median():.0e}, and {held_in} holds nothing under "
            f"{held_in.smallest:.0e}.",
        )
    rounded = _rounding_behind(op)
    message = f"{subject(op)} is {errors[op]:.0%} off its fp32 value."
    if rounded is not op and rounded.magnitude:
        message = f"{_spacing(rounded)}. As a result {message}"
    return Culprit.at(rounded, "rounding", message)


def _spacing(op: Op) -> str:
    spacing = torch.finfo(op.dtype).eps * 2 ** math.floor(math.log2(op.magnitude or 1.0))
    return (
        f"{subject(op)} gives values up to {number(op.magnitude)}, where {format_of(op.dtype)}'s "
        f"numbers are {spacing:.3g} apart"
    )


def _rounding_behind(op: Op) -> Op:
    """An op usually only magnifies an error: find where its large input was first held in half."""
    rounded = source = op
    while inputs := [candidate for candidate in source.inputs if candidate.finite]:
        source = max(inputs, key=lambda candidate: candidate.magnitude)
        if rounded is not op and source.magnitude < rounded.magnitude / 2:
            break
        if source.dtype.itemsize == 2:
            rounded = source
            if source.name in PRODUCTS:
                break
    return rounded
