"""Diagnosing a single pass with no run behind it, such as a step that the guard saved."""

import math
from pathlib import Path
from typing import ClassVar

from autoprec.core.records import Record
from autoprec.diagnosis.beyond_precision import bad_data, in_fp32_too
from autoprec.diagnosis.replay import replay
from autoprec.diagnosis.step_diagnoser import StepDiagnoser
from autoprec.recipes.recipe import Recipe
from autoprec.step.saved_step import SavedStep
from autoprec.trials.context import WorkerContext
from autoprec.trials.replayable import ReplayableStep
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
            steps = context.saved_steps(saved, Path(self.path))
            diagnoses = (diagnose_alone(step, saved.step) for step in steps)
            return Replayed(
                recipe=saved.recipe,
                step=saved.step,
                loss=math.fsum(replay(step, saved.recipe).loss for step in steps),
                fp32_loss=math.fsum(replay(step, None).loss for step in steps),
                diagnosis=next((found for found in diagnoses if found.findings), Diagnosis()),
                of="mean output" if context.setup.script else "loss",
            )
