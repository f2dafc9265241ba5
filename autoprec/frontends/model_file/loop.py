"""The training loop that autoprec supplies for a model file."""

from functools import partial
from itertools import islice

from autoprec.diagnosis.half_optimizer import lost_second_moment
from autoprec.diagnosis.run_diagnoser import RunDiagnoser
from autoprec.frontends.model_file.steps import BuiltModel
from autoprec.trials.batch_norm import calibrate_untrained
from autoprec.trials.course import Course
from autoprec.trials.plan import Plan
from autoprec.trials.recorder import RunRecorder
from autoprec.trials.replayable import backward, strict_fp32
from autoprec.trials.validator import Validator
from autoprec.verdict.limits import LIMITS
from autoprec.verdict.runs import Run

_OTHER_TRAINING_BATCHES = 4


class ModelFileLoop:
    def __init__(self, built: BuiltModel, plan: Plan) -> None:
        self._built, self._plan, self._data = built, plan, built.workload.data
        self._recorder = RunRecorder(built.precision, plan, lost_second_moment)
        validation = built.validation_steps(self._data.validation(built.seed))
        self._validator = Validator(self._recorder, validation, built.score_step(validation))
        self._course = Course(self._recorder, self._validator.compare_same_step, self._validate)
        self._batches = self._data.training(built.seed)

    def run(self) -> Run:
        built, recorder, course, validator = (
            self._built,
            self._recorder,
            self._course,
            self._validator,
        )
        with recorder.recording():
            self._look_at_untrained_model()
            course.begin()
            while recorder.step_number < course.length:
                self._take_step()
                course.after_step()
                if self._plan.soak and recorder.step_number == course.length:
                    validator.watch_own_precision([validator.steps])
                    course.lengthen()
            self._look_at_trained_model()
            course.finish()
        recorder.note(fingerprint=built.fingerprint, numpy_of_bf16=built.numpy_of_bf16)
        recorder.note_compilation()
        first_steps = partial(built.first_training_steps, _OTHER_TRAINING_BATCHES)
        return RunDiagnoser(recorder, first_steps, validator.steps, validator.score).diagnosed_run()

    def _take_step(self) -> None:
        recorder, precision = self._recorder, self._built.precision
        batches = islice(self._batches, precision.accumulate)
        steps = self._built.training_steps(batches, recorder.step_number + 1)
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
                self._course.before_update()
                with recorder.update():
                    precision.step()
                break
            if self._plan.soak:
                precision.advance_schedule()
                break
            # The reference trains on this batch, so a fair comparison must as well.
            recorder.rewind_step()
        recorder.end_step()

    def _look_at_untrained_model(self) -> None:
        if self._plan.soak:
            self._validator.record_untrained_loss()
        elif self._plan.fp32_fits:
            calibrate_untrained(self._built.first_training_steps(1)[0])
            self._validator.record_loss_in_fp32()
            with strict_fp32(self._built.precision.model) as layout:
                self._validator.record_untrained_loss(layout)

    def _validate(self, checkpoints: set[int]) -> None:
        for _ in checkpoints if self._plan.fp32_fits else ():
            self._validator.record_loss_in_fp32()
        if 1 in checkpoints and not self._plan.strict:
            self._validator.watch_own_precision([self._validator.steps])

    def _look_at_trained_model(self) -> None:
        built, validator, usual = self._built, self._validator, len(self._validator.steps)
        if not self._plan.soak:
            if self._plan.fp32_fits:
                validator.record_score_in_fp32()
            if not self._plan.strict:
                validator.compare_own_precision()
        elif usual >= built.workload.method.val_batches:
            # A rare validation batch can overflow too, so the soak looks beyond the usual ones.
            batches = self._data.one_epoch(built.seed, validation=True)
            further = islice(batches, usual, LIMITS.longest_soak * usual)
            validator.watch_own_precision(built.validation_steps([one]) for one in further)
