"""What the processes of a distributed run must agree on."""

from torch import Tensor, distributed


def is_distributed() -> bool:
    return distributed.is_available() and distributed.is_initialized()


def rank() -> int:
    return distributed.get_rank() if is_distributed() else 0


def count() -> int:
    return distributed.get_world_size() if is_distributed() else 1


def mean(values: Tensor) -> Tensor:
    """Over all ranks, each of which must call it. It may overwrite `values`."""
    if count() == 1:
        return values
    distributed.all_reduce(values)
    return values / count()
