"""`autoprec run` with its guard on: a real run that is audited, and repaired as it goes."""

import atexit
import math
import os
import shlex
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from autoprec.core.errors import AutoprecError
from autoprec.core.files import shown
from autoprec.core.user_code import is_device_error, is_out_of_memory
from autoprec.frontends.script.hooks import Backward
from autoprec.frontends.script.real_run import RealRun
from autoprec.frontends.script.replayed_pass import ScriptStep, set_aside
from autoprec.healing.audit import Judgement
from autoprec.healing.healer import Healer
from autoprec.healing.telling import tell
from autoprec.jobs.environment import RUN
from autoprec.jobs.repairs import save_repairs
from autoprec.jobs.run_settings import RunSettings
from autoprec.recipes.calls import Call
from autoprec.recipes.recipe import Recipe
from autoprec.step import ranks
from autoprec.taping.collectives import collectives
from autoprec.taping.graph import Output
from autoprec.taping.handling import Handling
from autoprec.taping.tape import Tape
from autoprec.tensors.batches import is_plain, tensors_in
from autoprec.tensors.ops import read_all
from autoprec.torch_compat.internals import is_jit_tracing, is_transforming, version_of
from autoprec.torch_compat.patching import Patches
from autoprec.trials.replayable import StepKind
from autoprec.trials.taped_step import frozen_weights

_LONGEST_EXCUSE = 64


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
        # It waits for the device. fp16 does anyway, and so does a script that reads its loss.
        self._checks_calls = self.precision.scaler is not None
        self._ever_reduced: set[int] = set()
        self._with_masks: set[Call] = set()
        self._excuses: dict[Call, tuple[int, int]] = {}
        """For a call that fails in fp32 too: the next failure to examine, and the wait for it."""
        self._failed_calls = 0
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
            run = partial(self._checked_call, module, args, kwargs, how, tensors)
        return healer.recording.call(module, args, kwargs, how, run) if healer.recording else run()

    def backward(self, loss: Tensor, backward: Backward) -> None:
        healer = self.healer
        if not (healer.recording and self.precision.guard and self.models.has_optimizer):
            return super().backward(loss, backward)
        self._checks_calls |= healer.recording.tape.reads_values
        healer.backward(loss, partial(super().backward, loss, backward))
        if healer.recording:
            healer.recording.tape.reads_values = False
        return None

    def step(self, optimizer: Optimizer, update: Callable[[], Any]) -> None:
        with self.healer.updating(optimizer):
            super().step(optimizer, update)
        if self.healer.recording:  # what it has read since the pass, it has read too late
            self.healer.recording.tape.reads_values = False

    def install_recipe(self) -> None:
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
        super().give_up(reason)

    def fall_back(self) -> None:
        self.healer.is_auditing = False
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
        if self._settings.repairs and os.environ.get("LOCAL_RANK", "0") == "0":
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

    def _try_next_time(self, call: Call, line: str | None) -> None:
        """Its first reduced pass is audited, as any of a new kind is, before the update."""
        self.calls.add(call)

    def _checked_call(
        self, module: nn.Module, args: Any, kwargs: Any, how: Handling, tensors: list[Tensor]
    ) -> Any:
        """The script must not meet a NaN, or an exception, that fp32 would have spared it."""
        versions = _versions(tensors) if how.call and how.call.gradients else None
        try:
            returned = super().call(module, args, kwargs, how)
        except Exception as error:
            is_accident = is_out_of_memory(error) or is_device_error(error)
            if (
                is_accident
                or self._examined(module, args, kwargs, how, versions) is not Judgement.NOT_FINITE
            ):
                raise
            return self._again(module, args, kwargs, how)
        if not self._checks_calls or math.isfinite(total := _total(returned)):
            return returned
        if total == -math.inf and how.call in self._with_masks:
            return returned
        judgement = self._examined(module, args, kwargs, how, versions)
        if judgement is Judgement.HEALTHY and total == -math.inf and how.call:
            self._with_masks.add(how.call)
        if judgement is not Judgement.NOT_FINITE:
            return returned
        del returned  # with its activations
        return self._again(module, args, kwargs, how)

    def _examined(
        self, module: nn.Module, args: Any, kwargs: Any, how: Handling, versions: int | None
    ) -> Judgement | None:
        healer, call, guard = self.healer, how.call, self.precision.guard
        assert call
        assert guard
        until, length = self._excuses.get(call, (0, 0))
        # Made again, a call that has changed its arguments, such as a cache, would be another.
        is_intact = (
            is_plain((args, kwargs))
            if versions is None
            else versions == _versions(tensors_in((args, kwargs)))
        )
        self._failed_calls += 1
        if self._failed_calls < until or not is_intact:
            healer.alert()
            return None
        if guard.statistics.spoiled():
            guard.statistics.restore()
        node = self.new_tape().node_for(module, args, kwargs)
        node.handling, node.random = how, guard.random_state or node.random
        kind = StepKind.TRAINING if node.with_gradients else StepKind.VALIDATION
        with Patches() as patches:
            collectives.install(patches)
            judgement = healer.examine_call(self.replayable(kind, [Output(node, None)], False))
        if judgement is Judgement.NOT_FINITE and self.precision.recipe.precision.half_optimizer:
            return None  # its repair waits for the end of the step
        if judgement is not Judgement.NOT_FINITE:
            length = min(2 * length or 1, _LONGEST_EXCUSE)
            self._excuses[call] = self._failed_calls + length, length
        return judgement

    def _again(self, module: nn.Module, args: Any, kwargs: Any, how: Handling) -> Any:
        """Under the repair. The other ranks are not making the call again."""
        if not self.healer.is_auditing:
            how = self.as_written(module, how.call)
        with Patches() as patches, collectives.alone():
            if ranks.is_distributed():
                collectives.install(patches)
            return super().call(module, args, kwargs, how)


def _versions(tensors: list[Tensor]) -> int:
    return sum(version_of(tensor) for tensor in tensors if not tensor.is_inference())


def _total(returned: Any) -> float:
    """Of the results that training depends on. It is finite only if they all are."""
    if type(returned) is Tensor and returned.layout == torch.strided and not returned.is_nested:
        return abs(total) if isinstance(total := returned.detach().sum().item(), complex) else total
    dense = [t for t in tensors_in(returned) if t.layout == torch.strided and not t.is_nested]
    wanted = [t for t in dense if t.requires_grad] or dense
    return sum(read_all([t.detach().sum() for t in wanted if t.is_floating_point()]))


def at_exit(run: RealRun) -> None:
    if not run.close():
        sys.stdout.flush()
        os._exit(1)  # Python gives an exit handler no other way to change the status
