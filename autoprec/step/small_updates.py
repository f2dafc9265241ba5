"""Updating bf16 weights without losing the steps that are smaller than their spacing.

The optimizer steps fp32 stand-ins for a part of the weights at a time. Its results are rounded at
random, so that they are right on average, or what the rounding drops is kept for the next step.
"""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from autoprec.torch_compat.internals import step_hooks_run_once

COMPENSATION = "compensation"
"""The key, in the optimizer's state, of what rounding has dropped from a weight."""

# With Adam, the stand-ins for one part add about a fifth to what training holds in bf16.
_PARTS, _SMALLEST_PART = 16, 2**14
# These treat each value by itself. Any other may take a norm, or keep a count across weights.
_ELEMENTWISE = (
    "SGD",
    "Adam",
    "AdamW",
    "Adamax",
    "NAdam",
    "RAdam",
    "RMSprop",
    "Adagrad",
    "Adadelta",
)
_DROPPED_BITS = 16


class _Piece(NamedTuple):
    weight: Tensor
    rows: Any
    state: dict[str, Any]
    """The weight's, as it was before this update."""


def step_in_fp32(
    optimizer: Optimizer, call: Callable[[], Any], *, compensated: bool, seed: int
) -> None:
    """`call` is the optimizer's `step`. All ranks must give the same `seed`."""
    weights = [w for group in optimizer.param_groups for w in group["params"] if w.grad is not None]
    generators = {d: torch.Generator(d).manual_seed(seed) for d in {w.device for w in weights}}
    with step_hooks_run_once(optimizer):
        for part in _parts(optimizer, weights):
            # Not the weights themselves: a change of dtype would cut them off from DDP.
            stand_ins = {piece.weight: _stand_in(optimizer, piece) for piece in part}
            with _stepping_only(optimizer, stand_ins):
                call()
            call = optimizer.step  # a closure must not run again
            for piece in (piece for piece in part if _is_bf16(piece.weight)):
                exact, generator = stand_ins.pop(piece.weight), generators[piece.weight.device]
                _write_back(optimizer, piece, exact, generator, compensated)


def round_stochastically(values: Tensor, generator: torch.Generator) -> Tensor:
    """From fp32 to bf16: up or down, with the odds that make it right on average."""
    bits = torch.empty_like(values, dtype=torch.int32)
    bits.random_(0, 1 << _DROPPED_BITS, generator=generator).add_(values.view(torch.int32))
    rounded = bits.bitwise_and_(-1 << _DROPPED_BITS).view(torch.float32)
    return torch.where(values.isnan(), values, rounded).bfloat16()  # a NaN can carry over to 0


def _is_bf16(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype == torch.bfloat16


def _parts(optimizer: Optimizer, weights: list[Tensor]) -> Iterator[list[_Piece]]:
    most = sum(weight.numel() for weight in weights)
    if type(optimizer) in (getattr(torch.optim, name) for name in _ELEMENTWISE):
        most = max(most // _PARTS, _SMALLEST_PART)
    part, size = list[_Piece](), 0
    for weight in weights:
        state = dict(optimizer.state.get(weight, {}))
        is_sparse = weight.grad is not None and weight.grad.is_sparse
        if weight.numel() > most and _is_bf16(weight) and not is_sparse:
            rows = max(1, len(weight) * most // weight.numel())
            for start in range(0, len(weight), rows):
                yield [_Piece(weight, slice(start, start + rows), state)]
            continue
        if part and size + weight.numel() > most:
            yield part
            part, size = [], 0
        part.append(_Piece(weight, ..., state))
        size += weight.numel()
    if part:
        yield part


def _stand_in(optimizer: Optimizer, piece: _Piece) -> Tensor:
    weight, rows, gradient = piece.weight, piece.rows, piece.weight.grad
    if gradient is None or not _is_bf16(weight):
        return weight

    def widened(key: str, value: Any) -> Any:
        if _is_moment(key, value, weight):
            return value[rows].float()
        return value.float() if _is_bf16(value) else copy.deepcopy(value)  # each piece counts alike

    state = {key: widened(key, value) for key, value in piece.state.items()}
    exact = weight.detach()[rows].float().add_(state.pop(COMPENSATION, 0))
    exact.requires_grad_().grad = (gradient if gradient.is_sparse else gradient[rows]).float()
    optimizer.state[exact] = state
    return exact


@torch.no_grad()
def _write_back(
    optimizer: Optimizer,
    piece: _Piece,
    exact: Tensor,
    generator: torch.Generator,
    compensated: bool,
) -> None:
    weight, rows, state = piece.weight, piece.rows, optimizer.state[piece.weight]

    def store(key: str, values: Tensor) -> None:
        if not _is_moment(key, state.get(key), weight):
            state[key] = torch.empty_like(weight)
        state[key][rows] = values

    for key, value in optimizer.state.pop(exact).items():
        if _is_moment(key, value, exact):  # rounded to nearest, Adam's second would never decay
            store(key, round_stochastically(value, generator))
        else:
            state[key] = value
    weight[rows] = exact if compensated else round_stochastically(exact.detach(), generator)
    if compensated:
        store(COMPENSATION, exact - weight[rows])


def _is_moment(key: str, value: Any, weight: Tensor) -> bool:
    is_dense = isinstance(value, Tensor) and value.layout == torch.strided
    is_alike = is_dense and (value.dtype, value.shape) == (weight.dtype, weight.shape)
    return is_alike and key != "step"


@contextmanager
def _stepping_only(optimizer: Optimizer, stand_ins: dict[Tensor, Tensor]) -> Iterator[None]:
    own = [group["params"] for group in optimizer.param_groups]
    for group in optimizer.param_groups:
        group["params"] = [stand_ins[weight] for weight in group["params"] if weight in stand_ins]
    try:
        yield
    finally:
        for group, weights in zip(optimizer.param_groups, own, strict=True):
            group["params"] = weights
