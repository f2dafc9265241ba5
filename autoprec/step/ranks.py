"""What the processes of a distributed run must agree on."""

from types import SimpleNamespace

from torch import Tensor, distributed

state = SimpleNamespace(are_uneven=False)
"""While some ranks may have finished, none is asked anything. They share only DDP's gradients."""


def is_distributed() -> bool:
    return distributed.is_available() and distributed.is_initialized()


def rank() -> int:
    return distributed.get_rank() if is_distributed() else 0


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
