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
from autoprec.torch_compat.internals import is_captured_or_traced
from autoprec.torch_compat.patching import Function

Place = tuple[int, int] | None
"""Of the script's call: its code's identity, and its instruction."""

_FORM, _IS_NESTED = attrgetter("shape", "device"), attrgetter("is_nested")


class _Known(NamedTuple):
    module: weakref.ref[nn.Module]
    training: bool
    forms: list[object]
    how: Handling


class Routine:
    def __init__(self, run: RealRun, healer: Healer, checked: CheckedCalls) -> None:
        self._run, self._healer, self._checked = run, healer, checked
        self._calls: dict[tuple[int, Place], _Known] = {}
        self._optimizer: Callable[[], Optimizer | None] | None = None
        """The only one, while the routine is on."""

    def forget(self) -> None:
        self._calls, self._optimizer = {}, None

    def note_call(self, module: nn.Module, tensors: list[Tensor], how: Handling) -> None:
        """One that the hooks have reduced."""
        is_listed = how.call in self._run.calls  # any other is reduced only this once
        if is_listed and torch.is_grad_enabled() and not any(map(_IS_NESTED, tensors)):
            known = _Known(weakref.ref(module), module.training, list(map(_FORM, tensors)), how)
            self._calls[id(module), _place()] = known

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
            known = self._optimizer and healer.is_quiet and self._calls.get((id(module), _place()))
            if not (known and known.module() is module and known.training == module.training):
                return hooked(module, args, kwargs)
            tensors = tensors_in((args, kwargs) if kwargs else args)
            if (
                any(map(_IS_NESTED, tensors))
                or list(map(_FORM, tensors)) != known.forms
                or not (torch.is_grad_enabled() and run.is_between_calls)
                or run.own.autocast.protects
                or is_captured_or_traced()
            ):
                return hooked(module, args, kwargs)
            assert known.how.call
            run.calls.note_batch(known.how.call, [*args, *kwargs.values()])
            returned = self._checked.call(module, args, kwargs, known.how, tensors)
            if run.may_leak:
                run.leaks.after_reduced_call(run.models)
                self._optimizer = None if run.leaks.is_entered else self._optimizer
            return returned

        return call

    def before_backward(self, stock: Function, hooked: Function) -> Function:
        run, healer = self._run, self._healer

        @never_compiled
        def backward(tensors: Any, grad_tensors: Any = None, *args: Any, **kwargs: Any) -> None:
            is_one = type(tensors) is Tensor and not tensors.ndim and tensors.dtype == torch.float32
            is_on = self._optimizer and healer.is_quiet and run.is_between_calls
            if not (is_on and is_one and tensors.requires_grad and grad_tensors is None):
                hooked(tensors, grad_tensors, *args, **kwargs)
                return

            def differentiate(factor: float) -> None:  # as its gradient, the scale takes no op
                run.differentiate(stock, tensors, torch.full_like(tensors, factor), *args, **kwargs)

            run.hand_over_calls()
            run.precision.backward_from(_place(), tensors, differentiate)

        return backward

    def before_step(self, stock: Function, hooked: Function) -> Function:
        run, healer = self._run, self._healer

        @wraps(stock)
        @never_compiled
        def step(optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> Any:
            is_known = self._optimizer and self._optimizer() is optimizer and not (args or kwargs)
            if not (is_known and healer.is_quiet and run.is_between_calls):
                return hooked(optimizer, *args, **kwargs)
            if (loss := run.precision.loss_of_a_clean_step()) is None:
                return hooked(optimizer)
            run.is_stepping = True
            try:
                result = run.precision.update_cleanly(optimizer, partial(stock, optimizer))
            finally:
                run.is_stepping = False
            healer.hear_of_a_clean_step(loss, optimizer)
            run.after_update()
            return result

        return step


def _place() -> Place:
    frame: FrameType | None = sys._getframe(2)
    while frame and not is_user_file(frame.f_code.co_filename):
        frame = frame.f_back
    return (id(frame.f_code), frame.f_lasti) if frame else None
