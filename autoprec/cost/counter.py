"""A dispatch mode that lists the kernels which run, and follows the memory they use."""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Literal

import torch
from torch import Tensor, nn

from autoprec.cost.flops import Product, product_of
from autoprec.cost.fusion import CompiledRegion, Flow, signature_of
from autoprec.cost.live_memory import Block, LiveMemory
from autoprec.cost.op_counts import Kernel, Size
from autoprec.cost.traffic import (
    OVER_LISTS,
    Access,
    accesses,
    dense_parts,
    distinct_bytes,
    is_channels_last,
    kind_of,
    launches,
    listed_tensors,
    reduces_rows,
    whole,
)
from autoprec.step.half_base import Recast
from autoprec.tensors.ops import computes_values, op_name
from autoprec.torch_compat.internals import (
    TorchDispatchMode,
    is_wrapper_subclass,
    next_node_number,
    node_number,
    running_node,
    schema_of,
)

Phase = Literal["forward", "backward", "update"]

# The host needs these results to go on: a number, or the shape of what they return.
_WAITS = frozenset({"_local_scalar_dense", "nonzero", "masked_select", "equal", "_unique2"})
_ASK_DEVICE = torch.ops.prim.device.default
# Python handles each op on a cast base weight, in about the time of a launch. An assumption.
_HOST_OPS_OF_A_RECAST = 14


class Counter(TorchDispatchMode):
    counts_kernels = True  # for `is_counted`

    def __init__(self, model: nn.Module, *, tf32: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.phase: Phase = "forward"
        self.in_optimizer = False
        self.kernels: list[Kernel] = []
        self.region = CompiledRegion(model)
        self.flows: list[Flow] = []
        """One for each kernel, while the compiled region is followed."""
        self.memory = LiveMemory()
        self.made_by: dict[Block, int] = {}
        """For each storage that the update allocated, the index of the kernel that did."""
        self._device = next(model.parameters(), torch.empty(0)).device
        self._weight_shapes = {_outline(weight) for weight in model.parameters()}
        self._tf32 = tf32
        self._host_ops = 0
        self._muted = False
        self._muted_nodes: set[int] = set()

    def __torch_dispatch__(
        self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if op is _ASK_DEVICE:  # as torch does of fake tensors, several times for each op
            return args[0].device
        if any(map(is_wrapper_subclass, types)):
            if Recast in types and not (self._muted or self.region.is_running()):
                self._host_ops += _HOST_OPS_OF_A_RECAST
            return NotImplemented  # a wrapper, such as an fp8 tensor, comes back with plain ops
        result = op(*args, **(kwargs or {}))
        node = running_node()
        if not self._muted and (node is None or node_number(node) not in self._muted_nodes):
            self._count(op, args, kwargs or {}, result)
        return result

    @contextmanager
    def muted(self) -> Iterator[None]:
        """Count nothing of this block, nor of its backward pass."""
        first, before = next_node_number(), self._muted
        self._muted = True
        try:
            yield
        finally:
            self._muted = before
            self._muted_nodes.update(range(first, next_node_number()))

    def on_device(self, values: Any) -> list[Tensor]:
        return [tensor for tensor in dense_parts(values) if self._is_here(tensor)]

    def record(
        self,
        name: str,
        reads: Sequence[Access] = (),
        writes: Sequence[Access] = (),
        product: Product | None = None,
        *,
        launches: int = 1,
        waits: bool = False,
        reread: int = 0,
        signature: Hashable = None,
    ) -> None:
        reads, writes = ([a for a in each if self._is_here(a.tensor)] for each in (reads, writes))
        tensors = [access.tensor for access in (*reads, *writes)]
        kind = product.family if product else kind_of(name, tensors)
        # Statistics over the whole batch must be known before anything can be written.
        moved = [*reads, *writes, *(reads if kind == "batch_norm" else ())]
        kernel = Kernel(
            name,
            Size.sum([Size(reread), *(self._size(*access) for access in moved)]),
            launches=launches,
            waits=waits,
            kind=kind,
            in_update=self.phase == "update",
            compiled=self.region.is_running(),
            host_ops=self._host_ops,
        )
        self._host_ops = 0
        if tensors and not name.startswith(OVER_LISTS):
            largest = max(tensors, key=Tensor.numel)
            values = self._size(largest, largest.numel())
            kernel = kernel._replace(values=values, channels_last=is_channels_last(largest))
        if product:
            kernel = self._with_product(kernel, product)
        self.kernels.append(kernel)
        if self.region.is_followed:
            self.flows.append(self._flow(kernel, reads, writes, signature))

    def _with_product(self, kernel: Kernel, product: Product) -> Kernel:
        return kernel._replace(
            flops=Size(batched=product.flops) if kernel.traffic.batched else Size(product.flops),
            arithmetic=product.arithmetic(has_tf32=self._tf32),
            winograd=product.winograd,
            values=Size(batched=product.scores) if product.scores else kernel.values,
            matmuls=product.matmuls,
            aligned=product.aligned,
            channels_last=product.channels_last,
        )

    def _flow(
        self, kernel: Kernel, reads: Sequence[Access], writes: Sequence[Access], signature: Hashable
    ) -> Flow:
        across_rows = kernel.kind == "reduction" and not (
            reads and writes and reduces_rows(reads[0].tensor, writes[0].tensor)
        )
        read, written = (
            [(self._block(tensor), nbytes) for tensor, nbytes in each] for each in (reads, writes)
        )
        return Flow(read, written, self.phase == "backward", across_rows, signature)

    def _count(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> None:
        inputs, outputs = self.on_device([*args, *kwargs.values()]), self.on_device(result)
        if not inputs and not outputs:
            return
        sources = [self._block(tensor) for tensor in inputs]
        name = op_name(op)
        waits = name in _WAITS or (name == "_to_copy" and not outputs)
        # An optimizer's step counts stay on the host, so reading one makes nobody wait.
        host_only = self.in_optimizer and name == "_local_scalar_dense"
        writes = bool(outputs) or schema_of(op).is_mutable
        # Inside a wrapper, `contiguous` arrives whole, as a view that may turn out to be a copy.
        copies = op.is_view and not all(map(self.memory.find, outputs))
        is_kernel = (computes_values(op) or copies) and (writes or waits) and not host_only
        for tensor in outputs:
            if not self.memory.find(tensor):
                block = self.memory.add(tensor, batched=self._grows(tensor, inputs, sources))
                if is_kernel and self.phase == "update":
                    self.made_by[block] = len(self.kernels)
        self.memory.mark()
        if not is_kernel:
            self._host_ops += not self.region.is_running()
            return
        if self.phase == "update":  # whose first run has views that later ones lack
            self._host_ops = 0
        self._host_ops += listed_tensors(op, args)
        self.record(
            name,
            *accesses(op, args, kwargs, result),
            product_of(name, args, result, self._is_batched),
            launches=launches(op, args, result),
            waits=waits,
            signature=signature_of(op, args, kwargs) if self.region.is_running() else None,
        )
        # cuDNN leaves a convolution's bias to torch.
        if name == "convolution" and args[2] is not None:
            self.record("add", [whole(result), whole(args[2])], [whole(result)])
        elif name == "convolution_backward" and args[10][2]:
            self.record("sum", [whole(args[0])], [whole(result[2])])

    def _is_here(self, tensor: Tensor) -> bool:
        return tensor.device == self._device

    def _is_batched(self, tensor: Tensor) -> bool:
        return any(self._block(part).batched for part in self.on_device(tensor))

    def _size(self, tensor: Tensor, amount: float) -> Size:
        return Size(batched=amount) if self._block(tensor).batched else Size(amount)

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
