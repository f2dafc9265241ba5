"""Diagnosing a single pass with no run behind it, such as a step that the guard saved."""

from pathlib import Path
from typing import ClassVar

from autoprec.core.records import Record
from autoprec.diagnosis.beyond_precision import bad_data, in_fp32_too
from autoprec.diagnosis.replay import replay
from autoprec.diagnosis.step_diagnoser import StepDiagnoser
from autoprec.frontends.model_file.checkpoints import Checkpoint
from autoprec.frontends.model_file.steps import ModelFileStep
from autoprec.recipes.recipe import Recipe
from autoprec.step.saved_step import SavedStep
from autoprec.trials.context import WorkerContext
from autoprec.trials.replayable import ReplayableStep, StepKind
from autoprec.trials.task import Task
from autoprec.verdict.findings import Diagnosis


def diagnose_alone(step: ReplayableStep, update: int | None) -> Diagnosis:
    diagnoser = StepDiagnoser(step, update)
    fp32 = replay(step, None, scale=diagnoser.lowest_scale)
    if not fp32.clean:
        return bad_data(step, update) or in_fp32_too(fp32, step, update)
    return diagnoser.of_non_finite(fp32) or Diagnosis()


class Replayed(Record):
    recipe: Recipe
    step: int
    loss: float
    fp32_loss: float
    diagnosis: Diagnosis
    of: str = "loss"
    """What those two figures are."""


class ReplaySaved(Task[Replayed]):
    answer_type: ClassVar = Replayed
    path: str

    def execute(self, context: WorkerContext) -> Replayed:
        saved = SavedStep.load(Path(self.path))
        with context.numerics(saved.recipe):
            built = context.build(saved.recipe, context.method.seed)
            Checkpoint(Path(self.path), saved.weights).load_weights(built.precision.model)
            example = next(context.workload.data.training(context.method.seed)).content
            batch = saved.batch_like(example)
            step = ModelFileStep(built, StepKind.TRAINING, batch, None, saved.random_state)
            return Replayed(
                recipe=saved.recipe,
                step=saved.step,
                loss=replay(step, saved.recipe).loss,
                fp32_loss=replay(step, None).loss,
                diagnosis=diagnose_alone(step, saved.step),
            )
