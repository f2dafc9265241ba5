"""A short cut through the hooks, for the steps of a real run in which nothing new happens.

A GPU's step is often bound by Python, and most of what the hooks do is to decide what a call is.
Here the last decision is used again. It keeps no state of a step, so the hooks can take over at any
point in one.
"""

import sys
import weakref
from collections.abc import Callable
from functools import partial, wraps
from operator import attrgetter
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from autoprec.core.user_code import is_user_file
from autoprec.frontends.script.checked_calls import CheckedCalls
from autoprec.frontends.script.real_run import RealRun
from autoprec.healing.healer import Healer
from autoprec.step import ranks
from autoprec.taping.handling import Handling
from autoprec.tensors.batches import tensors_in
from autoprec.torch_compat.compiler import never_compiled
from autoprec.torch_compat.internals import (
    backward_times,
    is_captured_or_traced,
    is_plain_backward,
    is_step_watched,
)
from autoprec.torch_compat.patching import Function

Place = tuple[int, int] | None
"""Of the script's call: its code's identity, and its instruction."""

_SHAPE, _DEVICE, _IS_NESTED = map(attrgetter, ("shape", "device", "is_nested"))
_OWN_FRAMES = 3  # at least, between the script's call and the search for its place


class _Known(NamedTuple):
    module: weakref.ref[nn.Module]
    training: bool
    shapes: list[torch.Size]
    devices: list[torch.device]
    how: Handling


class Routine:
    def __init__(self, run: RealRun, healer: Healer, checked: CheckedCalls) -> None:
        self._run, self._healer, self._checked = run, healer, checked
        self._calls: dict[int, dict[Place, _Known]] = {}
        self._optimizer: Callable[[], Optimizer | None] | None = None
        """The only one, while the routine is on."""

    def forget(self) -> None:
        self._calls, self._optimizer = {}, None

    def note_call(self, module: nn.Module, tensors: list[Tensor], how: Handling) -> None:
        """One that the hooks have reduced."""
        is_listed = how.call in self._run.calls  # any other is reduced only this once
        if is_listed and torch.is_grad_enabled() and not any(map(_IS_NESTED, tensors)):
            shapes, devices = list(map(_SHAPE, tensors)), list(map(_DEVICE, tensors))
            known = _Known(weakref.ref(module), module.training, shapes, devices, how)
            self._calls.setdefault(id(module), {})[_place()] = known

    def note_step(self, optimizer: Optimizer) -> None:
        """One that the hooks have made."""
        run = self._run
        is_simple = run.precision.guard and run.models.optimizers == [optimizer]
        is_watched = run.weight_reads.is_entered or run.leaks.is_entered
        # Ranks do not all leave the routine at the same step, and must make the same collectives.
        is_spread = run.models.has_replicas or ranks.is_distributed()
        is_on = is_simple and not (is_watched or is_spread or run.calls.are_left_alone)
        self._optimizer = weakref.ref(optimizer) if is_on else None

    def before_call(self, hooked: Function) -> Function:
        run, healer = self._run, self._healer

        def call(module: nn.Module, args: Any, kwargs: Any) -> Any:
            is_on = self._optimizer and healer.is_quiet
            places = self._calls.get(id(module)) if is_on else None
            known = places and places.get(_place())
            if not (known and known.module() is module and known.training == module.training):
                return hooked(module, args, kwargs)
            tensors = tensors_in((args, kwargs) if kwargs else args)
            if (
                not (torch.is_grad_enabled() and run.is_between_calls)
                or any(map(_IS_NESTED, tensors))
                or list(map(_DEVICE, tensors)) != known.devices
                or run.own.autocast.protects
                or is_captured_or_traced()
            ):
                return hooked(module, args, kwargs)
            assert known.how.call
            if healer.signs.is_glancing or list(map(_SHAPE, tensors)) != known.shapes:
                healer.note_batch(known.how.call, tensors)
                if not healer.is_quiet:
                    return hooked(module, args, kwargs)
            run.calls.note_batch(known.how.call, [*args, *kwargs.values()])
            returned = self._checked.call(module, args, kwargs, known.how, tensors)
            if run.may_leak:
                run.leaks.after_reduced_call(run.models)
                self._optimizer = None if run.leaks.is_entered else self._optimizer
            return returned

        return call

    def before_backward(self, hooked: Function) -> Function:
        run, healer = self._run, self._healer

        @never_compiled
        def backward(tensors: Any, *args: Any, **kwargs: Any) -> None:
            is_on = self._optimizer and healer.is_quiet and run.is_between_calls
            if is_on and is_plain_backward(tensors, args, kwargs):
                run.hand_over_calls()
                times = partial(run.differentiate, backward_times, tensors)
                run.precision.backward_from(_place(), tensors, times)
            else:
                hooked(tensors, *args, **kwargs)

        return backward

    def before_step(self, stock: Function, hooked: Function) -> Function:
        run, healer, bare = self._run, self._healer, vars(stock)["__wrapped__"]

        @wraps(stock)
        @never_compiled
        def step(optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> Any:
            is_known = self._optimizer and self._optimizer() is optimizer and not (args or kwargs)
            if not (is_known and healer.is_quiet and run.is_between_calls):
                return hooked(optimizer, *args, **kwargs)
            if (loss := run.precision.loss_of_a_clean_step()) is None:
                return hooked(optimizer)
            healer.signs.glance_at(run.precision.updater.gradients)
            update = partial(stock if is_step_watched(optimizer) else bare, optimizer)
            run.is_stepping = True
            try:
                result = run.precision.update_cleanly(optimizer, update)
            finally:
                run.is_stepping = False
            healer.hear_of_a_clean_step(loss, optimizer)
            run.after_update()
            return result

        return step


def _place() -> Place:
    frame: FrameType | None = sys._getframe(_OWN_FRAMES)
    while frame and not is_user_file(frame.f_code.co_filename):
        frame = frame.f_back
    return (id(frame.f_code), frame.f_lasti) if frame else None
