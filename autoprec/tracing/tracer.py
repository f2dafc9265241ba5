"""A record of every op in a pass: its values' range, its inputs, its module and its line."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from autoprec.core.user_code import calling_line
from autoprec.tensors.ops import extremes, read_all, sample_of, tensors_of
from autoprec.torch_compat.internals import next_node_number, node_number, running_node
from autoprec.tracing.observer import Observer

SAMPLE_SIZE = 2048
_MOST_SELECTORS = 4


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
    selectors: "list[Op]"
    """The floating-point ops that its integer arguments, such as indices, were made from."""
    weight: int | None
    """The identity of the first parameter among its arguments."""
    sample: Tensor | None = None
    selection: Tensor | None = None
    """A sample of the first of those integer arguments."""
    low: float = 0.0
    high: float = 0.0

    @property
    def site(self) -> tuple[object, ...]:
        """The same for each turn of a loop."""
        return self.in_backward, self.module, self.source, self.name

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
        self.failed_op: Op | None = None
        """One that raised. It is not among `ops`."""
        self._keep_samples = keep_samples
        self._extremes: list[tuple[Op, Tensor, Tensor]] = []
        self._producers: WeakKeyDictionary[Any, Op] = WeakKeyDictionary()
        self._selectors: WeakKeyDictionary[Any, list[Op]] = WeakKeyDictionary()
        self._places_of_nodes: dict[int, _Place] = {}

    def producer(self, tensor: Tensor) -> Op | None:
        """The op that last wrote this tensor's memory, through any view."""
        return self._producers.get(tensor.untyped_storage())

    def backward_of(self, node: Any) -> Op:
        """For an autograd node that raised by itself, and not in an op."""
        return self._op("", node, self._places_of_nodes.get(node_number(node)), (), {})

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
        node = running_node()
        place = self._place(node)
        op = self._op(name or "", node, place, args, kwargs)
        try:
            result = run()
        except Exception:
            self.failed_op = op
            raise
        # The in-place `_foreach` ops return nothing.
        in_place = result is None and name is not None and name.startswith("_foreach")
        written = list(tensors_of(args[0] if in_place else result)) if name else []
        for tensor in filter(_is_integral, written):
            behind = dict.fromkeys([*op.inputs, *op.selectors])
            self._selectors[tensor.untyped_storage()] = list(behind)[:_MOST_SELECTORS]
        if not (results := [tensor for tensor in written if tensor.is_floating_point()]):
            place.op = place.op or next(iter(op.inputs), None)
            return result
        op.dtype, op.shape = results[0].dtype, tuple(results[0].shape)
        op.sample = sample_of(results[0], SAMPLE_SIZE) if self._keep_samples else None
        self.ops.append(op)
        place.op = place.op or op
        for tensor in results:
            self._producers[tensor.untyped_storage()] = op
        # In the forward pass further results are workspace and statistics, not values.
        self._extremes += [(op, *extremes(tensor)) for tensor in results[: None if node else 1]]
        return result

    def _op(self, name: str, node: Any, place: _Place | None, args: Any, kwargs: Any) -> Op:
        """As far as it is known before it runs."""
        place, tensors = place or _Place(None, None), list(tensors_of([*args, *kwargs.values()]))
        floats = [(t, self.producer(t)) for t in tensors if t.is_floating_point()]
        chosen = [t for t in filter(_is_integral, tensors) if self._selectors_of(t)]
        return Op(
            index=len(self.ops),
            name=name,
            in_backward=node is not None,
            module=place.module,
            source=place.source,
            dtype=floats[0][0].dtype if floats else torch.float32,
            shape=(),
            inputs=[producer for _, producer in floats if producer],
            leaves=[tensor for tensor, producer in floats if not producer],
            constants=[float(a) for a in args if isinstance(a, int | float)],
            forward=place.op if node else None,
            selectors=[op for tensor in chosen for op in self._selectors_of(tensor)],
            selection=sample_of(chosen[0], SAMPLE_SIZE) if chosen and self._keep_samples else None,
            weight=next((id(t) for t, _ in floats if isinstance(t, nn.Parameter)), None),
        )

    def _selectors_of(self, tensor: Tensor) -> list[Op]:
        return self._selectors.get(tensor.untyped_storage(), [])

    def _place(self, node: Any) -> _Place:
        # A checkpointed block runs forward again inside backward, with gradients on.
        if node is not None and not torch.is_grad_enabled():
            return self._places_of_nodes.get(node_number(node)) or _Place(None, None)
        place = _Place(self.modules.current, calling_line())
        # Autograd numbers an op's backward node just before the op arrives here.
        self._places_of_nodes.setdefault(next_node_number() - 1, place)
        return place


def _is_integral(tensor: Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex())


def counterparts(ops: list[Op], others: list[Op]) -> dict[Op, Op]:
    """Match the ops of one pass with those of the same pass in another precision."""

    def keyed(trace: list[Op]) -> dict[tuple[Any, ...], Op]:
        seen: Counter[tuple[Any, ...]] = Counter()
        found = {}
        for op in trace:
            if op.name != "_to_copy":  # casts are what the two do not share
                key = (*op.site, op.shape)
                seen[key] += 1
                found[(*key, seen[key])] = op
        return found

    theirs = keyed(others)
    return {op: theirs[key] for key, op in keyed(ops).items() if key in theirs}
