"""A sharded model in a replay: each weight is gathered for one op at a time.

So no rank holds the whole model, or its whole gradient, and FSDP's own state is never touched.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from autoprec.step.half_base import Distortion, distortions
from autoprec.step.rounds import rounds
from autoprec.tensors.containers import leaves, map_leaves
from autoprec.torch_compat.dtensors import is_sharded
from autoprec.torch_compat.fsdp import units
from autoprec.torch_compat.internals import no_torch_function, weight_slots, wrapper_like
from autoprec.torch_compat.patching import Patches

Receiver = Callable[[Tensor, Tensor], None]
"""Takes a sharded weight, and a whole gradient for it from this rank's batch."""

state = SimpleNamespace(is_replaying=False, receiver=None)


class Gathered(Tensor):
    """A view of a whole weight, with no memory. Autograd saves it as it is."""

    weight: Tensor
    outline: Tensor
    """The same view, on the meta device."""
    distortion: Distortion | None
    __torch_function__ = no_torch_function

    def __new__(
        cls, weight: Tensor, outline: Tensor, distortion: Distortion | None = None
    ) -> "Gathered":
        self: Gathered = wrapper_like(cls, outline, outline.dtype, weight.device)
        self.weight, self.outline, self.distortion = weight, outline, distortion
        return self

    def __init__(self, *args: Any) -> None:
        """`__new__` has done it all."""

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Gathered({self.dtype}, {tuple(self.shape)})"

    def data_ptr(self) -> int:
        raise RuntimeError("a custom kernel needs this weight's memory, and it is sharded")

    def whole(self) -> Tensor:
        values, outline = rounds.whole(self.weight), self.outline
        values = (self.distortion(values) if self.distortion else values).to(self.dtype)
        return values.contiguous().as_strided(
            outline.shape, outline.stride(), self.storage_offset()
        )

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first, kwargs = args[0], kwargs or {}
        if isinstance(first, Gathered) and op.is_view and op is not torch.ops.aten.view.dtype:
            views = op(first.outline, *args[1:], **kwargs)
            return map_leaves(lambda view: Gathered(first.weight, view, first.distortion), views)
        given = leaves([args, [*kwargs.values()]])
        wholes = {id(value): value.whole() for value in given if isinstance(value, Gathered)}
        args, kwargs = map_leaves(lambda value: wholes.get(id(value), value), (args, kwargs))
        result = op(*args, **kwargs)
        return first if isinstance(first, Gathered) and result is args[0] else result


@contextmanager
def replaying() -> Iterator[None]:
    with units.bypassed(), Patches() as patches:
        patches.set_attribute(state, "is_replaying", True)
        yield


def gradients_to(receiver: Receiver) -> Patches:
    """Around a replay's backward pass."""
    patches = Patches()
    patches.set_attribute(state, "receiver", receiver)
    return patches


@contextmanager
def with_wholes(module: nn.Module, dtypes: Mapping[Tensor, torch.dtype]) -> Iterator[None]:
    """For one block, the module holds stand-ins for its sharded weights."""
    stand_ins: dict[Tensor, Tensor] = {}
    with ExitStack() as undo:
        for slots in map(weight_slots, module.modules()):
            for name, weight in [item for item in slots.items() if is_sharded(item[1])]:
                if weight not in stand_ins:
                    stand_ins[weight] = stand_in(weight, dtypes.get(weight, weight.dtype))
                undo.callback(slots.__setitem__, name, weight)
                slots[name] = stand_ins[weight]
        yield


def stand_in(weight: Tensor, dtype: torch.dtype) -> Tensor:
    outline = torch.empty(weight.shape, dtype=dtype, device="meta")
    lazy = Gathered(weight, outline, distortions.get(weight))
    # A vector is too small to matter, and a norm's custom kernel needs a plain tensor.
    whole = lazy if weight.ndim > 1 else lazy.whole().clone()
    if weight.requires_grad:
        whole.requires_grad_().register_post_accumulate_grad_hook(partial(_hand_over, weight))
    return whole


def _hand_over(weight: Tensor, whole: Tensor) -> None:
    gradient, whole.grad = whole.grad, None
    if state.receiver and gradient is not None:
        state.receiver(weight, gradient)
