"""Recording a training run and stopping it at a fault, whoever drives the loop.

Inside `with recorder.recording()`, and with the user's code inside `calling(...)`, a loop does this
for each update:

    recorder.begin_step(steps)
    with recorder.forward(): ...
    with recorder.backward(): ...
    if recorder.should_update():
        with recorder.update(): ...
    recorder.end_step()
"""

import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch

from autoprec.core.user_code import (
    UserCodeError,
    calling,
    innermost_frame,
    is_device_error,
    is_out_of_memory,
    one_line,
    source_line,
)
from autoprec.step.precision import Precision
from autoprec.step.scaler import StepOutcome
from autoprec.torch_compat.compiler import compilation
from autoprec.tracing.ranges import RangeWatcher
from autoprec.tracing.survey import output_ranges
from autoprec.trials.health import Health
from autoprec.trials.model_state import ModelState
from autoprec.trials.plan import Plan
from autoprec.trials.replayable import ReplayableStep
from autoprec.verdict.findings import Diagnosis, Fault, FaultKind, Phase
from autoprec.verdict.growth import PeakHistory, Peaks
from autoprec.verdict.learning import loss_exploded
from autoprec.verdict.limits import LIMITS
from autoprec.verdict.runs import Compilation, Run


class RunStopped(Exception):
    """The run has shown all that it can. `RunRecorder.recording` catches it."""


class RunRecorder:
    """After a fault in forward or backward, the model is as it was before `current_steps`."""

    def __init__(
        self,
        precision: Precision,
        plan: Plan,
        after_first_update: Callable[[Precision], Diagnosis | None] = lambda precision: None,
    ) -> None:
        """`after_first_update` looks for a fault that later steps would hide."""
        self.precision, self.plan = precision, plan
        self.step_number = 0
        self.fault: Fault | None = None
        self.current_steps: Sequence[ReplayableStep] = ()
        self.last_training_steps: Sequence[ReplayableStep] = ()
        self.recent_steps: deque[ReplayableStep] = deque(maxlen=LIMITS.same_step_batches)
        """One pass of each of the latest updates, the newest first."""
        self.history = PeakHistory(plan.recipe.precision.compute.largest)
        self.health = Health(precision.model)
        self.first_gradient_norm: float | None = None
        self.poisoned_buffers: list[str] = []
        self.early_diagnosis: Diagnosis | None = None
        self._after_first_update = after_first_update
        self._format = plan.recipe.precision.compute
        self.follow_model()
        self._phase: Phase = "validation"
        self._train_losses: list[float] = []
        self._scales = [(0, precision.loss_scale)] if precision.scaler else []
        self._skips = 0
        self._peak = 0.0
        self._loss, self._peaks = math.nan, dict[str | None, float]()
        self._noted: dict[str, Any] = {}

    @property
    def run(self) -> Run:
        return Run(
            recipe=self.plan.recipe,
            seed=self.plan.seed,
            steps=len(self._train_losses),
            train_losses=tuple(self._train_losses),
            scales=tuple(self._scales),
            skips=self._skips,
            peak=self._peak or None,
            fault=self.fault,
            **self._noted,
        )

    def follow_model(self) -> None:
        """Call it again if the model gains modules."""
        model = self.precision.model
        self._watcher = RangeWatcher(model, self._format) if self._format.needs_scaling else None
        self._before = ModelState(model, weights=False)

    def note(self, **fields: Any) -> None:
        """Set further fields of the run."""
        self._noted |= fields

    def note_compilation(self) -> None:
        if self.plan.recipe.compile:
            self.note(compilation=Compilation(**compilation()))

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Around the whole loop. A fault, or an exception that precision provoked, ends it."""
        try:
            yield
        except RunStopped:
            pass
        except UserCodeError as error:
            cause = error.__cause__ or error
            # In plain fp32 an exception is the user's to fix, unless divergence provoked it.
            expected = not self.plan.recipe.is_plain_fp32 or loss_exploded(self.run)
            is_accident = is_out_of_memory(cause) or is_device_error(cause)
            if not expected or is_accident or isinstance(cause, SystemExit):
                raise
            frame = innermost_frame(cause, "user")
            source = source_line(*frame) if frame else None
            self._record_fault("error", type(cause).__name__, one_line(cause), source)
        if self.fault and self._phase in ("forward", "backward"):
            self.poisoned_buffers = self.health.non_finite()
            self._before.restore()
        self.precision.clear()

    def begin_step(self, steps: Sequence[ReplayableStep]) -> None:
        self.step_number += 1
        self.current_steps = self.last_training_steps = steps
        self.recent_steps.extendleft(steps[:1])
        self._before = ModelState(self.precision.model, weights=False)

    @contextmanager
    def forward(self) -> Iterator[None]:
        self._phase = "forward"
        with self._training_watcher or nullcontext():
            yield

    @contextmanager
    def backward(self) -> Iterator[None]:
        self._phase = "backward"
        yield

    def should_update(self) -> bool:
        """Whether to update. If not, the gradients overflowed and the scale has been lowered."""
        precision, watcher = self.precision, self._training_watcher
        reading = precision.read(watcher.unread if watcher else ())
        self._loss, self._peaks = reading.loss, watcher.peaks(reading.extras) if watcher else {}
        outcome = precision.outcome(heed_loss=True)
        if outcome is StepOutcome.NON_FINITE_LOSS:
            self.require_finite_loss(reading.loss)
        self.require_headroom(self._peaks, "forward")
        if outcome is StepOutcome.NON_FINITE_GRADIENTS:
            raise self.stop("non-finite", "non-finite gradients")
        if outcome is StepOutcome.UPDATE:
            if settled := self.settles_scale():
                precision.clear()
            return not settled
        precision.clear()
        self.record_skip(outcome)
        return False

    def require_finite_loss(self, loss: float) -> None:
        if not math.isfinite(loss):
            self._require_finite_weights()
            self._phase = "forward"
            raise self.stop("non-finite", "NaN loss" if math.isnan(loss) else "inf loss")

    def record_skip(self, outcome: StepOutcome) -> None:
        """The gradients overflowed, and the scale has been lowered."""
        self._skips += 1
        self._scales.append((self.step_number, self.precision.loss_scale))
        if outcome is StepOutcome.SCALE_COLLAPSED:
            raise self.stop("collapse", "loss scale collapses")

    def rewind_step(self) -> None:
        """Undo what the skipped passes did to the model, for a loop that makes them again."""
        self._before.restore()

    @contextmanager
    def update(self) -> Iterator[None]:
        self._phase = "optimizer"
        self.first_gradient_norm = self.first_gradient_norm or self.precision.read().gradient_norm
        with calling("the optimizer's step()"):
            yield
        if self.precision.updater.updates == 1:
            self.early_diagnosis = self.early_diagnosis or self._after_first_update(self.precision)

    def end_step(self, loss: float | None = None) -> None:
        """`loss` is the step's, where that is not simply the mean of its passes'."""
        mean = self._loss * len(self.current_steps) / self.precision.accumulate
        self._train_losses.append(mean if loss is None else loss)
        if self.plan.soak and self._watcher:
            self.history.record(self.step_number, self._peaks, self._watcher.depths)
        if self._scales and self.precision.loss_scale != self._scales[-1][1]:
            self._scales.append((self.step_number, self.precision.loss_scale))

    @contextmanager
    def validating(self, steps: Sequence[ReplayableStep], *, watched: bool) -> Iterator[None]:
        """Around a validation. One in the recipe's own precision is watched for overflow."""
        self._phase, self.current_steps = "validation", steps
        watcher = self.new_watcher() if watched else None
        with watcher or nullcontext():
            yield
        if watcher:
            self.require_headroom(watcher.peaks(), "validation")

    def new_watcher(self) -> RangeWatcher | None:
        """For passes outside training. None in a format whose range is no concern."""
        return RangeWatcher(self.precision.model, self._format) if self._watcher else None

    def require_finite_state(self) -> None:
        """Weights and buffers. This waits for the device, so it is not for every step."""
        if self.health.non_finite():
            self._require_finite_weights()
            self._phase = "forward"
            raise self.stop("non-finite", "non-finite buffers")

    def end_soak(self) -> None:
        """Stop if values are growing toward the limit, and otherwise record their ranges."""
        self._phase, self.current_steps = "forward", self.last_training_steps
        if self.history.heading_for_overflow():
            raise self.stop("growth", "values still growing")
        step = self.current_steps[0]
        with torch.no_grad(), output_ranges(self.precision.model) as ranges:
            step.forward(step.prepare())
        peaks = self.history.peaks
        self.note(
            ranges={n: (low, max(high, peaks.get(n, 0.0))) for n, (low, high) in ranges.items()}
        )

    def stop(self, kind: FaultKind, summary: str, phase: Phase | None = None) -> RunStopped:
        """Record a fault, and return the exception to raise."""
        self._phase = phase or self._phase
        self._record_fault(kind, summary)
        return RunStopped()

    @property
    def _training_watcher(self) -> RangeWatcher | None:
        """Watching every op is slow, so a paired run leaves all but its first step to the soak."""
        return self._watcher if self.plan.soak or self.step_number == 1 else None

    def settles_scale(self) -> bool:
        """After overflows at step 1, start over with a notch to spare.

        The run is then the one that the saved recipe would make, and need not be repeated.
        """
        scaler = self.precision.scaler
        if not (self.plan.settle_scale and scaler and self.step_number == 1 and self._skips):
            return False
        if "settled_scale" in self._noted or scaler.scale < 2 * min(1.0, scaler.settings.init):
            return False
        scaler.record(overflowed=True)
        self._skips, self._scales = 0, [(0, scaler.scale)]
        self.note(settled_scale=scaler.scale)
        return True

    def note_peaks(self, peaks: Peaks) -> None:
        self._peak = max([self._peak, *peaks.values()])

    def resume_at(self, phase: Phase, steps: Sequence[ReplayableStep]) -> None:
        """For an exception that arose between the recorder's blocks: what led up to it."""
        self._phase, self.current_steps = phase, steps

    def require_headroom(self, peaks: Peaks, phase: Phase) -> None:
        self.note_peaks(peaks)
        if self._peak > self._format.largest / LIMITS.headroom:
            self._phase = phase
            hidden = math.isinf(self._peak)
            raise self.stop(
                "headroom", "hidden overflow" if hidden else f"near the {self._format} limit"
            )

    def _require_finite_weights(self) -> None:
        """A weight that the last update ruined shows only now, in the loss."""
        if self.health.weights_are_ruined():
            self.step_number, self._phase = max(1, len(self._train_losses)), "optimizer"
            raise self.stop("non-finite", "non-finite weights")

    def _record_fault(
        self, kind: FaultKind, summary: str, detail: str | None = None, source: str | None = None
    ) -> None:
        if self.step_number and self._phase != "validation":
            summary = f"{summary} at step {self.step_number}"
        step = self.step_number or None
        self.fault = Fault(
            kind=kind, summary=summary, phase=self._phase, step=step, detail=detail, source=source
        )
