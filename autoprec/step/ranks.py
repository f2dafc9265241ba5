"""What the processes of a distributed run must agree on."""

from types import SimpleNamespace

from torch import Tensor, distributed

state = SimpleNamespace(are_uneven=False, is_alone=False)
"""Uneven ranks share only DDP's gradients. A rank that works alone shares nothing."""


def is_distributed() -> bool:
    return _has_a_group() and not state.is_alone


def rank() -> int:
    return distributed.get_rank() if _has_a_group() else 0


def count() -> int:
    return distributed.get_world_size() if is_distributed() else 1


def mean(values: Tensor) -> Tensor:
    """Over all ranks, each of which must call it. It may overwrite `values`."""
    if count() == 1 or state.are_uneven:
        return values
    distributed.all_reduce(values)
    return values / count()


def lowest(values: Tensor) -> Tensor:
    distributed.all_reduce(values, distributed.ReduceOp.MIN)
    return values


def _has_a_group() -> bool:
    return distributed.is_available() and distributed.is_initialized()
