"""Watching the calls that lead to no backward pass, such as the script's own evaluation."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from autoprec.frontends.script.replayed_pass import ScriptStep
from autoprec.tensors.batches import tensors_in
from autoprec.tensors.ops import extremes, read_all, tensors_of
from autoprec.trials.batch_norm import batch_norms, calibrate
from autoprec.trials.recorder import RunRecorder
from autoprec.trials.replayable import StepKind, losses_of, strict_fp32
from autoprec.verdict.findings import Phase
from autoprec.verdict.growth import Peaks
from autoprec.verdict.limits import LIMITS

# By then a script has shown that it is not going to make a loss of the suspect's results.
_PATIENCE = 8


class CallWatcher:
    """A call that goes wrong is judged a little later, since it may turn out to feed a loss."""

    def __init__(
        self, recorder: RunRecorder, aside: Callable[[], AbstractContextManager[None]], batches: int
    ) -> None:
        """The ranges of up to `batches` calls in a row are watched, and every call's results."""
        self.latest_evaluation: ScriptStep | None = None
        self.fails_in_fp32 = False
        """A call that no loss uses has returned NaN or inf, and does so in fp32 too."""
        self._recorder, self._aside, self._batches = recorder, aside, batches
        self._suspect: tuple[ScriptStep, Peaks, bool] | None = None
        self._in_a_row = self._since_suspect = 0

    def watch(self, step: ScriptStep, call: Callable[[], Any]) -> Any:
        recorder, is_training = self._recorder, step.kind is StepKind.TRAINING
        self._in_a_row = 0 if is_training else self._in_a_row + 1
        is_reduced = not step.nodes[-1].handling.left_alone
        self._since_suspect += 1
        if self._since_suspect > _PATIENCE:
            self.judge()
        watcher = (
            recorder.new_watcher() if is_reduced and 0 < self._in_a_row <= self._batches else None
        )
        with recorder.forward() if is_training and is_reduced else watcher or nullcontext():
            returned = call()
        peaks, finite = watcher.peaks() if watcher else {}, _is_finite(returned)
        limit = recorder.plan.recipe.precision.compute.largest / LIMITS.headroom
        if finite and max(peaks.values(), default=0.0) <= limit:
            recorder.note_peaks(peaks)
        elif self._suspect is None:
            self._suspect, self._since_suspect = (step, peaks, finite), 0
        if not is_training:
            self.latest_evaluation = step
        return returned

    def judge(self, *, has_failed: bool = False) -> None:
        """Stop the run if a call has gone wrong through the recipe's fault.

        If the script `has_failed`, it has probably seen the NaN itself, so fp32's counts too.
        """
        if self._suspect is None:
            return
        (step, peaks, finite), self._suspect = self._suspect, None
        recorder, is_training = self._recorder, step.kind is StepKind.TRAINING
        if not (has_failed and is_training and not finite) and self._is_excused(step):
            return
        recorder.current_steps = [step]
        phase: Phase = "forward" if is_training else "validation"
        if finite:
            recorder.require_headroom(peaks, phase)
        summary = "NaN from the model" if is_training else "NaN in validation"
        raise recorder.stop("non-finite", summary, phase)

    def _is_excused(self, step: ScriptStep) -> bool:
        recorder = self._recorder
        with self._aside():
            with strict_fp32(step.precision.model) as layout:
                if not math.isfinite(losses_of([step], layout)[0]):
                    self.fails_in_fp32 = True
                    return True
            layers = batch_norms(step.precision.model)
            if step.kind is StepKind.TRAINING or not layers:
                return False
            # Early on, running statistics lag so far that values are absurd in any precision.
            if recorder.recent_steps:
                calibrate(recorder.recent_steps[0], layers)
                with (watcher := recorder.new_watcher()) or nullcontext():
                    finite = math.isfinite(losses_of([step])[0])
                peak = max(watcher.peaks().values(), default=0.0) if watcher else 0.0
                if (
                    not finite
                    or peak * LIMITS.headroom > step.precision.recipe.precision.compute.largest
                ):
                    return False
        recorder.note(lagging_statistics=True)
        return True


def _is_finite(returned: Any) -> bool:
    """A mask's -inf is there on purpose."""
    floats = [t for t in tensors_of(tensors_in(returned)) if t.is_floating_point()]
    return all(high < math.inf for high in read_all([extremes(t.detach())[1] for t in floats]))
