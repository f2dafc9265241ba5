"""A trial: a training run that, if it fails, also says why."""

from typing import ClassVar

from autoprec.diagnosis.half_optimizer import lost_second_moment
from autoprec.diagnosis.run_diagnoser import RunDiagnoser
from autoprec.frontends.model_file.loop import run_plan
from autoprec.trials.context import WorkerContext
from autoprec.trials.plan import Plan
from autoprec.trials.task import Task
from autoprec.verdict.findings import Diagnosis, Finding
from autoprec.verdict.runs import Run

_OTHER_TRAINING_BATCHES = 4


class Trial(Task[Run]):
    answer_type: ClassVar = Run
    trains: ClassVar = True
    plan: Plan

    def execute(self, context: WorkerContext) -> Run:
        # A lost second moment ruins the weights, which then hides it: it must be seen at once.
        early: list[Diagnosis | None] = []
        with run_plan(context, self.plan, lambda p: early.append(lost_second_moment(p))) as loop:
            diagnoser = RunDiagnoser(
                loop.recorder,
                first_steps=lambda: loop.built.first_training_steps(_OTHER_TRAINING_BATCHES),
                validation=loop.validator.steps,
                score=loop.validator.score,
                lost_second_moment=next(iter(early), None),
            )
            return with_diagnosis(loop.recorder.run, diagnoser.diagnosis())


def with_diagnosis(run: Run, diagnosis: Diagnosis | None) -> Run:
    if diagnosis is None and run.fault:
        diagnosis = unexplained(run)
    if diagnosis is None:
        return run
    mode = str(run.recipe.precision)
    findings = tuple(finding.replace(precision=mode) for finding in diagnosis.findings)
    return run.replace(diagnosis=diagnosis.replace(findings=findings))


def unexplained(run: Run) -> Diagnosis:
    """For a fault that a replay cannot show, the fault itself is the finding."""
    assert run.fault is not None
    fault = run.fault
    problem = (fault.detail or fault.summary).rstrip(".")
    unlocated = "" if fault.source else "; a replay of that step did not show where"
    finding = Finding(
        cause=fault.cause,
        precision=str(run.recipe.precision),
        phase=fault.phase,
        step=fault.step,
        source=fault.source,
        message=f"the trial {fault.detail}." if fault.is_accident else f"{problem}{unlocated}.",
    )
    return Diagnosis(findings=(finding,))
