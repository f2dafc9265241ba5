"""Which of a script's calls run under the recipe: those of a kind that was compared with fp32."""

import hashlib
import linecache
import sys
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache
from types import FrameType
from typing import Any

import torch
from torch import nn

from autoprec.core.user_code import calling_line, is_user_file
from autoprec.frontends.script.discovery import kind_of, unwrapped
from autoprec.frontends.script.models import Models
from autoprec.recipes.calls import Call
from autoprec.tensors.batches import tensors_in
from autoprec.torch_compat.internals import is_in_a_custom_function

_OWN_FRAMES = 5  # at least, between the script's call and the search for its line


@dataclass
class _Batch:
    tensors: list[weakref.ref[torch.Tensor]]
    update: int
    is_batch: bool


class Calls:
    """The script may have been edited since the trials, and a recipe may come with no list.

    So within a trial's length of its start, a call also counts if `backward` reaches it.
    """

    def __init__(self, models: Models, compared: Iterable[Call] | None, trial_steps: int) -> None:
        self.on_uncompared: Callable[[Call, str | None], None] = lambda call, line: None
        """Told of each call that trains and is left alone, and of its line."""
        self.are_left_alone = False
        """All of them: the run has fallen back to the script as written."""
        self.updates = 0
        self._models, self._trial_steps = models, trial_steps
        self._compared = set(compared or ())
        self._roles = None if compared is None else {_role(call) for call in self._compared}
        self._told: set[Call] = set()
        self._names: weakref.WeakKeyDictionary[nn.Module, str] = weakref.WeakKeyDictionary()
        self._batches: dict[str, _Batch] = {}
        self._kinds: dict[str, object] = {}

    @property
    def modules(self) -> set[str]:
        return {call.module for call in self._compared}

    def __contains__(self, call: object) -> bool:
        return call in self._compared

    def add(self, call: Call) -> None:
        self._compared.add(call)

    def identify(self, module: nn.Module) -> Call:
        """The call that the script is making now."""
        gradients = torch.is_grad_enabled() or is_in_a_custom_function()
        name = self._name_of(unwrapped(module))
        if gradients:
            return _call(name, module.training, True, _user_lines(most=1))
        # A rollout and an evaluation may differ only further up, or in the mode of another model.
        trains = all(model.training for model in self._models.trained)
        return _call(name, module.training, False, _user_lines(), trains)

    def is_compared(self, call: Call, arguments: list[Any]) -> bool:
        if self.are_left_alone:
            return False
        is_listed = call in self._compared
        if call.gradients and call.training:
            is_listed |= self._repeats_a_batch(call, arguments, is_listed=is_listed)
        # The first step cannot wait to be sure: it might not fit in fp32.
        return is_listed or (not self.updates and self._may_be_edited(call))

    def note_batch(self, call: Call, arguments: list[Any]) -> None:
        """Of a call that is known to be compared."""
        if call.training:
            self._repeats_a_batch(call, arguments, is_listed=True)

    def watch(self, call: Call, returned: Any) -> None:
        """See whether `backward` reaches a call that is not on the list."""
        if (
            not call.gradients
            or call in self._compared
            or call in self._told
            or self.are_left_alone
        ):
            return
        line = calling_line()

        def reached(gradient: torch.Tensor) -> None:
            if self.updates < self._trial_steps and self._may_be_edited(call):
                self._compared.add(call)
            elif call not in self._told and call.training:
                self._told.add(call)
                self.on_uncompared(call, line)

        for tensor in tensors_in(returned):
            if tensor.grad_fn is not None:
                tensor.register_hook(reached)

    def _repeats_a_batch(self, call: Call, arguments: list[Any], *, is_listed: bool) -> bool:
        """From another line, the latest training call on its very batch is still that call.

        Data that comes again at each step is no batch: an evaluation could use it too.
        """
        tensors = [value for value in arguments if isinstance(value, torch.Tensor)]
        latest = self._batches.get(call.module)
        held = map(weakref.ref.__call__, latest.tensors if latest else ())
        is_same = list(map(id, held)) == list(map(id, tensors))
        if latest and is_same:
            latest.is_batch &= not is_listed or latest.update == self.updates
        elif is_listed:
            references = list(map(weakref.ref, tensors))
            self._batches[call.module] = _Batch(references, self.updates, is_batch=bool(latest))
        return bool(tensors and latest and is_same and latest.is_batch)

    def _may_be_edited(self, call: Call) -> bool:
        return call.gradients and (self._roles is None or _role(call) in self._roles)

    def _name_of(self, module: nn.Module) -> str:
        """Names shift as models come and go, so a module keeps its first."""
        if (name := self._names.get(module)) is None:
            name = self._models.name_of(module)
            if self._kinds.setdefault(name, kind_of(module)) != kind_of(module):
                name = f"{name}({type(module).__name__})"  # another model, in a vacant name
            self._names[module] = name
        return name


def _role(call: Call) -> tuple[str, bool, bool]:
    return call.module, call.training, call.gradients


def _user_lines(most: int | None = None) -> tuple[tuple[str, int], ...]:
    lines: list[tuple[str, int]] = []
    frame: FrameType | None = sys._getframe(_OWN_FRAMES)
    while frame is not None and len(lines) != most:
        if is_user_file(file := frame.f_code.co_filename):
            lines.append((file, frame.f_lineno))
        frame = frame.f_back
    return tuple(lines)


@cache
def _call(
    module: str,
    training: bool,
    gradients: bool,
    lines: tuple[tuple[str, int], ...],
    *circumstances: bool,
) -> Call:
    places = dict.fromkeys(_place(*line) for line in lines)  # torch.compile repeats frames
    digest = hashlib.sha256(repr([*places, *circumstances]).encode()).hexdigest()[:8]
    return Call(module=module, training=training, gradients=gradients, line=digest)


@cache
def _place(file: str, number: int) -> tuple[str, int]:
    """The line's code, and how often that has come before in its file."""
    lines = [line.partition("#")[0].split() for line in linecache.getlines(file)[:number]]
    return ("".join(lines[-1]), lines.count(lines[-1])) if lines else ("", number)
