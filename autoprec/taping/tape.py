"""Recording the graph of a script's step while the script runs."""

import math
import sys
from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from autoprec.core.user_code import origin_of
from autoprec.taping.collectives import collectives
from autoprec.taping.graph import Constant, Node, Output, Source, collecting, written_by
from autoprec.taping.handling import Handling
from autoprec.taping.provenance import Provenance
from autoprec.tensors.batches import map_tensors, tensors_in
from autoprec.tensors.random_state import RandomState
from autoprec.torch_compat import targets
from autoprec.torch_compat.compiler import is_compiled, not_a_frame
from autoprec.torch_compat.dtensors import as_stepped
from autoprec.torch_compat.internals import (
    PausableMode,
    custom_function_call,
    is_transforming,
    storage_owner,
    version_of,
)
from autoprec.torch_compat.patching import Function, Patches

_NOT_COMPUTED = ("grad", "_grad", "_base")


class Tape(PausableMode):
    """It records only what leads on from a model or a weight. All else becomes a constant."""

    def __init__(self, is_weight: Callable[[Tensor], bool], is_ready: Callable[[], bool]) -> None:
        """Until `is_ready`, the script is still building its models."""
        super().__init__()
        self.device = torch.device("cpu")
        self.is_on = True
        self.ops_left = math.inf
        """After these it records no more."""
        self.provenance: Provenance | None = None
        self.on_gradient: Callable[[Output, Tensor], None] | None = None
        """Told of each gradient that reaches a result of a model."""
        self.handling: Callable[[], Handling] = Handling
        """Says whether the op that is being recorded runs under the recipe."""
        self.spares_compiled = False
        """A compiled model gets no hook, for which it would be compiled again."""
        self.reads_values = False
        """The script has brought a model's result to the host, as to see whether it is finite."""
        self._is_weight, self._is_ready = is_weight, is_ready
        self._period = 0
        self._failure: tuple[Exception, Node] | None = None
        # None for a tensor that came from a model too long ago.
        self._origins: Any = WeakIdKeyDictionary()
        self._writers: Any = WeakIdKeyDictionary()
        self._constants: Any = WeakIdKeyDictionary()

    def install(self, patches: Patches) -> None:
        self.patch(patches, with_collectives=True)
        self.__enter__()  # type: ignore[no-untyped-call]

    def patch(self, patches: Patches, *, with_collectives: bool) -> None:
        """Functions whose insides are hidden, or are no guide to their gradient, are one node."""
        patches.set(targets.CUSTOM_FUNCTION, classmethod(self._as_one_node(custom_function_call())))
        for target in targets.OPAQUE_CALLS:
            patches.replace(target, self._as_one_node)
        if with_collectives:
            collectives.install(patches)
        not_a_frame(Tape.__torch_function__, nor_its_calls=True)

    def origin(self, tensor: Tensor) -> Output | None:
        found: Output | None = self._origins.get(tensor)
        return found

    def cut(self) -> None:
        """From now on, earlier results are constants, unless a gradient can flow through them."""
        self._period += 1
        self._constants.clear()
        for tensor in [tensor for tensor in self._origins if not tensor.requires_grad]:
            self._origins[tensor] = None
            self._writers.pop(tensor, None)

    def node_for(self, function: Any, args: Any, kwargs: Any) -> Node:
        """Before the call, which may change its arguments."""
        sources: dict[Tensor, Source] = {}
        after: list[Node] = []

        def stand_in(tensor: Tensor) -> Tensor:
            key = torch.empty(0, device=tensor.device)
            sources[key] = self._source(tensor)
            after.extend(filter(None, [self._writers.get(storage_owner(tensor))]))
            return key

        args, kwargs = map_tensors(stand_in, (args, kwargs))
        if isinstance(generator := kwargs.get("generator"), torch.Generator):
            kwargs["generator"] = generator.clone_state()
        node = Node(
            function, (args, kwargs), sources, after, _line(), self._period, torch.is_grad_enabled()
        )
        node.random, node.handling = RandomState.capture(self.device), self.handling()
        if isinstance(function, nn.Module):
            node.modes = {module: module.training for module in function.modules()}
        return node

    def run(self, node: Node, args: Any, kwargs: Any, call: Callable[[], Any]) -> Any:
        """Make the node's call for the script, and note where its results came from."""
        adds_hooks = not (self.spares_compiled and node.modes and is_compiled(node.function))
        with (
            collecting(node.function, args, kwargs, adds_hooks=adds_hooks) as collect,
            collectives.of_a_call(node.exchanges),
        ):
            results = collect(returned := call())
        if not node.modes and node.random and node.random.is_current(self.device):
            node.random = None
        is_stale = not node.modes and any(
            isinstance(source, Output) and source.node.period < self._period
            for source in node.sources.values()
        )
        for key, tensor in results.items():
            if not self._is_weight(tensor):
                forgotten = is_stale and not tensor.requires_grad  # as a detached state is
                self._origins[tensor] = None if forgotten else Output(node, key)
            if node.modes and tensor.grad_fn is not None:
                tensor.register_hook(partial(self._note_gradient, Output(node, key)))
        if "written" in results and self.origin(results["written"]):
            self._writers[storage_owner(results["written"])] = node
        return returned

    def note_op(self, function: Any, argument: Tensor, result: Tensor) -> None:
        """One that has been made already, and would otherwise leave only a constant."""
        self.run(self.node_for(function, (argument,), {}), (argument,), {}, lambda: result)

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling() or self.ops_left <= 0:
            return function(*args, **kwargs)
        # A deep copy passes all that it has copied so far, which would be searched for each weight.
        is_deep_copy = getattr(function, "__name__", None) == "__deepcopy__"
        if not (self.is_on and self._is_ready()) or is_deep_copy or is_transforming():
            return function(*args, **kwargs)
        self.ops_left -= 1
        returned = self._record(function, args, kwargs)
        if self.provenance:
            self.provenance.follow(function, args, kwargs, returned)
        return returned

    def _record(self, function: Any, args: Any, kwargs: Any) -> Any:
        if not self._matters(function, args, kwargs):
            if getattr(function, "__name__", None) in targets.READERS and self.origin(args[0]):
                self.reads_values = True
            return function(*args, **kwargs)
        node = self.node_for(function, args, kwargs)
        try:
            return self.run(node, args, kwargs, lambda: function(*args, **kwargs))
        except Exception as error:
            self._failure = error, node
            raise

    def node_that_raised(self, error: BaseException) -> Node | None:
        return self._failure[1] if self._failure and self._failure[0] is error else None

    def _as_one_node(self, function: Function) -> Function:
        def recorded(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or not self.is_on or is_transforming():
                return function(*args, **kwargs)
            with self.paused():
                node = self.node_for(function, args, kwargs)
                returned = self.run(node, args, kwargs, lambda: function(*args, **kwargs))
                if self.provenance:
                    self.provenance.follow(function, args, kwargs, returned)
                return returned

        return recorded

    def _note_gradient(self, output: Output, gradient: Tensor) -> None:
        if self.on_gradient:
            self.on_gradient(output, gradient)

    def _matters(self, function: Any, args: Any, kwargs: Any) -> bool:
        attribute = getattr(getattr(function, "__self__", None), "__name__", None)
        is_collective = (getattr(function, "__module__", "") or "").startswith("torch.distributed")
        if attribute in _NOT_COMPUTED or is_collective or _reads_only(function, attribute):
            return False
        tensors = tensors_in([args, kwargs])
        differentiable = torch.is_grad_enabled() and any(t.requires_grad for t in tensors)
        if (target := written_by(function, args, kwargs)) is not None:
            # Without a gradient, writing into some other tensor is storage, as in a replay buffer.
            return not self._is_weight(target) and (differentiable or bool(self.origin(target)))
        return differentiable or any(map(self.origin, tensors))

    def _source(self, tensor: Tensor) -> Source:
        if self._is_weight(tensor):
            return as_stepped(tensor)
        if origin := self.origin(tensor):
            return origin
        version = None if tensor.is_inference() else version_of(tensor)
        known_version, constant = self._constants.get(tensor, (None, None))
        if constant is None or version is None or version != known_version:
            copy = tensor.detach().clone().requires_grad_(tensor.requires_grad)
            constant = Constant(copy, tensor in self._origins, tensor.grad_fn is not None)
            self._constants[tensor] = version, constant
        found: Constant = constant
        return found


def _reads_only(function: Any, attribute: str | None) -> bool:
    """The commonest functions that give no tensor. Recording one would only waste time."""
    name = attribute or getattr(function, "__name__", None)
    is_getter = getattr(function, "__name__", None) != "__set__"
    return is_getter and name in (
        *("shape", "dtype", "device", "ndim", "requires_grad", "is_leaf", "grad_fn", "is_sparse"),
        *("size", "dim", "numel", "item", "tolist", "numpy", "backward", "__len__", "__bool__"),
    )


def _line() -> tuple[str, int] | None:
    frame: FrameType | None = sys._getframe()
    while frame is not None and origin_of(frame.f_code.co_filename) == "machinery":
        frame = frame.f_back
    return (frame.f_code.co_filename, frame.f_lineno) if frame else None
