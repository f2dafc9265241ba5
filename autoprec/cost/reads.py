"""Noticing when Python code reads what a model has computed, and whether it branches on that."""

import sys
import traceback
from collections.abc import Callable, Iterator
from functools import partial, wraps
from types import FrameType
from typing import Any, NamedTuple

from torch import Tensor, nn

from autoprec.core.user_code import calling_line, origin_of, source_line
from autoprec.torch_compat import targets
from autoprec.torch_compat.patching import Function, Patches

# These read values to validate arguments or to initialise, which changes no step's work.
_ONLY_CHECK = ("torch.distributions", "torch.optim", "torch.nn.init")
_DECISIONS = ("bool", "int", "floor", "ceil", "round", "lt", "le", "gt", "ge", "eq", "ne")
_ARITHMETIC = (
    *("neg", "abs", "add", "radd", "sub", "rsub"),
    *("mul", "rmul", "truediv", "rtruediv", "pow"),
)


class Branch(NamedTuple):
    line: str
    on_placeholder: bool


class Reads:
    def __init__(
        self, is_from_model: Callable[[Tensor], bool], is_placeholder: Callable[[Tensor], bool]
    ) -> None:
        self.branches: list[Branch] = []
        self.of_a_placeholder: str | None = None
        """The latest line that read one, if only to log it."""
        self.follows_numbers = False
        """Not while a script runs by itself, which may hand them to YAML or a database."""
        self._is_from_model, self._is_placeholder = is_from_model, is_placeholder

    def note_branch(self, *tensors: Tensor) -> None:
        """What runs next depends on these tensors' values."""
        self._branch(
            any(map(self._is_from_model, tensors)), any(map(self._is_placeholder, tensors))
        )

    def watch(self, patches: Patches) -> None:
        for name, target in targets.READERS.items():
            patches.replace(target, partial(self._watched, name))

    def _watched(self, name: str, stock: Function) -> Function:
        @wraps(stock)
        def read(tensor: Tensor, /, *args: Any, **kwargs: Any) -> Any:
            value = stock(tensor, *args, **kwargs)
            if name == "__bool__" or isinstance(value, bool):
                self.note_branch(tensor)
            elif self._is_from_model(tensor):
                return self._read_from_model(tensor, name, value)
            return value

        return read

    def _read_from_model(self, tensor: Tensor, name: str, value: Any) -> Any:
        is_placeholder = self._is_placeholder(tensor)
        if is_placeholder:
            self.of_a_placeholder = calling_line() or self.of_a_placeholder
        # Inside a model a whole number is a size or a choice. Outside, it is a count to log.
        is_whole = not tensor.is_floating_point() or name == "__int__"
        if name == "__index__" or (is_whole and is_within_module("forward")):
            self._branch(True, is_placeholder)
        elif name == "item" and type(value) is float and self.follows_numbers:
            return _Number(value, partial(self._branch, True, is_placeholder))
        return value

    def _branch(self, from_model: bool, on_placeholder: bool) -> None:
        for frame in _frames():
            origin, module = (
                origin_of(frame.f_code.co_filename),
                frame.f_globals.get("__name__", ""),
            )
            is_own = module.startswith("autoprec.") and not module.startswith(__package__)
            # A library looks at the batch to choose a mask, which is not worth a word.
            is_routine = not from_model and (origin == "library" or module.startswith("torch.nn"))
            if is_own or is_routine or module.startswith(_ONLY_CHECK):
                return
            if origin != "machinery":
                line = source_line(frame.f_code.co_filename, frame.f_lineno)
                self.branches.append(Branch(line, on_placeholder))
                self.of_a_placeholder = line if on_placeholder else self.of_a_placeholder
                return


def _frames() -> Iterator[FrameType]:
    return (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))


def is_within_module(method: str) -> bool:
    """Whether a module's method of this name is on the stack."""
    named = (frame for frame in _frames() if frame.f_code.co_name == method)
    owners = (frame.f_locals.get(name) for frame in named for name in frame.f_code.co_varnames[:1])
    return any(isinstance(owner, nn.Module) for owner in owners)


class _Number(float):
    """From `item()`. It may only be logged, so it is a branch once it is compared or rounded."""

    on_decision: Callable[[], None]

    def __new__(cls, value: float, on_decision: Callable[[], None]) -> "_Number":
        number = super().__new__(cls, value)
        number.on_decision = on_decision
        return number

    def __reduce__(self) -> tuple[type, tuple[float]]:
        return float, (float(self),)


def _following(name: str) -> Callable[..., Any]:
    def method(number: _Number, *args: Any) -> Any:
        result = getattr(float, f"__{name}__")(number, *args)
        if name in _DECISIONS and not (name == "round" and args):
            number.on_decision()
        return _Number(result, number.on_decision) if type(result) is float else result

    return method


for _name in (*_DECISIONS, *_ARITHMETIC):
    setattr(_Number, f"__{_name}__", _following(_name))
