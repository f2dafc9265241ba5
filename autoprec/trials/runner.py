"""One training run, watched for faults: the paired kind, and the soak."""

import math
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import islice
from statistics import fmean
from typing import Any

import torch

from autoprec.core.findings import Phase
from autoprec.core.growth import PeakHistory, Peaks
from autoprec.core.learning import loss_exploded
from autoprec.core.limits import LIMITS
from autoprec.core.measures import Pair
from autoprec.core.modes import FP16_MAX, Mode
from autoprec.core.options import VALIDATION_POINTS
from autoprec.core.runs import Distance, Fault, FaultKind, Run, SameStep
from autoprec.core.verdict import judge
from autoprec.emulation.randomness import paired_randomness
from autoprec.instruments.ranges import RangeWatcher
from autoprec.instruments.survey import output_ranges
from autoprec.training.buffers import BufferSnapshot
from autoprec.training.layout import Layout
from autoprec.training.precision import Reading
from autoprec.trials.bench import Bench
from autoprec.trials.health import Health, MovementTracker
from autoprec.trials.model_state import disturb
from autoprec.trials.plan import Control, Plan
from autoprec.trials.same_step import compare_same_step
from autoprec.trials.trainee import Moment, Trainee
from autoprec.trials.validation import untrained_loss, with_control
from autoprec.workload.batches import batch_size
from autoprec.workload.user_code import UserCodeError, calling, is_out_of_memory, one_line

# Not at step 0: an initialisation's quirks, such as layer scales of 1e-6, are gone in a few steps.
_SAME_STEP_POINTS = (1, 3, VALIDATION_POINTS)


class _Stop(Exception):
    pass


@contextmanager
def carried_out(
    bench: Bench, plan: Plan, after_first_update: Callable[[Trainee], None]
) -> Iterator["Runner"]:
    """Run the plan, then keep the model and its arithmetic at hand for a closer look."""
    with bench.numerics(plan.recipe, strict=plan.strict):
        trainee = bench.trainee(plan.recipe, plan.seed, split=plan.split)
        with nullcontext() if plan.soak else paired_randomness(trainee.model, bench.device.type):
            runner = Runner(trainee, plan, bench.method.accumulate, after_first_update)
            runner.train()
            bench.had_error |= runner.fault is not None and runner.fault.kind == "error"
            yield runner


class Runner:
    """After a fault, the model is as it was just before the passes in `moments`."""

    def __init__(
        self,
        trainee: Trainee,
        plan: Plan,
        accumulate: int,
        after_first_update: Callable[[Trainee], None],
    ) -> None:
        self._after_first_update = after_first_update
        self.trainee, self.plan, self._accumulate = trainee, plan, accumulate
        self.fault: Fault | None = None
        self.moments: list[Moment] = []
        self.last_training_moments: list[Moment] = []
        self.recent_moments: deque[Moment] = deque(maxlen=LIMITS.same_step_batches)
        """One pass of each of the latest steps, the newest first."""
        self.history = PeakHistory()
        self.first_gradient_norm: float | None = None
        self.poisoned_buffers: list[str] = []
        self.validation_moments = trainee.moments(trainee.job.data.validation(plan.seed), None)
        self._precision = trainee.precision
        self._batches = trainee.job.data.training(plan.seed)
        self._buffers = BufferSnapshot(trainee.model)
        self._health = Health(trainee.model)
        self._watcher = (
            RangeWatcher(trainee.model) if plan.recipe.precision.half == "fp16" else None
        )
        self._step = 0
        self._phase: Phase = "validation"
        self._train_losses: list[float] = []
        self._validation: list[tuple[int, float]] = []
        self._scales = [(0, self._precision.loss_scale)] if self._precision.scaler else []
        self._same_steps: list[SameStep] = []
        self._skips = 0
        self._peak = 0.0
        self._closing: dict[str, Any] = {}

    @property
    def run(self) -> Run:
        return Run(
            recipe=self.plan.recipe,
            seed=self.plan.seed,
            steps=len(self._train_losses),
            train_losses=tuple(self._train_losses),
            validation=tuple(self._validation),
            validation_samples=sum(batch_size(m.content) for m in self.validation_moments),
            same_steps=tuple(self._same_steps),
            scales=tuple(self._scales),
            skips=self._skips,
            peak=self._peak or None,
            fingerprint=self.trainee.fingerprint,
            fault=self.fault,
            **self._closing,
        )

    def train(self) -> None:
        try:
            if self.plan.soak:
                self._soak()
            else:
                self._train_for_comparison()
        except _Stop:
            pass
        except UserCodeError as error:
            cause = error.__cause__ or error
            # In fp32 an exception is the user's to fix, unless divergence provoked it.
            expected = self.plan.recipe.precision is not Mode.FP32 or loss_exploded(self.run)
            if not expected or is_out_of_memory(cause) or isinstance(cause, SystemExit):
                raise
            self._record_fault("error", type(cause).__name__, one_line(cause))
        if self.fault and self._phase in ("forward", "backward"):
            self.poisoned_buffers = self._health.non_finite()
            self._buffers.restore()
        self._precision.clear()

    def _train_for_comparison(self) -> None:
        plan, trainee = self.plan, self.trainee
        if plan.fp32_fits:
            trainee.calibrate_batch_norms()
            self._validate_in_fp32()
            with trainee.in_strict_fp32() as layout:
                untrained = untrained_loss(trainee, self.validation_moments, layout)
            self._closing["untrained_loss"] = untrained
        tracker = MovementTracker(trainee.model, self._precision.updater)
        if plan.control:
            self._take_disturbed_step(plan.control)
        for point in range(1, VALIDATION_POINTS + 1):
            self._train_until(round(plan.steps * point / VALIDATION_POINTS))
            if plan.fp32_fits:
                self._validate_in_fp32()
            if point in (1, VALIDATION_POINTS):
                self._closing["movement"] = tracker.record()
                own_loss = None if plan.strict else self._validate_in_own_precision()
            if plan.reference and point in _SAME_STEP_POINTS:
                self._compare_same_step(plan.reference)
        self._closing["weights_moved"] = self._health.weights_moved()
        metric = self._evaluate_in_fp32() if plan.fp32_fits else None
        if own_loss is not None:
            self._compare_validation(own_loss, metric)

    def _take_disturbed_step(self, control: Control) -> None:
        """Undone afterwards: where rounding the weights is itself the damage, a control that kept
        the disturbance would suffer alike, and excuse the recipe."""
        trained = [weight for weight in self.trainee.model.parameters() if weight.requires_grad]
        disturb(trained, control.disturbance, control.draw)
        self._train_until(1)
        disturb(trained, control.disturbance, control.draw, undo=True)

    def _compare_same_step(self, reference: Run) -> None:
        plan = self.plan
        if found := compare_same_step(self.trainee, self.recent_moments, self._step):
            self._same_steps.append(found)
        if plan.prune and self._step < plan.steps:
            verdict = judge(Pair(self.run, reference, plan.controls), plan.rules)
            if verdict.misses and verdict.controls_wanted <= len(plan.controls):
                raise _Stop

    def _compare_validation(self, own_loss: float, metric: float | None) -> None:
        """Hold the recipe's own validation against fp32's, on the final weights."""
        trainee, reference, moments = self.trainee, self.plan.reference, self.validation_moments
        own_metric = self._evaluate_in_own_precision()
        if reference is None:
            return
        self._closing["own_validation"] = Distance(own_loss - self._validation[-1][1])
        if metric is not None and own_metric is not None:
            self._closing["own_metric"] = Distance(metric - own_metric)
        self._closing |= with_control(
            trainee, moments, self.run, reference, self.plan.rules.tolerances
        )

    def _soak(self) -> None:
        self._closing["untrained_loss"] = untrained_loss(self.trainee, self.validation_moments)
        length, longest = self.plan.steps, LIMITS.longest_soak * self.plan.steps
        while True:
            self._train_until(length)
            self._validate_in_own_precision()
            first = length == self.plan.steps
            if length == longest or not self.history.warrants_longer_run(first_checkpoint=first):
                break
            length = min(2 * length, longest)
        for moments in self._further_validation():
            self._validate_in_own_precision(moments)
        self._phase, self.moments = "forward", self.last_training_moments
        if self.history.heading_for_overflow():
            raise self._stop("growth", "values still growing")
        with torch.no_grad(), output_ranges(self.trainee.model) as ranges:
            self.trainee.loss(self.trainee.prepare(self.moments[0]))
        self._closing["ranges"] = {
            name: (low, max(high, self.history.peaks.get(name, 0.0)))
            for name, (low, high) in ranges.items()
        }

    def _further_validation(self) -> Iterator[list[Moment]]:
        """A rare validation batch can overflow too, so the soak looks beyond the usual ones."""
        trainee, usual = self.trainee, len(self.validation_moments)
        if usual >= trainee.job.method.val_batches:
            batches = trainee.job.data.one_epoch(self.plan.seed, validation=True)
            for batch in islice(batches, usual, LIMITS.longest_soak * usual):
                yield trainee.moments([batch], None)

    def _train_until(self, last: int) -> None:
        while self._step < last:
            self.take_step()
            if self._step in (1, last):
                self._require_finite_state()

    def take_step(self) -> None:
        precision, scaler = self._precision, self._precision.scaler
        self._step += 1
        batches = list(islice(self._batches, self._accumulate))
        self.moments = self.last_training_moments = self.trainee.moments(batches, self._step)
        self.recent_moments.appendleft(self.moments[0])
        self._buffers.take()
        while True:
            reading, peaks = self._forward_and_backward()
            if not math.isfinite(reading.loss):
                self._require_finite_weights()
                self._phase = "forward"
                raise self._stop(
                    "non-finite", "NaN loss" if math.isnan(reading.loss) else "inf loss"
                )
            self._require_headroom(peaks, "forward")
            if reading.finite:
                if not self._begins_again():
                    break
                continue
            if scaler is None or not scaler.settings.dynamic:
                raise self._stop("non-finite", "non-finite gradients")
            scaler.record(overflowed=True)
            precision.clear()
            self._skips += 1
            self._scales.append((self._step, scaler.scale))
            if scaler.collapsed:
                raise self._stop("collapse", "loss scale collapses")
            if self.plan.soak:
                break
            # The reference trains on this batch, so a fair comparison must as well.
            self._buffers.restore()
        if reading.finite:
            self._phase = "optimizer"
            self.first_gradient_norm = self.first_gradient_norm or reading.gradient_norm
            with calling("the optimizer's step()"):
                precision.step()
            if precision.updater.updates == 1:
                self._after_first_update(self.trainee)
        self._train_losses.append(reading.loss * len(self.moments) / self._accumulate)
        if self.plan.soak and self._watcher:
            self.history.record(self._step, peaks, self._watcher.depths)
        if scaler and scaler.scale != self._scales[-1][1]:
            self._scales.append((self._step, scaler.scale))

    def _begins_again(self) -> bool:
        """After overflows at step 1, start over with a notch to spare.

        The run is then the one that the saved recipe would make, and need not be repeated.
        """
        scaler = self._precision.scaler
        if not (self.plan.settle_scale and scaler and self._step == 1 and self._skips):
            return False
        if "settled_scale" in self._closing or scaler.scale < 2 * min(1.0, scaler.settings.init):
            return False
        scaler.record(overflowed=True)
        self._precision.clear()
        self._buffers.restore()
        self._skips, self._scales = 0, [(0, scaler.scale)]
        self._closing["settled_scale"] = scaler.scale
        return True

    def _forward_and_backward(self) -> tuple[Reading, Peaks]:
        watcher = self._watcher if self.plan.soak or self._step == 1 else None
        for moment in self.moments:
            self._phase = "forward"
            batch = self.trainee.prepare(moment)
            with watcher or nullcontext():
                loss = self.trainee.loss(batch)
            self._phase = "backward"
            self.trainee.backward(loss, share=self._accumulate / len(self.moments))
        reading = self._precision.read(watcher.unread if watcher else ())
        return reading, watcher.peaks(reading.extras) if watcher else {}

    def _validate_in_fp32(self) -> None:
        with self.trainee.in_strict_fp32() as layout:
            self._validation.append((self._step, self._validate(self.validation_moments, layout)))

    def _evaluate_in_fp32(self) -> float | None:
        with self.trainee.in_strict_fp32() as layout:
            metric = self._closing["metric"] = self._evaluate(layout)
        return metric

    def _evaluate_in_own_precision(self) -> float | None:
        try:
            with self._watcher or nullcontext():
                metric = self._evaluate(None)
        except UserCodeError as error:
            cause = error.__cause__ or error
            if self.trainee.module_that_raised(cause) is not None or is_out_of_memory(cause):
                raise
            metric, self._closing["evaluate_error"] = None, str(error).partition("\n")[0]
        self._require_headroom(self._watcher.peaks() if self._watcher else {}, "validation")
        return metric

    def _evaluate(self, layout: Layout | None) -> float | None:
        self._phase, self.moments = "validation", [self.trainee.scoring(self.validation_moments)]
        metric = self.trainee.metric(self.moments[0], layout)
        if metric is not None and not math.isfinite(metric):
            raise self._stop("non-finite", f"evaluate() is {metric}")
        return metric

    def _validate_in_own_precision(self, moments: list[Moment] | None = None) -> float:
        watching: AbstractContextManager[Any] = self._watcher or nullcontext()
        with watching:
            loss = self._validate(moments or self.validation_moments, None)
        self._require_headroom(self._watcher.peaks() if self._watcher else {}, "validation")
        return loss

    def _validate(self, moments: list[Moment], layout: Layout | None) -> float:
        self._phase, self.moments = "validation", moments
        losses = self.trainee.validation_losses(self.moments, layout)
        for moment, loss in zip(moments, losses, strict=True):
            if not math.isfinite(loss):
                self.moments = [moment]
                raise self._stop("non-finite", "NaN in validation")
        return fmean(losses)

    def _require_headroom(self, peaks: Peaks, phase: Phase) -> None:
        self._peak = max([self._peak, *peaks.values()])
        if self._peak > FP16_MAX / LIMITS.headroom:
            self._phase = phase
            summary = "hidden overflow" if math.isinf(self._peak) else "near the fp16 limit"
            raise self._stop("headroom", summary)

    def _require_finite_weights(self) -> None:
        """A weight that the last update ruined shows only now, in the loss."""
        if self._health.weights_are_ruined():
            self._step, self._phase = max(1, len(self._train_losses)), "optimizer"
            raise self._stop("non-finite", "non-finite weights")

    def _require_finite_state(self) -> None:
        if self._health.non_finite():
            self._require_finite_weights()
            self._phase = "forward"
            raise self._stop("non-finite", "non-finite buffers")

    def _stop(self, kind: FaultKind, summary: str) -> _Stop:
        self._record_fault(kind, summary)
        return _Stop()

    def _record_fault(self, kind: FaultKind, summary: str, detail: str | None = None) -> None:
        if self._step and self._phase != "validation":
            summary = f"{summary} at step {self._step}"
        step = self._step or None
        self.fault = Fault(kind=kind, summary=summary, phase=self._phase, step=step, detail=detail)
