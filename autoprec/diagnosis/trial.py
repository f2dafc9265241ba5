"""A trial: a training run that, if it fails, also says why."""

import math
from itertools import islice
from typing import ClassVar

from autoprec.core.findings import Finding
from autoprec.core.runs import Diagnosis, Run
from autoprec.core.verdict import BLOW_UP, Pair, diverged, judge, loss_exploded
from autoprec.diagnosis import half_optimizer
from autoprec.diagnosis.beyond_precision import bad_data, divergence, in_fp32_too
from autoprec.diagnosis.examination import Examination
from autoprec.diagnosis.replay import replay
from autoprec.trials.bench import Bench
from autoprec.trials.runner import Plan, Runner, carried_out
from autoprec.trials.task import Task
from autoprec.trials.trainee import Moment

_OTHER_TRAINING_BATCHES = 4
# Beyond this the arithmetic is the likelier culprit, even with a half-precision optimizer.
_GROSS_GRADIENT_ERROR = 0.2


class Trial(Task[Run]):
    answer_type: ClassVar = Run
    plan: Plan

    def execute(self, bench: Bench) -> Run:
        with carried_out(bench, self.plan) as runner:
            run = runner.run
            # After an error the CUDA context may be lost; the replay would only repeat it.
            lost = run.fault and run.fault.detail and "CUDA error" in run.fault.detail
            diagnosis = None if lost else _diagnose(runner, run)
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
    causes = {"error": "unsupported", "headroom": "overflow", "collapse": "overflow"}
    finding = Finding(
        cause=causes.get(fault.kind, fault.kind),
        precision=str(run.recipe.precision),
        phase=fault.phase,
        step=fault.step,
        message=f"the trial {fault.detail}."
        if fault.is_accident
        else f"{fault.detail or fault.summary}; a replay of that step did not show where.",
    )
    return Diagnosis(findings=(finding,))


def _diagnose(runner: Runner, run: Run) -> Diagnosis | None:
    plan = runner.plan
    if run.fault and run.fault.kind != "behind":
        return _of_fault(runner, run)
    if plan.reference is None:
        return divergence(run, plan.steps, runner.first_gradient_norm) if diverged(run) else None
    status = judge([Pair(run, plan.reference)], plan.limits).status
    return None if status == "passed" else _of_gap(runner, run, failed=status == "failed")


def _of_fault(runner: Runner, run: Run) -> Diagnosis | None:
    assert run.fault is not None
    trainee, step = runner.trainee, run.fault.step
    if run.fault.phase == "optimizer":
        explained = half_optimizer.lost_second_moment(trainee, step)
        if explained or run.fault.kind == "error":
            return explained
        return divergence(run, runner.plan.steps, runner.first_gradient_norm)

    others = _other_moments(runner)
    for moment in runner.moments:
        examination = Examination(trainee, run.recipe, moment, step, others, runner.history)
        fp32 = replay(trainee, moment, None, scale=examination.lowest_scale)
        if not fp32.clean and (data := bad_data(moment, step)):
            return data
        if _is_diverging(runner, run, others[0]):
            explained = half_optimizer.lost_second_moment(trainee, step)
            return explained or divergence(run, runner.plan.steps, runner.first_gradient_norm)
        if not fp32.clean:
            return in_fp32_too(fp32, moment, step)
        if diagnosis := examination.of_non_finite(fp32):
            return diagnosis.replace(findings=(*diagnosis.findings, *_poisoning(runner, step)))
    if findings := _poisoning(runner, step):
        kept = (*run.recipe.keep_fp32, findings[0].module or "")
        remedies = (run.recipe.replace(keep_fp32=kept),) if all(kept) else ()
        return Diagnosis(findings=findings, remedies=remedies, knobs=("keep_fp32",))
    return None


def _of_gap(runner: Runner, run: Run, *, failed: bool) -> Diagnosis:
    trainee, moment = runner.trainee, runner.last_training_moments[0]
    examination = Examination(trainee, run.recipe, moment, run.steps)
    diagnosis = examination.of_drift(trainee.precision.loss_scale)
    error = diagnosis.gradient_error
    if not failed:
        return diagnosis
    if run.recipe.precision.half_optimizer and (error or 0.0) < _GROSS_GRADIENT_ERROR:
        in_optimizer = (
            half_optimizer.overflowed_second_moment(trainee, run.steps)
            or half_optimizer.lost_second_moment(trainee, run.steps)
            or half_optimizer.lost_updates(trainee, moment, run.steps)
        )
        if in_optimizer:
            return in_optimizer.replace(gradient_error=error)
    if diagnosis.findings:
        return diagnosis
    if diverged(run):
        return divergence(run, runner.plan.steps, runner.first_gradient_norm)
    agreement = "" if error is None else f"; on one batch the gradients are {error:.1%} off"
    finding = Finding(
        cause="rounding",
        step=run.steps,
        message=f"training falls behind fp32, but no single op stands out{agreement}.",
        remedy="Small errors add up over the steps. Use a mode with more precision.",
    )
    return diagnosis.replace(findings=(finding,))


def _other_moments(runner: Runner) -> list[Moment]:
    """Dropout draws and eval mode move the peaks, so a cure must hold for those too."""
    trainee = runner.trainee
    batches = islice(trainee.job.data.training(trainee.seed), _OTHER_TRAINING_BATCHES)
    return [*trainee.moments(list(batches), step=-1), runner.validation_moments[0]]


def _is_diverging(runner: Runner, run: Run, first_moment: Moment) -> bool:
    """Whether the weights are ruined for the batch that training began with, even in fp32."""
    if not run.train_losses:
        return False
    start = run.train_losses[0]
    loss = replay(runner.trainee, first_moment, None).loss
    ruined = not math.isfinite(loss) or loss - start > BLOW_UP * abs(start)
    return ruined or (run.recipe.precision.half is None and loss_exploded(run))


def _poisoning(runner: Runner, step: int | None) -> tuple[Finding, ...]:
    if not runner.poisoned_buffers:
        return ()
    first = runner.poisoned_buffers[0]
    finding = Finding(
        cause="poisoned-statistics",
        phase="forward",
        step=step,
        module=first.rpartition(".")[0],
        message=f"this forward pass leaves {len(runner.poisoned_buffers)} buffers non-finite, "
        f"first {first}. Skipping the update does not undo that, so every later validation "
        "would be NaN.",
        remedy="Cure the overflow. `autoprec.apply(..., guard=True)` also restores the buffers.",
    )
    return (finding,)
