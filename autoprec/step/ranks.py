"""What the processes of a distributed run must agree on."""

import os
from types import SimpleNamespace
from typing import TypeVar

from torch import Tensor, distributed

Value = TypeVar("Value")

_has_a_group = distributed.is_initialized if distributed.is_available() else bool

state = SimpleNamespace(are_uneven=False, is_alone=False)
"""Uneven ranks share only DDP's gradients. A rank that works alone shares nothing."""


def is_distributed() -> bool:
    return _has_a_group() and not state.is_alone


def must_agree() -> bool:
    return _has_a_group() and not (state.is_alone or state.are_uneven)


def rank() -> int:
    return distributed.get_rank() if _has_a_group() else 0


def count() -> int:
    return distributed.get_world_size() if is_distributed() else 1


def count_on_this_machine() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", count()))


def is_first_on_this_machine() -> bool:
    return os.environ.get("LOCAL_RANK", os.environ.get("SLURM_LOCALID", "0")) == "0"


def mean(values: Tensor) -> Tensor:
    """Over all ranks, each of which must call it. It may overwrite `values`."""
    if count() == 1 or state.are_uneven:
        return values
    distributed.all_reduce(values)
    return values / count()


def gathered(value: Value) -> list[Value]:
    """Every rank's. Each must call it."""
    if count() == 1 or state.are_uneven:
        return [value]
    values = [value] * count()
    distributed.all_gather_object(values, value)
    return values


def lowest(values: Tensor) -> Tensor:
    distributed.all_reduce(values, distributed.ReduceOp.MIN)
    return values
