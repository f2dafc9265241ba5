"""Running a model without its arithmetic: a large result gets a shape, and no values.

A fake tensor cannot stand in a user's code, which logs it, saves it and hands it to NumPy. So the
op runs on fake tensors, and its result is a placeholder: an ordinary tensor on pages that are never
written, which read as zeros and take no memory. Small ops still run, as do those on data and
constants alone, so masks, lengths and step counts keep their true values.
"""

import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from enum import IntEnum
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.utils.weak import WeakIdKeyDictionary

from autoprec.cost import skipped_rnn
from autoprec.cost.flex_attention import count_as_dense
from autoprec.cost.reads import Branch, Reads, is_within_module
from autoprec.cost.shapes import Argument, NoShape, Shape, is_plain_layout, results_of
from autoprec.cost.zero_pages import untouched_zeros
from autoprec.tensors.containers import leaves, map_leaves
from autoprec.tensors.ops import op_name
from autoprec.torch_compat import targets
from autoprec.torch_compat.internals import (
    TorchDispatchMode,
    decomposed,
    dispatch_modes,
    is_composite,
    is_wrapper_subclass,
    schema_of,
    without_dispatch_modes,
)
from autoprec.torch_compat.patching import Patches

# In elements. An op on tensors this small costs about as much as skipping it.
_SMALL = 2**16
# A mask for 4,096 tokens. Anything larger is not worth computing for a count, whatever its source.
_LARGEST_CONSTANT = 2**24
# In bytes of live tensors.
_LARGEST_REAL_STEP = 6 * 2**30
# With a gradient, Adam's two moments and a temporary.
_COPIES_OF_A_WEIGHT = 5
# Of a weight that is replaced: enough to tell it from another.
_VALUES_KEPT = 16
_INITIALISERS = ("randn", "rand", "zeros", "normal", "uniform")
_COMPARISONS = ("equal", "allclose")


class Source(IntEnum):
    """Where a tensor's values come from. A result takes the highest among its inputs."""

    DATA = 0
    WEIGHTS = 1
    PLACEHOLDER = 2


class Placeholders(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.reads = Reads(self._is_computed_by_model, self.is_placeholder)
        self.is_counting = False
        self.has_skipped = False
        """Until it has, every tensor holds its true values."""
        self.real_step_bytes: float = 0
        """What a counted step would need, were it run on real values."""
        self._sources = weakref.WeakKeyDictionary[torch.UntypedStorage, Source]()
        self._branches_in_building: list[Branch] = []
        self._weight_bytes = WeakIdKeyDictionary()

    @property
    def could_be_real(self) -> bool:
        """Whether a step on real values would fit in an ordinary machine's memory."""
        needed = self.real_step_bytes or _COPIES_OF_A_WEIGHT * sum(self._weight_bytes.values())
        return needed <= _LARGEST_REAL_STEP

    @contextmanager
    def installed(self) -> Iterator[None]:
        with self, Patches() as patches:
            self.reads.watch(patches)
            count_as_dense(patches)
            for target in targets.RNNS:
                patches.replace(target, lambda stock: partial(self._recurrent, stock))
            yield

    @contextmanager
    def counting(self) -> Iterator[None]:
        """For a step that is counted, on real weights or within `without_weights`."""
        with Patches() as stack:
            if placeholders_in_use() is not self:
                stack.enter_context(self.installed())
            self.reads.branches[:] = self._branches_in_building
            stack.set_attribute(self, "is_counting", True)
            stack.set_attribute(self.reads, "follows_numbers", True)
            yield

    def is_placeholder(self, tensor: Tensor) -> bool:
        return self._source(tensor) is Source.PLACEHOLDER

    def replace_weight(self, weight: Tensor | None) -> None:
        """Before it is initialised, if it is new. Until then its memory is only reserved."""
        is_dense = type(weight) is nn.Parameter and is_plain_layout(weight)
        if weight is not None and is_dense and weight.numel() > _SMALL:
            if weight not in self._weight_bytes:  # a tied one is registered again
                with without_dispatch_modes():
                    placeholder = self._placeholder(Shape.of(weight))
                    # transformers ties two weights that it has loaded if they are equal.
                    _start_of(placeholder).copy_(_start_of(weight))
                    weight.data = placeholder
            self._weight_bytes[weight] = weight.numel() * torch.float32.itemsize

    def weight_like(self, like: Tensor, values: Callable[[], Tensor]) -> Tensor:
        """The `values` are asked for only if it is small."""
        with without_dispatch_modes():
            shape = Shape.of(torch.empty(like.shape, dtype=like.dtype, device="meta"))
        whole = self._placeholder(shape) if like.numel() > _SMALL else values().clone()
        return nn.Parameter(whole, like.requires_grad)

    def __torch_dispatch__(
        self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if any(map(is_wrapper_subclass, types)):
            return NotImplemented  # a wrapper, such as an fp8 tensor, comes back with plain ops
        kwargs = kwargs or {}
        if _may_copy(op):
            with self:
                return decomposed(op, *args, **kwargs)
        if _only_views(op):
            if args and isinstance(args[0], nn.Parameter):
                self._mark([args[0]], Source.WEIGHTS)
            return op(*args, **kwargs)
        if op is torch.ops.aten.index.Tensor and any(map(_is_mask, args[1])):
            with self:  # positions give the result a shape, so that it need not be computed
                return op(args[0], [part for index in args[1] for part in _positions(index)])
        inputs = _tensors([args, *kwargs.values()])
        source = max(map(self._source, inputs), default=Source.DATA)
        if op_name(op) in _COMPARISONS:
            self.reads.note_branch(*inputs)
        results = self._results(op, args, kwargs, inputs, source)
        if results is NoShape.DEPENDS_ON_VALUES:
            return self._select(op, args, kwargs, inputs)
        if results is NoShape.UNKNOWN:
            return self._run(op, args, kwargs, source)
        if max(map(_elements, leaves([inputs, results])), default=0) <= self._limit(source):
            try:
                return self._run(op, args, kwargs, source)
            except (RuntimeError, IndexError):  # such as probabilities that are all zero
                if source is not Source.PLACEHOLDER:
                    raise
        return self._skip(op, args, kwargs, inputs, results)

    def _recurrent(self, stock: Callable[..., Any], *args: Any) -> Any:
        if max(map(_elements, leaves(args))) <= _SMALL:
            return stock(*args)

        def make(size: torch.Size, dtype: torch.dtype) -> Tensor:
            with without_dispatch_modes():
                return self._placeholder(Shape.of(torch.empty(size, dtype=dtype, device="meta")))

        return skipped_rnn.in_one_op(make, *args)

    def _limit(self, source: Source) -> float:
        """The most elements in any tensor of an op that is run."""
        if source is not Source.DATA:
            return _SMALL
        return _LARGEST_CONSTANT if self.is_counting else math.inf

    def _results(
        self,
        op: Any,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        inputs: list[Tensor],
        source: Source,
    ) -> Any:
        """Shapes are not worth finding for an op that is going to run anyway."""
        is_free = self._limit(source) == math.inf
        is_tiny = not self.has_skipped and all(t.numel() <= _SMALL for t in inputs)
        if is_free or (is_tiny and torch.Tag.dynamic_output_shape not in op.tags):
            return NoShape.UNKNOWN
        if op.namespace == "c10d" or not all(map(_is_plain, inputs)):
            return NoShape.UNKNOWN
        if _changes_a_list(op):  # an optimizer's, whose scalars differ at every step
            return None
        return results_of(op, args, kwargs)

    def _run(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any], source: Source) -> Any:
        if not self.is_counting and _draws_a_weight(op, args):
            results = results_of(op, args, kwargs)
            if isinstance(results, Shape):
                is_true = op_name(op) == "zeros"
                return untouched_zeros(results) if is_true else self._placeholder(results)
            if isinstance(results, Argument):
                return self._skip(op, args, kwargs, _tensors(args), results)
        results = op(*args, **kwargs)
        if source is not Source.DATA:
            outputs = _tensors([results, _written(op, args, kwargs)])
            self._mark(outputs, source)
            if source is Source.PLACEHOLDER and not schema_of(op).is_mutable:
                for tensor in filter(_is_small_float, outputs):  # zeros divide badly
                    tensor.nan_to_num_(1.0, 1.0, -1.0)
        return results

    def _select(
        self, op: Any, args: Sequence[Any], kwargs: dict[str, Any], inputs: list[Tensor]
    ) -> Any:
        """An op whose results' shapes depend on values: a mask's or lengths', if it takes any."""
        masks = [tensor for tensor in inputs if tensor.dtype == torch.bool]
        deciding = masks or [t for t in inputs if not t.is_floating_point()] or inputs
        earlier = len(self.reads.branches)
        self.reads.note_branch(*deciding)
        if is_within_module("__init__"):  # such as a random graph, whose size sets each step's work
            self._branches_in_building += [
                branch for branch in self.reads.branches[earlier:] if branch.on_placeholder
            ]
        results = op(*args, **kwargs)
        for result in _tensors(results):  # as a packed sequence's batch sizes, some stay true
            alike = [tensor for tensor in inputs if tensor.dtype == result.dtype]
            self._mark([result], max(map(self._source, [*deciding, *alike])))
        return results

    def _skip(
        self,
        op: Any,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        inputs: list[Tensor],
        results: Any,
    ) -> Any:
        def made(result: Any) -> Any:
            if isinstance(result, Argument):
                return inputs[result.position]
            if not isinstance(result, Shape):
                return result
            tensor = self._placeholder(result)
            # So that a loss has a logarithm, and a check that all is finite passes.
            if _is_small_float(tensor) or op_name(op) == "all":
                tensor.fill_(1)
            return tensor

        self.has_skipped = True
        self._mark(_tensors(_written(op, args, kwargs)), Source.PLACEHOLDER)
        return map_leaves(made, results)

    def _placeholder(self, shape: Shape) -> Tensor:
        if shape.numel() <= _SMALL:
            tensor = torch.empty_strided(shape.size, shape.stride, dtype=shape.dtype, device="cpu")
            tensor.zero_()
        else:
            tensor = untouched_zeros(shape)
        self.has_skipped = True
        self._sources[tensor.untyped_storage()] = Source.PLACEHOLDER
        return tensor

    def _is_computed_by_model(self, tensor: Tensor) -> bool:
        return self._source(tensor) is not Source.DATA

    def _source(self, tensor: Tensor) -> Source:
        own = Source.WEIGHTS if isinstance(tensor, nn.Parameter) else Source.DATA
        return self._sources.get(tensor.untyped_storage(), own) if _is_plain(tensor) else own

    def _mark(self, tensors: list[Tensor], source: Source) -> None:
        for storage in (tensor.untyped_storage() for tensor in tensors if _is_plain(tensor)):
            self._sources[storage] = max(source, self._sources.get(storage, source))


def placeholders_in_use() -> Placeholders | None:
    modes = dispatch_modes()
    return next((mode for mode in modes if isinstance(mode, Placeholders)), None)


@contextmanager
def without_weights() -> Iterator[None]:
    """Models that are built in this block get placeholders for their large weights."""
    mode = Placeholders()

    def on_registration(module: nn.Module, name: str, weight: Tensor | None) -> None:
        mode.replace_weight(weight)

    with mode.installed(), register_module_parameter_registration_hook(on_registration):
        yield


def _start_of(tensor: Tensor) -> Tensor:
    return tensor.data[(0,) * (tensor.ndim - 1)][:_VALUES_KEPT]


def _tensors(values: Any) -> list[Tensor]:
    return [leaf for leaf in leaves(values) if isinstance(leaf, Tensor)]


def _elements(leaf: Any) -> int:
    return leaf.numel() if isinstance(leaf, Tensor | Shape) else 0


def _is_plain(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, nn.Parameter) and is_plain_layout(tensor)


def _is_small_float(tensor: Tensor) -> bool:
    is_float = tensor.is_floating_point() and tensor.element_size() > 1  # fp8 has few kernels
    return is_float and tensor.numel() <= _SMALL and _is_plain(tensor)


def _draws_a_weight(op: Any, args: Sequence[Any]) -> bool:
    """As `nn.Parameter(torch.randn(rows, columns))` does, before it can be known for a weight."""
    if op_name(op) not in _INITIALISERS:
        return False
    size = args[0].shape if isinstance(args[0], Tensor) else args[0]
    is_large = isinstance(size, Sequence) and math.prod(size) > _SMALL
    return is_large and is_within_module("__init__")


def _is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype == torch.bool and index.ndim > 0


def _positions(index: Tensor | None) -> Sequence[Tensor | None]:
    return index.nonzero().unbind(1) if index is not None and _is_mask(index) else [index]


def _written(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    return [args[i] if i < len(args) else kwargs.get(name) for i, name in _written_by(op)]


@cache
def _written_by(op: Any) -> list[tuple[int, str]]:
    arguments = enumerate(schema_of(op).arguments)
    return [(i, each.name) for i, each in arguments if each.alias_info and each.alias_info.is_write]


@cache
def _may_copy(op: Any) -> bool:
    """Such as `contiguous`. Without autograd, as in inference mode, it arrives whole."""
    return bool(op.is_view and is_composite(op))


@cache
def _only_views(op: Any) -> bool:
    is_view = op.is_view or torch.Tag.inplace_view in op.tags
    return is_view or op_name(op) in ("_unsafe_view", "unsafe_split", "set", "resize")


@cache
def _changes_a_list(op: Any) -> bool:
    return bool(_written_by(op)) and not schema_of(op).returns
