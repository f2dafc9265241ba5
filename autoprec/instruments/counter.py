"""A dispatch mode that lists the kernels which run, and follows the memory they use."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from autoprec.core.op_counts import Kernel, Size
from autoprec.instruments.flops import Product, product_of
from autoprec.instruments.live_memory import Block, LiveMemory
from autoprec.instruments.ops import computes_values, op_name
from autoprec.instruments.traffic import accesses, dense_parts, distinct_bytes, launches

Phase = Literal["forward", "backward", "update"]

# The host needs these results to go on: a number, or the shape of what they return.
_WAITS = frozenset({"_local_scalar_dense", "nonzero", "masked_select", "equal", "_unique2"})


class Counter(TorchDispatchMode):
    def __init__(self, model: nn.Module, *, tf32: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.phase: Phase = "forward"
        self.in_optimizer = False
        self.kernels: list[Kernel] = []
        self.memory = LiveMemory()
        self.made_by: dict[Block, int] = {}
        """For each storage that the update allocated, the index of the kernel that did."""
        self._device = next(model.parameters(), torch.empty(0)).device
        self._weight_shapes = {_outline(weight) for weight in model.parameters()}
        self._tf32 = tf32
        self._muted = False
        self._muted_nodes: set[int] = set()

    def __torch_dispatch__(
        self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = op(*args, **(kwargs or {}))
        node = torch._C._current_autograd_node()
        if not self._muted and (node is None or node._sequence_nr() not in self._muted_nodes):
            self._count(op, args, kwargs or {}, result)
        return result

    @contextmanager
    def muted(self) -> Iterator[None]:
        """Count nothing of this block, nor of its backward pass."""
        first, before = torch._C._autograd._get_sequence_nr(), self._muted
        self._muted = True
        try:
            yield
        finally:
            self._muted = before
            self._muted_nodes.update(range(first, torch._C._autograd._get_sequence_nr()))

    def on_device(self, values: Any) -> list[Tensor]:
        return [tensor for tensor in dense_parts(values) if tensor.device == self._device]

    def record(
        self,
        name: str,
        moved: Iterable[tuple[Tensor, float]],
        product: Product | None = None,
        *,
        launches: int = 1,
        waits: bool = False,
        reread: int = 0,
    ) -> None:
        traffic = {False: float(reread), True: 0.0}
        for tensor, nbytes in moved:
            if tensor.device == self._device:
                traffic[self._block(tensor).batched] += nbytes
        kernel = Kernel(name, Size(traffic[False], traffic[True]), launches=launches, waits=waits)
        if product:
            kernel = kernel._replace(
                flops=Size(batched=product.flops) if traffic[True] else Size(product.flops),
                arithmetic=product.arithmetic(has_tf32=self._tf32),
                winograd=product.winograd,
                in_update=self.phase == "update",
            )
        self.kernels.append(kernel)

    def _count(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> None:
        inputs, outputs = self.on_device([*args, *kwargs.values()]), self.on_device(result)
        if not inputs and not outputs:
            return
        sources = [self._block(tensor) for tensor in inputs]
        name = op_name(op)
        waits = name in _WAITS or (name == "_to_copy" and not outputs)
        # An optimizer's step counts stay on the host, so reading one makes nobody wait.
        host_only = self.in_optimizer and name == "_local_scalar_dense"
        writes = bool(outputs) or op._schema.is_mutable
        is_kernel = computes_values(op) and (writes or waits) and not host_only
        for tensor in outputs:
            if not self.memory.find(tensor):
                block = self.memory.add(tensor, batched=self._grows(tensor, inputs, sources))
                if is_kernel and self.phase == "update":
                    self.made_by[block] = len(self.kernels)
        self.memory.mark()
        if is_kernel:
            self.record(
                name,
                accesses(op, args, kwargs, result),
                product_of(name, args, result),
                launches=launches(op, args, result),
                waits=waits,
            )

    def _block(self, tensor: Tensor) -> Block:
        """A tensor that no counted op made is a constant, or a gradient from a muted block."""
        if known := self.memory.find(tensor):
            return known
        batched = self.phase == "backward" and _outline(tensor) not in self._weight_shapes
        return self.memory.add(tensor, batched=batched)

    def _grows(self, tensor: Tensor, inputs: list[Tensor], sources: list[Block]) -> bool:
        """Whether a new tensor would be larger with a larger batch."""
        if self.phase == "update" or tensor.ndim == 0:
            return False
        # A weight's gradient comes from the batch but is summed over it.
        if self.phase == "backward" and _outline(tensor) in self._weight_shapes:
            return False
        if any(block.batched for block in sources):
            return True
        # Casts of weights stay as they are. What is made from nothing or by broadcasting (noise,
        # masks, initial states) is taken to grow, which errs toward a smaller largest batch.
        stored = sum(b.nbytes / t.element_size() for t, b in zip(inputs, sources, strict=True))
        return tensor.numel() > stored or any(distinct_bytes(t) < t.nbytes for t in inputs)


def _outline(tensor: Tensor) -> tuple[int, ...]:
    """A shape that transposing and squeezing do not change."""
    return tuple(sorted(size for size in tensor.shape if size != 1))
