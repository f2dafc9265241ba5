"""Telling a rank's part of a sharded tensor, without the second that importing DTensor takes."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

WHOLE_OF = "_whole_of"
"""The attribute of a weight that FSDP has gathered, which holds the sharded one."""


def is_sharded(tensor: Any) -> bool:
    return type(tensor).__name__ == "DTensor"


def local(tensor: Any) -> Tensor:
    """This rank's values, sharing their memory."""
    found: Tensor = tensor._local_tensor if is_sharded(tensor) else tensor
    return found


def shaped_like(tensor: Any) -> Callable[[Tensor], Tensor]:
    """The reverse of `local`, which does not keep the tensor alive."""
    if not is_sharded(tensor):
        return lambda values: values
    return partial(
        type(tensor).from_local,
        device_mesh=tensor.device_mesh,
        placements=tensor.placements,
        shape=tensor.shape,
        stride=tensor.stride(),
    )


def shard_count(tensor: Any) -> int:
    """Into how many different parts it is divided."""
    places = enumerate(tensor.placements) if is_sharded(tensor) else ()
    return next((tensor.device_mesh.size(axis) for axis, place in places if place.is_shard()), 1)


def in_place_of(whole: Tensor, stand_in: Tensor) -> Tensor:
    """So that it counts as that gathered weight."""
    vars(stand_in).update({WHOLE_OF: as_stepped(whole), "_is_param": True})
    return stand_in


def as_stepped(weight: Tensor) -> Tensor:
    """The weight that the optimizer knows, for one that FSDP has gathered."""
    found: Tensor = vars(weight).get(WHOLE_OF, weight)
    return found
