"""A record of every op in a pass: its values' range, its inputs, its module and its line."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from autoprec.instruments.observer import Observer
from autoprec.instruments.ops import extremes, read_all, sample_of, tensors_of
from autoprec.workload.user_code import calling_line

SAMPLE_SIZE = 2048


@dataclass(eq=False, slots=True)
class Op:
    index: int
    name: str
    in_backward: bool
    module: str | None
    source: str | None
    dtype: torch.dtype
    shape: tuple[int, ...]
    inputs: "list[Op]"
    """The ops that produced its floating-point arguments."""
    leaves: list[Tensor]
    """Its other floating-point arguments: weights, buffers and data."""
    constants: list[float]
    forward: "Op | None"
    """For a backward op, the op that it differentiates."""
    sample: Tensor | None
    low: float = 0.0
    high: float = 0.0

    @property
    def finite(self) -> bool:
        return math.isfinite(self.low) and math.isfinite(self.high)

    @property
    def magnitude(self) -> float:
        return max(abs(self.low), abs(self.high))


@dataclass(slots=True)
class _Place:
    module: str | None
    source: str | None
    op: Op | None = None


class Tracer(Observer):
    """`ops` is complete once the `with` block has ended."""

    def __init__(self, model: nn.Module, *, keep_samples: bool = False) -> None:
        super().__init__(model)
        self.ops: list[Op] = []
        self.failed_op: tuple[str, list[float]] | None = None
        """The name and constants of an op that raised."""
        self._keep_samples = keep_samples
        self._extremes: list[tuple[Op, Tensor, Tensor]] = []
        self._producers: WeakKeyDictionary[Any, Op] = WeakKeyDictionary()
        self._places_of_nodes: dict[int, _Place] = {}

    def producer(self, tensor: Tensor) -> Op | None:
        """The op that last wrote this tensor's memory, through any view."""
        return self._producers.get(tensor.untyped_storage())

    def __exit__(self, *exception: Any) -> None:
        super().__exit__(*exception)
        values = iter(read_all([value for _, *pair in self._extremes for value in pair]))
        seen: set[Op] = set()
        for op, _, _ in self._extremes:
            low, high = next(values), next(values)
            if op not in seen or (op.finite and not max(-low, high) <= op.magnitude):
                op.low, op.high = low, high  # of several results, the most extreme
            seen.add(op)
        self._extremes.clear()

    def observe(self, name: str | None, run: Any, args: Any, kwargs: Any) -> Any:
        node = torch._C._current_autograd_node()
        place = self._place(node)
        arguments = [t for t in tensors_of([*args, *kwargs.values()]) if t.is_floating_point()]
        producers = [self.producer(tensor) for tensor in arguments]
        constants = [float(a) for a in args if isinstance(a, int | float)]
        try:
            result = run()
        except Exception:
            self.failed_op = (name or "", constants)
            raise
        results = [t for t in tensors_of(result) if t.is_floating_point()] if name else []
        if not (name and results):
            place.op = place.op or next(filter(None, producers), None)
            return result
        op = Op(
            index=len(self.ops),
            name=name,
            in_backward=node is not None,
            module=place.module,
            source=place.source,
            dtype=results[0].dtype,
            shape=tuple(results[0].shape),
            inputs=[producer for producer in producers if producer],
            leaves=[t for t, producer in zip(arguments, producers, strict=True) if not producer],
            constants=constants,
            forward=place.op if node else None,
            sample=sample_of(results[0], SAMPLE_SIZE) if self._keep_samples else None,
        )
        self.ops.append(op)
        place.op = place.op or op
        for tensor in results:
            self._producers[tensor.untyped_storage()] = op
        # In the forward pass further results are workspace and statistics, not values.
        self._extremes += [(op, *extremes(tensor)) for tensor in results[: None if node else 1]]
        return result

    def _place(self, node: Any) -> _Place:
        # A checkpointed block runs forward again inside backward, with gradients on.
        if node is not None and not torch.is_grad_enabled():
            return self._places_of_nodes.get(node._sequence_nr()) or _Place(None, None)
        place = _Place(self.modules.current, calling_line())
        # Autograd numbers an op's backward node just before the op arrives here.
        self._places_of_nodes.setdefault(torch._C._autograd._get_sequence_nr() - 1, place)
        return place


def counterparts(ops: list[Op], others: list[Op]) -> dict[Op, Op]:
    """Match the ops of one pass with those of the same pass in another precision."""

    def keyed(trace: list[Op]) -> dict[tuple[Any, ...], Op]:
        seen: Counter[tuple[Any, ...]] = Counter()
        found = {}
        for op in trace:
            if op.name != "_to_copy":  # casts are what the two do not share
                key = (op.in_backward, op.module, op.source, op.name, op.shape)
                seen[key] += 1
                found[(*key, seen[key])] = op
        return found

    theirs = keyed(others)
    return {op: theirs[key] for key, op in keyed(ops).items() if key in theirs}
