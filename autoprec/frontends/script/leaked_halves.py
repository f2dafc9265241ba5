"""Half-precision values that leave a model by a hook or an attribute, and not as its result.

A script that has no half precision of its own cannot be ready for them.
"""

import weakref
from typing import Any

import torch
from torch import Tensor, nn

from autoprec.core.user_code import origin_of_function
from autoprec.frontends.script.weight_reads import computes
from autoprec.taping.graph import written_by
from autoprec.tensors.containers import leaves, map_leaves
from autoprec.torch_compat.compiler import not_a_frame
from autoprec.torch_compat.internals import (
    OF_EVERY_MODULE,
    PausableMode,
    forward_hooks,
    forward_pre_hooks,
    next_hook_number,
)

_FIRST_CALLS, _SEARCH_EVERY = 3, 100
_LONGEST_CONTAINER = 64


class LeakedHalves(PausableMode):
    """State that a module keeps is widened. The script computes on any other leak in fp32."""

    def __init__(self) -> None:
        super().__init__()
        self.is_on = self.is_entered = self._is_hooked = False
        self._calls, self._hooks_seen, self._may_hold_halves = 0, -1, False
        self._places = weakref.WeakKeyDictionary[nn.Module, set[str]]()
        self._deliberate = weakref.WeakKeyDictionary[nn.Module, set[str]]()
        self._own: Any = weakref.WeakSet()
        """The memory of half tensors that the script has made itself."""

    def note_model(self, model: nn.Module) -> None:
        """Before its first reduced call."""
        for module in model.modules():
            self._deliberate.setdefault(module, _holding_halves(module))
        self._calls = 0

    def after_reduced_call(self, model: nn.Module) -> None:
        self._calls, self._may_hold_halves = self._calls + 1, True
        is_due = self._calls <= _FIRST_CALLS or self._calls % _SEARCH_EVERY == 0
        if is_due or (not self.is_entered and self._hooks_seen != next_hook_number()):
            self._search(model)
            if (self._is_hooked or self._places) and not self.is_entered:
                not_a_frame(LeakedHalves.__torch_function__, nor_its_calls=True)
                self.is_on = self.is_entered = True
                self.__enter__()  # type: ignore[no-untyped-call]
        if self.is_entered and self._places:
            # A copy of a result that takes a gradient would be outside the graph.
            self._widen(with_gradients=False)

    def before_other_call(self, model: nn.Module) -> None:
        """Such as an evaluation, which meets the state that training has left."""
        if self._may_hold_halves:
            self._may_hold_halves = False
            self._search(model)
            self._widen(with_gradients=True)

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling() or not self.is_on:
            return function(*args, **kwargs)
        leaked = [value for value in leaves([args, [*kwargs.values()]]) if self._is_leaked(value)]
        if (
            leaked
            and computes(function)
            and not self._is_leaked(written_by(function, args, kwargs))
        ):
            args, kwargs = map_leaves(
                lambda v: v.float() if self._is_leaked(v) else v, (tuple(args), kwargs)
            )
        result = function(*args, **kwargs)
        if not leaked and _is_half(result):
            self._own.add(result.untyped_storage())
        return result

    def _is_leaked(self, value: Any) -> bool:
        return _is_half(value) and value.untyped_storage() not in self._own

    def _search(self, model: nn.Module) -> None:
        self._hooks_seen = next_hook_number()
        for module in model.modules():
            names = _holding_halves(module)
            if names and (names := names - self._deliberate.get(module, set())):
                self._places.setdefault(module, set()).update(names)
            for hooks in filter(None, (forward_hooks(module), forward_pre_hooks(module))):
                self._is_hooked |= "user" in map(origin_of_function, hooks.values())

    def _widen(self, *, with_gradients: bool) -> None:
        def widened(value: Any) -> Any:
            is_wanted = _is_half(value) and (with_gradients or not value.requires_grad)
            return value.float() if is_wanted else value

        with self.paused():
            for module, names in self._places.items():
                for name in names & vars(module).keys():
                    value = vars(module)[name]
                    if not isinstance(value, list | dict):  # the script may hold the very object
                        vars(module)[name] = map_leaves(widened, value)


def _is_half(value: Any) -> bool:
    is_dense = type(value) is Tensor and value.layout == torch.strided
    return is_dense and value.dtype in (torch.float16, torch.bfloat16)


def _holding_halves(module: nn.Module) -> set[str]:
    if type(module).__module__.startswith("torch."):  # an RNN's list of its weights is no state
        return set()
    attributes = vars(module)
    return {name for name in attributes.keys() - OF_EVERY_MODULE if _holds_a_half(attributes[name])}


def _holds_a_half(value: Any) -> bool:
    if isinstance(value, list | tuple | dict):
        return len(value) <= _LONGEST_CONTAINER and any(map(_is_half, leaves(value)))
    return _is_half(value)
