"""The kernels that torch.compile would make of a step that was counted as it ran eagerly.

Like Inductor, this leaves matmuls, convolutions and attention alone, joins the other ops along
their dataflow, drops those that repeat an earlier one, and computes a value again where that moves
fewer bytes than storing it.
"""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from autoprec.cost.live_memory import Block
from autoprec.cost.op_counts import Kernel, Size
from autoprec.tensors.containers import leaves
from autoprec.torch_compat.internals import next_node_number, node_number, running_node, schema_of


class Flow(NamedTuple):
    """The storages that a kernel reads and writes, each with the bytes moved."""

    reads: list[tuple[Block, float]]
    writes: list[tuple[Block, float]]
    in_backward: bool
    across_rows: bool
    """A reduction that must be complete before another kernel can use its result."""
    signature: Hashable
    """With the values read, it decides the results. None if something else does too."""


def signature_of(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Hashable:
    if schema_of(op).is_mutable or torch.Tag.nondeterministic_seeded in op.tags:
        return None
    return op, *kwargs, *map(_described, leaves([args, *kwargs.values()]))


def _described(argument: Any) -> Hashable:
    if not isinstance(argument, Tensor):
        return repr(argument)
    if argument.layout != torch.strided or argument.is_nested:
        return object()
    return argument.storage_offset(), argument.shape, argument.stride()


class CompiledRegion:
    """Knows whether an op belongs to a call of the model or of a part of it, or to its backward."""

    def __init__(self, model: nn.Module) -> None:
        self.is_followed = False
        self._modules = {id(module) for module in model.modules()}
        self._first_nodes: list[int] = []
        self._nodes: set[int] = set()

    def is_running(self) -> bool:
        if self._first_nodes or not self._nodes:
            return bool(self._first_nodes)
        node = running_node()
        return node is not None and node_number(node) in self._nodes

    @contextmanager
    def following(self) -> Iterator[None]:
        self.is_followed = True
        with (
            register_module_forward_pre_hook(self._enter),
            register_module_forward_hook(self._leave, always_call=True),
        ):
            yield

    def _enter(self, module: nn.Module, *_: Any) -> None:
        if id(module) in self._modules:
            self._first_nodes.append(next_node_number())

    def _leave(self, module: nn.Module, *_: Any) -> None:
        if self._first_nodes and id(module) in self._modules:
            first = self._first_nodes.pop()
            self._nodes.update(range(first, next_node_number()))


@dataclass(eq=False)
class _Group:
    """The ops that become one kernel."""

    place: int
    fuses: bool
    in_backward: bool
    kernels: list[Kernel] = field(default_factory=list)
    reads: dict["_Value", float] = field(default_factory=dict)
    made: list["_Value"] = field(default_factory=list)

    def take(self, kernel: Kernel, flow: Flow, sources: list["_Value"]) -> list["_Value"]:
        """Add an op, and return its results."""
        self.kernels.append(kernel)
        for value, (_, nbytes) in zip(sources, flow.reads, strict=True):
            value.is_read = True
            if not self.fuses:
                value.stored = True
            elif value.maker is not self:
                self.reads[value] = self.reads.get(value, 0) + nbytes
                value.last_reader = self
        is_cheap = self.fuses and kernel.kind != "reduction"
        results = [
            _Value(
                nbytes,
                block.batched,
                self,
                # A norm's statistics are far smaller than what they are computed from.
                sources if is_cheap and nbytes >= kernel.values.total else None,
                ends_kernel=flow.across_rows or kernel.kind == "pooling",
                stored=not self.fuses,
            )
            for block, nbytes in flow.writes
        ]
        self.made += results
        return results


@dataclass(eq=False)
class _Value:
    """What a storage holds between two writes."""

    nbytes: float
    batched: bool
    maker: _Group | None = None
    sources: Sequence["_Value"] | None = None
    """What it can be computed from again, if that is cheap."""
    ends_kernel: bool = False
    stored: bool = True
    is_read: bool = False
    last_reader: _Group | None = None

    def size(self, nbytes: float) -> Size:
        nbytes = min(nbytes, self.nbytes)
        return Size(batched=nbytes) if self.batched else Size(nbytes)


def fuse(kernels: Sequence[Kernel], flows: Sequence[Flow]) -> list[Kernel]:
    groups = _grouped(kernels, flows)
    for group in groups:
        for value in group.made:
            value.stored |= not value.is_read  # a result of the step, such as a gradient
    for group in groups:
        if group.fuses:
            _recompute_or_store(group)
    return [kernel for group in groups for kernel in _kernels_of(group)]


def _grouped(kernels: Sequence[Kernel], flows: Sequence[Flow]) -> list[_Group]:
    groups: list[_Group] = []
    held: dict[Block, _Value] = {}
    computed: dict[Hashable, list[_Value]] = {}
    region_start = 0
    for kernel, flow in zip(kernels, flows, strict=True):
        sources = [held.setdefault(b, _Value(b.nbytes, b.batched)) for b, _ in flow.reads]
        fuses = kernel.compiled and not (kernel.flops.total or kernel.waits)
        starts_pass = bool(groups) and groups[-1].in_backward and not flow.in_backward
        if kernel.waits or starts_pass:  # either begins a new graph
            region_start, computed = len(groups), {}
        blocks = [block for block, _ in flow.writes]
        key = (flow.signature, *sources) if fuses and flow.signature else None
        if key and key in computed:
            held.update(zip(blocks, computed[key], strict=True))
            continue
        group = _group_to_join(sources, flow, region_start) if fuses else None
        if group is None:
            groups.append(group := _Group(len(groups), fuses, flow.in_backward))
        computed[key] = group.take(kernel, flow, sources)
        held.update(zip(blocks, computed[key], strict=True))
    return groups


def _group_to_join(sources: list[_Value], flow: Flow, region_start: int) -> _Group | None:
    """The latest that made or read an operand, if the other operands are ready by then."""
    ready = [value.maker.place + value.ends_kernel for value in sources if value.maker]
    earliest = max([region_start, *ready])
    largest = max((value.nbytes for value in sources), default=0)
    readers = (value.last_reader for value in sources if value.nbytes == largest)
    candidates = [
        group
        for group in (*(value.maker for value in sources), *readers)
        if group and group.fuses and group.in_backward == flow.in_backward
    ]
    usable = (group for group in candidates if group.place >= earliest)
    return max(usable, key=lambda group: group.place, default=None)


def _recompute_or_store(group: _Group) -> None:
    """Have the group read only stored values. Storing one costs a write as well as the read."""
    for value in [value for value in group.reads if not value.stored]:
        origins = _origins(value, 2 * value.nbytes, group)
        if origins is None:
            value.stored = True
        else:
            del group.reads[value]
            group.reads.update({origin: origin.nbytes for origin in origins})


def _origins(value: _Value, budget: float, reader: _Group) -> list[_Value] | None:
    """The stored values that it comes from, unless they add `budget` bytes to the reader's."""
    origins, pending, seen = [], [value], {value}
    while pending:
        current = pending.pop()
        if not current.stored and current.sources is not None:
            pending += [source for source in current.sources if source not in seen]
            seen.update(current.sources)
            continue
        budget -= 0 if current in reader.reads and current is not value else current.nbytes
        if budget <= 0 or current is value:
            return None
        origins.append(current)
    for origin in origins:
        origin.stored = True
    return origins


def _kernels_of(group: _Group) -> list[Kernel]:
    if not group.fuses:
        return group.kernels
    writes = [value.size(value.nbytes) for value in group.made if value.stored]
    if not writes:  # whoever needs its results computes them
        return []
    reads = [value.size(nbytes) for value, nbytes in group.reads.items()]
    passes = 2 if any(kernel.kind == "batch_norm" for kernel in group.kernels) else 1
    fused = Kernel(
        "fused",
        Size.sum([*reads * passes, *writes]),
        launches=passes,
        kind="fused",
        values=max((kernel.values for kernel in group.kernels), key=sum),
        compiled=True,
    )
    return [fused]
