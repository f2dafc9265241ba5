"""Which calls each of a script's tensors has come from, even by way of a rollout buffer."""

import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from autoprec.recipes.calls import Call
from autoprec.taping.graph import written_by
from autoprec.tensors.containers import leaves
from autoprec.torch_compat.internals import has_storage, without_function_modes

DRAWN = "drawn"
"""Stands for a random draw from a model's result, such as an action."""
Sources = frozenset[Call | str]

_DRAWS = ("multinomial", "bernoulli", "normal")


class Provenance:
    """By memory, so that views and detached tensors need no following. NumPy breaks the trail."""

    def __init__(self) -> None:
        self._sources: Any = weakref.WeakKeyDictionary()

    def of(self, values: Iterable[Any]) -> Sources:
        return frozenset().union(*(self._sources.get(memory, ()) for memory in _memory_of(values)))

    def add(self, values: Iterable[Any], sources: Sources) -> None:
        for memory in _memory_of(values):
            self._sources[memory] = self._sources.get(memory, frozenset()) | sources

    def follow(self, function: Any, args: Any, kwargs: Any, returned: Any) -> None:
        """After an op."""
        if sources := self.of(leaves([args, [*kwargs.values()]])):
            is_draw = getattr(function, "__name__", None) in _DRAWS
            results = leaves([returned, written_by(function, args, kwargs)])
            self.add(results, sources | {DRAWN} if is_draw else sources)


def _memory_of(values: Iterable[Any]) -> list[Any]:
    with without_function_modes():
        tensors = (value for value in values if isinstance(value, Tensor))
        return [
            tensor.untyped_storage()
            for tensor in tensors
            if has_storage(tensor) and not isinstance(tensor, torch.nn.Parameter)
        ]
