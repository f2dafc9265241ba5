"""Diagnosing a single pass with no run behind it, such as a step that the guard saved."""

from pathlib import Path
from typing import ClassVar

from autoprec.core.recipe import Recipe
from autoprec.core.records import Record
from autoprec.core.runs import Diagnosis
from autoprec.diagnosis.beyond_precision import bad_data, in_fp32_too
from autoprec.diagnosis.examination import Examination
from autoprec.diagnosis.replay import replay
from autoprec.training.saved_step import SavedStep
from autoprec.trials.bench import Bench
from autoprec.trials.task import Task
from autoprec.trials.trainee import Moment, Trainee
from autoprec.workload.checkpoints import Checkpoint


def examine(trainee: Trainee, moment: Moment, step: int | None) -> Diagnosis:
    examination = Examination(trainee, trainee.precision.recipe, moment, step)
    fp32 = replay(trainee, moment, None, scale=examination.lowest_scale)
    if not fp32.clean:
        return bad_data(moment, step) or in_fp32_too(fp32, moment, step)
    return examination.of_non_finite(fp32) or Diagnosis()


class Replayed(Record):
    recipe: Recipe
    step: int
    loss: float
    fp32_loss: float
    diagnosis: Diagnosis


class ReplaySaved(Task[Replayed]):
    answer_type: ClassVar = Replayed
    path: str

    def execute(self, bench: Bench) -> Replayed:
        saved = SavedStep.load(Path(self.path))
        with bench.numerics(saved.recipe):
            trainee = bench.trainee(saved.recipe, bench.method.seed)
            Checkpoint(Path(self.path), saved.weights).load_weights(trainee.model)
            example = next(bench.job.data.training(bench.method.seed)).content
            moment = Moment(saved.batch_like(example), None, saved.random_state, training=True)
            return Replayed(
                recipe=saved.recipe,
                step=saved.step,
                loss=replay(trainee, moment, saved.recipe).loss,
                fp32_loss=replay(trainee, moment, None).loss,
                diagnosis=examine(trainee, moment, saved.step),
            )
