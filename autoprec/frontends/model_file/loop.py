"""The training loop that autoprec supplies for a model file: a paired run, or the soak."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import islice

from autoprec.emulation.host_checks import raising_like_the_cpu
from autoprec.emulation.randomness import paired_randomness
from autoprec.frontends.model_file.steps import BuiltModel
from autoprec.step.precision import Precision
from autoprec.trials.batch_norm import calibrate_untrained
from autoprec.trials.context import WorkerContext
from autoprec.trials.health import MovementTracker
from autoprec.trials.model_state import disturb
from autoprec.trials.plan import Control, Plan
from autoprec.trials.recorder import RunRecorder, compiling_for
from autoprec.trials.replayable import backward, strict_fp32
from autoprec.trials.validator import Validator
from autoprec.verdict.limits import LIMITS


@contextmanager
def run_plan(
    context: WorkerContext,
    plan: Plan,
    after_first_update: Callable[[Precision], None] = lambda precision: None,
) -> Iterator["ModelFileLoop"]:
    """Train, then keep the model and its arithmetic at hand for a closer look."""
    with context.numerics(plan.recipe, strict=plan.strict):
        built = context.build(plan.recipe, plan.seed, split=plan.split)
        model, device = built.precision.model, context.device
        pairing = nullcontext() if plan.soak else paired_randomness(model, device.type)
        with raising_like_the_cpu(device), pairing, compiling_for(plan):
            recorder = RunRecorder(built.precision, plan, after_first_update)
            loop = ModelFileLoop(built, recorder)
            with recorder.recording():
                if plan.soak:
                    loop.soak()
                else:
                    loop.train_for_comparison()
            recorder.note(fingerprint=built.fingerprint, numpy_of_bf16=built.numpy_of_bf16)
            recorder.note_compilation()
            yield loop


class ModelFileLoop:
    """Decides what runs when. What counts as a fault is the recorder's business."""

    def __init__(self, built: BuiltModel, recorder: RunRecorder) -> None:
        self.built, self.recorder, self._plan = built, recorder, recorder.plan
        self._data = built.workload.data
        validation = built.validation_steps(self._data.validation(built.seed))
        self.validator = Validator(recorder, validation, built.score_step(validation))
        self._batches = self._data.training(built.seed)

    def train_for_comparison(self) -> None:
        plan, recorder, validator = self._plan, self.recorder, self.validator
        precision = self.built.precision
        if plan.fp32_fits:
            calibrate_untrained(self.built.first_training_steps(1)[0])
            validator.record_loss_in_fp32()
            with strict_fp32(precision.model) as layout:
                validator.record_untrained_loss(layout)
        movement = MovementTracker(precision.model, precision.updater)
        if plan.control:
            self._take_disturbed_step(plan.control)
        for point in range(1, LIMITS.validations + 1):
            self._train_until(round(plan.steps * point / LIMITS.validations))
            if plan.fp32_fits:
                validator.record_loss_in_fp32()
            if point in (1, LIMITS.validations):
                recorder.note(movement=movement.record())
            if point == 1 and not plan.strict:
                validator.watch_own_precision([validator.steps])
            if plan.reference and point in LIMITS.same_step_points:
                validator.compare_same_step(plan.reference)
        recorder.note(weights_moved=recorder.health.weights_moved())
        if plan.fp32_fits:
            validator.record_score_in_fp32()
        if not plan.strict:
            validator.compare_own_precision()

    def soak(self) -> None:
        steps, validator = self._plan.steps, self.validator
        validator.record_untrained_loss()
        length, longest = steps, LIMITS.longest_soak * steps
        while True:
            self._train_until(length)
            validator.watch_own_precision([validator.steps])
            growing = self.recorder.history.warrants_longer_run(first_checkpoint=length == steps)
            if length == longest or not growing:
                break
            length = min(2 * length, longest)
        # A rare validation batch can overflow too, so the soak looks beyond the usual ones.
        if (usual := len(validator.steps)) >= self.built.workload.method.val_batches:
            batches = self._data.one_epoch(self.built.seed, validation=True)
            further = islice(batches, usual, LIMITS.longest_soak * usual)
            validator.watch_own_precision(self.built.validation_steps([one]) for one in further)
        self.recorder.end_soak()

    def take_step(self) -> None:
        recorder, precision = self.recorder, self.built.precision
        batches = islice(self._batches, precision.accumulate)
        steps = self.built.training_steps(batches, recorder.step_number + 1)
        share = precision.accumulate / len(steps)  # under 1 where batches are split
        recorder.begin_step(steps)
        while True:
            for step in steps:
                batch = step.prepare()
                with recorder.forward():
                    loss = step.forward(batch)
                with recorder.backward():
                    precision.backpropagate(
                        loss if share == 1 else loss * share, partial(backward, step)
                    )
            if recorder.should_update():
                with recorder.update():
                    precision.step()
                break
            if self._plan.soak:
                break
            # The reference trains on this batch, so a fair comparison must as well.
            recorder.rewind_step()
        recorder.end_step()

    def _train_until(self, last: int) -> None:
        while self.recorder.step_number < last:
            self.take_step()
            if self.recorder.step_number in (1, last):
                self.recorder.require_finite_state()

    def _take_disturbed_step(self, control: Control) -> None:
        trained = [w for w in self.built.precision.model.parameters() if w.requires_grad]
        disturb(trained, control.disturbance, control.draw)
        self._train_until(1)
        # Where rounding the weights is itself the damage, a control that kept the disturbance
        # would suffer alike, and excuse the recipe.
        disturb(trained, control.disturbance, control.draw, undo=True)
