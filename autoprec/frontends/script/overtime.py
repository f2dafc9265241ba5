"""Bringing a script to an evaluation once a trial has its steps, at a bounded cost."""

import dis
import sys
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType
from typing import Any

from autoprec.core.user_code import is_user_file
from autoprec.frontends.script.discovery import live_instances
from autoprec.frontends.script.frameworks import LIGHTNING_PACKAGES
from autoprec.torch_compat import targets
from autoprec.torch_compat.patching import Function, Patches
from autoprec.verdict.limits import LIMITS

# Each may start a DataLoader's workers anew.
_MOST_EPOCHS_CUT = 100


@dataclass
class _Loop:
    """Over one DataLoader."""

    first_step: int
    passes: int
    idle_batches: int = 0


class Overtime:
    """A framework is asked to evaluate. In a plain loop, the epoch is ended early.

    If that brings no metric, the script may count steps to its evaluation, so it goes on as usual
    for a while. It may instead count epochs, or evaluate last, so then every epoch is cut short.
    """

    def __init__(self, progress: Callable[[], tuple[int, int]], val_batches: int) -> None:
        """`progress` gives the steps and the backward passes so far."""
        self.began: int | None = None
        self.has_intervened = self.has_cut_evaluation = False
        self.most_batches = LIMITS.longest_soak * val_batches
        self._progress = progress
        self._loops: Any = weakref.WeakKeyDictionary()
        self._trainers: list[Any] = []
        self._epochs_cut = 0

    @property
    def framework_evaluates(self) -> bool:
        return any(map(_can_evaluate, self._trainers))

    def install(self, patches: Patches) -> None:
        patches.wrap(targets.LOADER_NEXT, self._cutting)

    def begin(self, *, may_end_training: bool) -> None:
        self.began, self._trainers = self._progress()[0], _trainers()
        for trainer in filter(_can_evaluate, self._trainers):
            self.has_intervened = True
            if hasattr(trainer, "control"):
                trainer.control.should_evaluate = True
            else:
                trainer.check_val_every_n_epoch, trainer.val_check_batch = None, 1
        if may_end_training and not self.framework_evaluates:
            self.end_training()

    def end_training(self) -> None:
        """A framework's, for a metric that the script reports after it."""
        for trainer in self._trainers:
            self.has_intervened = True
            if hasattr(trainer, "control"):
                trainer.control.should_training_stop = True
            else:
                trainer.should_stop = True

    def _cutting(self, stock: Function) -> Function:
        def __next__(iterator: Any) -> Any:
            steps, passes = self._progress()
            loop = self._loops.setdefault(iterator, _Loop(steps, passes))
            loop.idle_batches = loop.idle_batches + 1 if loop.passes == passes else 0
            loop.passes = passes
            if self.began is not None and _may_stop(sys._getframe(1)) and self._ends(loop, steps):
                self.has_intervened = True
                raise StopIteration
            return stock(iterator)

        return __next__

    def _ends(self, loop: _Loop, steps: int) -> bool:
        assert self.began is not None
        if loop.idle_batches > self.most_batches:
            self.has_cut_evaluation = True
            return True
        is_due = loop.first_step < self.began or 2 * steps > LIMITS.longest_soak * self.began
        has_trained = steps > loop.first_step and not loop.idle_batches
        if self._trainers or not (is_due and has_trained) or self._epochs_cut >= _MOST_EPOCHS_CUT:
            return False
        self._epochs_cut += 1
        return True


def _may_stop(caller: FrameType) -> bool:
    """A bare `next(batches)` in the script might not expect the end."""
    operation = dis.opname[caller.f_code.co_code[caller.f_lasti]]
    return not (operation.startswith("CALL") and is_user_file(caller.f_code.co_filename))


def _trainers() -> list[Any]:
    modules = ["transformers.trainer", *(f"{name}.trainer.trainer" for name in LIGHTNING_PACKAGES)]
    kinds = [sys.modules[name].Trainer for name in modules if name in sys.modules]
    found = (trainer for kind in kinds for trainer in live_instances(kind))
    return [t for t in found if getattr(t, "is_in_train", False) or getattr(t, "training", False)]


def _can_evaluate(trainer: Any) -> bool:
    if hasattr(trainer, "control"):
        return trainer.eval_dataset is not None
    return bool(trainer.enable_validation)
