"""What a paired run of a script measures between its steps, all of it by replay."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from itertools import cycle, islice
from statistics import fmean

import torch

from autoprec.core.errors import AutoprecError
from autoprec.frontends.script.capture import Pass
from autoprec.frontends.script.curve import curve
from autoprec.frontends.script.models import Models
from autoprec.frontends.script.replayed_pass import ScriptStep
from autoprec.trials.course import Course, checkpoints
from autoprec.trials.model_state import ModelState
from autoprec.trials.recorder import RunRecorder
from autoprec.trials.replayable import losses_of, strict_fp32
from autoprec.trials.validator import Validator
from autoprec.verdict.limits import LIMITS
from autoprec.verdict.measures import gradients, on_same_weights
from autoprec.verdict.runs import Distance

# A GPU's kernels need not repeat exactly.
_FAITHFUL = 0.01
# More than a GAN or an actor and its critics have. An unrolled loop could have any number.
_MOST_SITES = 6


class Comparison:
    def __init__(
        self,
        recorder: RunRecorder,
        models: Models,
        aside: Callable[[], AbstractContextManager[None]],
    ) -> None:
        self.worst_pass: ScriptStep | None = None
        """The one whose gradients were furthest from fp32's."""
        self._recorder, self._plan, self._models, self._aside = (
            recorder,
            recorder.plan,
            models,
            aside,
        )
        self._validator = Validator(recorder, (), None)
        self._recent: dict[object, deque[ScriptStep]] = {}
        """The latest passes of each kind: by the line of `backward`, and the weights reached."""
        self._before: ModelState | None = None
        self._own: list[float] = []
        self._in_fp32: list[float] = []
        self._is_faithful = self._is_between_passes = True
        self.course = Course(recorder, self._compare_gradients, follows=models.is_in_a_copy)

    def before_step(self) -> None:
        self._own.append(0.0)
        self._in_fp32.append(0.0)
        self.course.begin()

    def before_call(self) -> None:
        if self._is_between_passes and self._replays:
            self._before, self._is_between_passes = ModelState(self._models, weights=False), False

    def after_pass(self, found: Pass) -> float:
        """Returns its loss in fp32. The weights may change before the update, as under SAM."""
        in_fp32, kind = found.loss, (found.site, len(found.weights))
        if self._replays and found.step.is_loss:
            try:
                again = self._replayed(found, is_first=kind not in self._recent)
                in_fp32 = again if math.isfinite(again) else found.loss
            except (AutoprecError, torch.OutOfMemoryError) as error:  # its own losses are left
                self._is_faithful = False
                self._recorder.note(same_step_error=str(error).partition("\n")[0], same_steps=())
        self._own[-1] += found.loss
        self._in_fp32[-1] += in_fp32
        self._is_between_passes = True
        if not (found.step.is_loss or found.step.cotangents):
            self._recorder.note(same_step_error="its loss took a path that autoprec cannot follow")
        elif kind in self._recent or len(self._recent) < _MOST_SITES:
            recent = self._recent.setdefault(kind, deque(maxlen=LIMITS.same_step_batches))
            recent.appendleft(found.step)
        return in_fp32

    def before_update(self, passes: Sequence[Pass]) -> None:
        is_first = len(self._own) == 1 and self._recorder.run.untrained_loss is None
        if passes and is_first and self._plan.fp32_fits:
            self._record_untrained_loss(passes)
        self._before = None

    def finish(self) -> None:
        """The run has ended without a fault, perhaps because the script has."""
        self.course.finish()
        if self._plan.soak:
            return
        recorder, reference = self._recorder, self._plan.reference
        steps = recorder.step_number
        losses = self._in_fp32[:steps]
        recorder.note(validation=curve(losses, reference.steps if reference else steps))
        is_replayed = self._replays and all(step.is_loss for step in self._last_passes)
        if reference and is_replayed and not (reference.curves and reference.moving_target):
            self._compare_own_loss(steps)

    @property
    def _last_passes(self) -> list[ScriptStep]:
        return [recent[0] for recent in self._recent.values()]

    @property
    def _replays(self) -> bool:
        """A strict run's own loss is fp32's, and a soak is compared with nothing."""
        return self._plan.reference is not None and self._is_faithful

    def _compare_gradients(self) -> None:
        for recent in self._recent.values() if self._replays else ():
            self._compare_same_step(list(recent))

    def _compare_same_step(self, steps: list[ScriptStep]) -> None:
        recorder = self._recorder
        earlier = len(recorder.run.same_steps)
        try:
            with self._aside():
                batches = list(islice(cycle(steps), LIMITS.same_step_batches))
                self._validator.compare_same_step(batches)
        finally:
            excesses = [gradients(found).excess for found in recorder.run.same_steps]
            if excesses[earlier:] and excesses[-1] == max(excesses):
                self.worst_pass = steps[0]

    def _replayed(self, found: Pass, *, is_first: bool) -> float:
        """Its loss in fp32. The first time, also see that a replay gives the script's own."""
        if is_first:
            [again] = self._losses([found.step], strict=False)
            if not math.isclose(again, found.loss, rel_tol=_FAITHFUL, abs_tol=1e-6):
                raise AutoprecError(f"its loss was {again:.4g}, not {found.loss:.4g} as before")
        return self._losses([found.step], strict=True)[0]

    def _losses(self, steps: Sequence[ScriptStep], *, strict: bool) -> list[float]:
        with self._aside():
            if self._before:
                self._before.restore()
            if not strict:
                return losses_of(steps)
            with strict_fp32(self._models) as layout:
                return losses_of(steps, layout)

    def _record_untrained_loss(self, passes: Sequence[Pass]) -> None:
        recorder = self._recorder
        if all(found.step.is_loss for found in passes):
            validator = Validator(recorder, [found.step for found in passes], None)
            with (
                suppress(torch.OutOfMemoryError),
                self._aside(),
                strict_fp32(self._models) as layout,
            ):
                validator.record_untrained_loss(layout)
            if (mean := recorder.run.untrained_loss) is not None:
                recorder.note(untrained_loss=mean * len(passes))

    def _compare_own_loss(self, steps: int) -> None:
        """The loss that the script saw, against fp32's on the same weights."""
        recorder, plan = self._recorder, self._plan
        assert plan.reference is not None
        late = slice(min(checkpoints(steps)[-2], steps - 1), steps)
        shift = fmean(self._own[late]) - fmean(self._in_fp32[late])
        recorder.note(own_validation=Distance(shift))
        found = on_same_weights(recorder.run, plan.reference, plan.rules.tolerances)
        if any(comparison.missed for comparison in found):
            passes = recorder.last_training_steps
            control = self._validator.scatter(passes) * len(passes)
            recorder.note(own_validation=Distance(shift, control))
