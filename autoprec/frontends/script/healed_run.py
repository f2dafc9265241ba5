"""`autoprec run` with its guard on: a real run that is audited, and repaired as it goes."""

import atexit
import os
import shlex
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from autoprec.core.errors import AutoprecError
from autoprec.core.files import shown
from autoprec.frontends.script.checked_calls import CheckedCalls
from autoprec.frontends.script.hooks import Backward
from autoprec.frontends.script.real_run import RealRun
from autoprec.frontends.script.replayed_pass import ScriptStep, set_aside
from autoprec.frontends.script.routine import Routine
from autoprec.healing.healer import Healer
from autoprec.healing.telling import tell
from autoprec.jobs.environment import RUN
from autoprec.jobs.repairs import save_repairs
from autoprec.jobs.run_settings import RunSettings
from autoprec.recipes.calls import Call
from autoprec.recipes.recipe import Recipe
from autoprec.step import ranks
from autoprec.step.rounds import rounds
from autoprec.taping.graph import Output
from autoprec.taping.handling import Handling
from autoprec.taping.tape import Tape
from autoprec.tensors.batches import tensors_in
from autoprec.torch_compat.internals import is_jit_tracing, is_transforming
from autoprec.torch_compat.patching import Function, Patches
from autoprec.trials.replayable import StepKind
from autoprec.trials.taped_step import frozen_weights


def start() -> None:
    settings = RunSettings.model_validate_json(os.environ[RUN])
    run = HealedRun(settings) if settings.guard else RealRun(settings)
    run.install()
    atexit.register(at_exit, run)


class HealedRun(RealRun):
    """Implements the healer's `Loop`."""

    def __init__(self, settings: RunSettings) -> None:
        super().__init__(settings)
        self.is_tested = settings.baseline is not None
        self.healer = Healer(self, rewinds=settings.rewind)
        self.calls.on_uncompared = self._try_next_time
        self._checked = CheckedCalls(self, self, self.healer)
        self._routine = Routine(self, self.healer, self._checked)
        self._ever_reduced: set[int] = set()
        self._has_saved = False

    def call(self, module: nn.Module, args: Any, kwargs: Any, how: Handling) -> Any:
        healer, call = self.healer, how.call
        if healer.recording and not healer.is_auditing:
            healer.stop_recording()
        if call is None or not healer.is_auditing or is_jit_tracing() or is_transforming():
            return super().call(module, args, kwargs, how)
        if how.left_alone:
            run = partial(super().call, module, args, kwargs, how)
        else:
            tensors = tensors_in((args, kwargs) if kwargs else args)
            healer.note_batch(call, tensors)
            healer.start_recording()
            self._routine.note_call(module, tensors, how)
            run = partial(self._checked.call, module, args, kwargs, how, tensors)
        return healer.recording.call(module, args, kwargs, how, run) if healer.recording else run()

    def backward(self, loss: Tensor, backward: Backward) -> None:
        if not self.sharding.needs_meetings:
            return self._audited_backward(loss, backward)
        with rounds.meeting():
            return self._audited_backward(loss, backward)

    def _audited_backward(self, loss: Tensor, backward: Backward) -> None:
        healer = self.healer
        if not (healer.recording and self.precision.guard and self.models.has_optimizer):
            return super().backward(loss, backward)
        self._checked.reads_results |= healer.recording.tape.reads_values
        healer.backward(loss, partial(super().backward, loss, backward))
        if healer.recording:
            healer.recording.tape.reads_values = False
        return None

    def step(self, optimizer: Optimizer, update: Callable[[], Any]) -> None:
        with self.healer.updating(optimizer):
            super().step(optimizer, update)
        self._routine.note_step(optimizer)
        if self.healer.recording:  # what it has read since the pass, it has read too late
            self.healer.recording.tape.reads_values = False

    def install_recipe(self) -> None:
        self._routine.forget()
        recording = self.healer.recording
        with recording.tape.paused() if recording else nullcontext():
            super().install_recipe()
        if recording:
            recording.tape.device = self.precision.layout.device
        reduced = set(map(id, self.models.reduced_weights()))
        if not reduced <= self._ever_reduced:
            self._ever_reduced |= reduced
            self.healer.ask()

    def give_up(self, reason: str) -> None:
        self.healer.is_auditing = False
        self._routine.forget()
        super().give_up(reason)

    def fall_back(self) -> None:
        self.healer.is_auditing = False
        self._routine.forget()
        super().fall_back()

    def new_tape(self, patches: Patches | None = None) -> Tape:
        tape = Tape(self.models.is_weight, lambda: True)
        tape.device = self.precision.layout.device
        return tape

    def replayable(self, kind: StepKind, outputs: list[Output], is_loss: bool) -> ScriptStep:
        frozen = frozen_weights(self.models)
        return ScriptStep(self.precision, kind, outputs, is_loss, frozen=frozen, hooks=self)

    def aside(self) -> AbstractContextManager[None]:
        return set_aside(self)

    def switch_to(self, recipe: Recipe) -> None:
        self.precision.switch_to(recipe)
        self.install_recipe()
        if self._settings.repairs and ranks.is_first_on_this_machine():
            try:
                save_repairs(recipe, Path(self._settings.repairs))
                self._has_saved = True
            except AutoprecError as error:  # a full disk must not end the training run
                tell(f"the repair was not saved: {error}")

    def close(self) -> bool:
        super().close()
        healer, settings = self.healer, self._settings
        healer.stop_recording()
        if healer.skips.steps and self._rank == 0:
            tell(healer.summary())
        if self._has_saved and settings.repairs:
            file = shown(settings.repairs)
            adopt = settings.baseline and shlex.join(
                ["autoprec", "check", shown(settings.baseline), "--adopt", file]
            )
            advice = f" To put them in the baseline: {adopt}" if adopt else ""
            tell(f"the next run starts from the repairs in {file}.{advice}")
        if is_untold := bool(healer.skips.stalled_steps) and not healer.skips.is_hopeless:
            tell(f"error: {healer.skips.complaint()}")
        return not is_untold

    def _hooked_call(self) -> Function:
        call = super()._hooked_call()
        self.from_the_script = self._routine.before_call(self.from_the_script)
        return call

    def _hooked_backward(self, stock: Function) -> Function:
        return self._routine.before_backward(super()._hooked_backward(stock))

    def _hooked_step(self, stock: Function) -> Function:
        return self._routine.before_step(stock, super()._hooked_step(stock))

    def _try_next_time(self, call: Call, line: str | None) -> None:
        """Its first reduced pass is audited, as any of a new kind is, before the update."""
        self.calls.add(call)


def at_exit(run: RealRun) -> None:
    if not run.close():
        sys.stdout.flush()
        os._exit(1)  # Python gives an exit handler no other way to change the status
