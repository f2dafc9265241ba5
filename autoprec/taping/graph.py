"""How a script computed a tensor: its calls of models, and the ops between those calls.

A model's call is one node, so a replay runs the real module, in whichever precision is wanted.
The ops between the calls are in fp32 under every recipe, so they can be replayed as they were.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cache
from itertools import count
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from autoprec.taping.collectives import Exchange, collectives
from autoprec.taping.handling import Handling
from autoprec.tensors.batches import map_tensors, tensors_in
from autoprec.tensors.containers import leaves
from autoprec.tensors.random_state import RandomState
from autoprec.torch_compat.dtensors import as_stepped
from autoprec.torch_compat.fsdp import is_its_hook
from autoprec.torch_compat.internals import forward_hooks

Results = dict[object, Tensor]
"""A node's tensors, by keys that are the same in every replay."""

_order = count()


@dataclass(eq=False)
class Constant:
    """A copy of a tensor that no recorded node made, such as a batch."""

    value: Tensor
    is_derived: bool
    """It came from a model all the same, in an earlier step."""
    hides_weights: bool
    """A gradient flows through it, by some way that was not recorded."""


class Output(NamedTuple):
    node: "Node"
    key: object
    """None for all that it returned."""


Source = Constant | Output | Tensor
"""A bare tensor is a weight, which a replay reads as it then is."""


@dataclass(eq=False)
class Node:
    function: Callable[..., Any]
    arguments: tuple[Any, Any]
    """Positional and keyword, with stand-ins for the tensors."""
    sources: dict[Tensor, Source]
    """By stand-in."""
    after: list["Node"]
    """Those that wrote in place to one of its arguments."""
    line: tuple[str, int] | None
    period: int
    with_gradients: bool
    random: RandomState | None = None
    modes: dict[nn.Module, bool] = field(default_factory=dict)
    """For a model's call, whether each of its modules was in training mode."""
    handling: Handling = field(default_factory=Handling)
    exchanges: list[Exchange] = field(default_factory=list)
    order: int = field(default_factory=_order.__next__)

    def run(self, value_of: Callable[[Source], Tensor], device: torch.device) -> Results:
        args, kwargs = map_tensors(lambda t: value_of(self.sources[t]), self.arguments)
        if isinstance(generator := kwargs.get("generator"), torch.Generator):
            kwargs["generator"] = generator.clone_state()
        if self.random:
            self.random.restore(device)
        for module, training in self.modes.items():
            if module.training != training:
                module.training = training
        with (
            collecting(self.function, args, kwargs) as collect,
            collectives.of_a_call(self.exchanges),
        ):
            return collect(_from_line(self.line)(self.function, args, kwargs))


@contextmanager
def collecting(
    function: Any, args: Any, kwargs: Any, *, adds_hooks: bool = True
) -> Iterator[Callable[[Any], Results]]:
    """Around a call. Gives the function that finds its results, from what it returned.

    A model may also hand tensors out through a hook, or leave them in an attribute.
    """
    results: Results = {}
    modules = list(function.modules()) if isinstance(function, nn.Module) else []

    def hooked(module: nn.Module, inputs: Any, output: Any) -> None:
        for index, tensor in enumerate(tensors_in([output, inputs])):
            results[module, "hook", index] = tensor

    def collect(returned: Any) -> Results:
        for module in modules:
            for name, value in vars(module).items():
                if isinstance(value, Tensor) and before.get((module, name)) is not value:
                    results[module, name] = value
        if (target := written_by(function, args, kwargs)) is not None:
            results["written"] = target
        return results | dict(enumerate(tensors_in(returned)))

    before = {(m, n): v for m in modules for n, v in vars(m).items() if isinstance(v, Tensor)}
    with ExitStack() as hooks:
        for module in (module for module in modules if adds_hooks and _is_hooked(module)):
            hooks.enter_context(module.register_forward_hook(hooked))
        yield collect


def _is_hooked(module: nn.Module) -> bool:
    return not all(map(is_its_hook, forward_hooks(module).values()))


def written_by(function: Any, args: Any, kwargs: Any) -> Tensor | None:
    """The tensor that a call changes in place, going by torch's conventions."""
    name, target = getattr(function, "__name__", ""), kwargs.get("out")
    is_augmented = name.startswith("__i") and hasattr(Tensor, f"__{name[3:]}")
    has_suffix = name.endswith("_") and not name.endswith("__")
    if is_augmented or has_suffix or name in ("__setitem__", "__set__"):
        target = next(iter((*args, *kwargs.values())), None)
    return target if isinstance(target, Tensor) else None


def nodes_behind(outputs: Iterable[Output]) -> list[Node]:
    """In the order in which they ran."""
    found, unvisited = set[Node](), [output.node for output in outputs]
    while unvisited:
        if (node := unvisited.pop()) not in found:
            found.add(node)
            unvisited += node.after
            unvisited += [s.node for s in node.sources.values() if isinstance(s, Output)]
    return sorted(found, key=lambda node: node.order)


def as_one_loss(tensors: Any, weights: Any) -> Tensor | None:
    """The scalar whose gradient `backward` is asked for. None if torch is going to raise."""
    outputs = list(leaves(tensors))
    if weights is None and len(outputs) == 1 and isinstance(only := outputs[0], Tensor):
        return only if only.requires_grad and only.numel() == 1 else None
    factors = [None] * len(outputs) if weights is None else list(leaves(weights))
    if not all(isinstance(output, Tensor) and output.requires_grad for output in outputs):
        return None
    if any(f is None and t.numel() != 1 for t, f in zip(outputs, factors, strict=False)):
        return None
    with torch.enable_grad():
        terms = [t if f is None else (t * f).sum() for t, f in zip(outputs, factors, strict=True)]
        total: Tensor = sum(terms[1:], terms[0])
    return total


def leaves_of(loss: Tensor) -> set[Tensor]:
    """The tensors that get a gradient from it."""
    nodes, unvisited = set(), [loss.grad_fn]
    while unvisited:
        if (node := unvisited.pop()) is not None and node not in nodes:
            nodes.add(node)
            unvisited += [parent for parent, _ in node.next_functions]
    return {as_stepped(node.variable) for node in nodes if hasattr(node, "variable")}


@cache
def _from_line(line: tuple[str, int] | None) -> Callable[..., Any]:
    """Calls a function from the script's own line, so that findings and tracebacks name it."""
    call = lambda function, args, kwargs: function(*args, **kwargs)  # noqa: E731 - one line long
    if line is None:
        return call
    code = call.__code__.replace(co_filename=line[0], co_firstlineno=line[1])
    return FunctionType(code, {"__builtins__": __builtins__})
