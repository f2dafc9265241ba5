"""A trial: a training run that, if it fails, also says why."""

import math
from functools import cached_property
from itertools import islice
from typing import ClassVar

from autoprec.core.findings import Finding, Phase
from autoprec.core.learning import diverged, loss_exploded, ruinous
from autoprec.core.measures import Comparison, Measure, Pair, movements
from autoprec.core.runs import Diagnosis, Fault, Run
from autoprec.core.verdict import judge
from autoprec.diagnosis import half_optimizer
from autoprec.diagnosis.beyond_precision import bad_data, divergence, in_fp32_too
from autoprec.diagnosis.examination import Examination
from autoprec.diagnosis.replay import replay
from autoprec.trials.bench import Bench
from autoprec.trials.plan import Plan
from autoprec.trials.runner import Runner, carried_out
from autoprec.trials.task import Task
from autoprec.trials.trainee import Moment, Trainee

_OTHER_TRAINING_BATCHES = 4


class Trial(Task[Run]):
    answer_type: ClassVar = Run
    plan: Plan

    def execute(self, bench: Bench) -> Run:
        # A lost second moment ruins the weights, which then hides it: it must be seen at once.
        early: list[Diagnosis | None] = []

        def look_at_optimizer(trainee: Trainee) -> None:
            early.append(half_optimizer.lost_second_moment(trainee))

        with carried_out(bench, self.plan, look_at_optimizer) as runner:
            run = runner.run
            diagnosis = _Inquest(runner, run, next(iter(early), None)).diagnosis()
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


def _unlocated(miss: Comparison, run: Run) -> Diagnosis:
    message = f"{miss.complaint}, but no single op stands out."
    remedy = "Use a mode with more precision."
    phase: Phase | None = "validation"
    if miss.measure is Measure.GRADIENTS:
        phase, message = "backward", f"on the same weights and batch: {message}"
    elif miss.measure not in (Measure.OWN_VALIDATION, Measure.OWN_METRIC):
        phase, message = None, f"{miss.complaint}, though single steps show no op at fault."
        remedy = f"Small errors add up over the steps. {remedy}"
    module = miss.tensor.rpartition(".")[0] if miss.tensor else None
    finding = Finding(
        cause="rounding", phase=phase, step=run.steps, module=module, message=message, remedy=remedy
    )
    return Diagnosis(findings=(finding,))


class _Inquest:
    """Decides which kind of fault a run had, while its model is still at hand."""

    def __init__(self, runner: Runner, run: Run, lost_moment: Diagnosis | None) -> None:
        self._runner, self._run, self._trainee = runner, run, runner.trainee
        self._lost_moment = lost_moment

    def diagnosis(self) -> Diagnosis | None:
        run, plan = self._run, self._runner.plan
        if run.fault:
            # After such an error the CUDA context is lost; a replay would only repeat it.
            return None if "CUDA error" in (run.fault.detail or "") else self._of_fault(run.fault)
        if plan.reference is None:
            return self._divergence() if diverged(run) else None
        pair = Pair(run, plan.reference, plan.controls)
        misses = judge(pair, plan.rules).misses
        return self._of_miss(misses[0], pair) if misses else None

    def _of_fault(self, fault: Fault) -> Diagnosis | None:
        if fault.phase == "optimizer":
            return None if fault.kind == "error" else self._divergence()
        for moment in self._runner.moments:
            examination = self._examination(moment, fault.step)
            fp32 = replay(self._trainee, moment, None, scale=examination.lowest_scale)
            if self._is_diverging:
                return self._divergence()
            if not fp32.clean and (data := bad_data(moment, fault.step)):
                return data
            if not fp32.clean:
                return in_fp32_too(fp32, moment, fault.step)
            if found := examination.of_non_finite(fp32):
                return found.replace(findings=(*found.findings, *self._poisoning(fault)))
        if findings := self._poisoning(fault):
            recipe = self._run.recipe
            kept = (*recipe.keep_fp32, findings[0].module or "")
            remedies = (recipe.replace(keep_fp32=kept),) if all(kept) else ()
            return Diagnosis(findings=findings, remedies=remedies, knobs=("keep_fp32",))
        return None

    def _of_miss(self, miss: Comparison, pair: Pair) -> Diagnosis:
        if self._lost_moment or diverged(self._run):
            return self._divergence()
        if miss.measure in (Measure.OWN_VALIDATION, Measure.OWN_METRIC):
            found = self._examination(self._worst_validation(miss), self._run.steps).of_validation()
        elif miss.measure is Measure.GRADIENTS:
            found = self._of_gradients(miss.tensor)
        elif miss.measure is Measure.UPDATES:
            found = self._of_updates(pair)
        else:  # damage too slight for the same step, unless the controls show that it is chaos
            found = self._of_gradients(None) or self._of_updates(pair)
        return found or _unlocated(miss, self._run)

    def _of_gradients(self, tensor: str | None) -> Diagnosis | None:
        trainee, moment = self._trainee, self._runner.last_training_moments[0]
        examination = self._examination(moment, self._run.steps)
        hidden = examination.of_non_finite(replay(trainee, moment, None))
        return hidden or examination.of_drift(trainee.precision.loss_scale, tensor)

    def _of_updates(self, pair: Pair) -> Diagnosis | None:
        trainee, step = self._trainee, self._run.steps
        if not self._runner.plan.rules.compare_updates:
            return None
        found = half_optimizer.overflowed_second_moment(trainee, step)
        missed = [movement for movement in movements(pair) if movement.missed]
        if missed and not found:
            found = half_optimizer.unlike_updates(trainee, missed, step)
        lost = half_optimizer.lost_updates(trainee, self._runner.last_training_moments[0], step)
        if found and lost and not self._run.recipe.eps:
            return found.replace(findings=lost.findings)  # the same fault, and better evidence
        return found or lost

    def _worst_validation(self, miss: Comparison) -> Moment:
        trainee, moments = self._trainee, self._runner.validation_moments
        if miss.measure is Measure.OWN_METRIC:
            return trainee.scoring(moments)
        own = trainee.validation_losses(moments)
        with trainee.in_strict_fp32() as layout:
            true = trainee.validation_losses(moments, layout)
        return moments[max(range(len(moments)), key=lambda index: own[index] - true[index])]

    def _examination(self, moment: Moment, step: int | None) -> Examination:
        others = [*self._first_moments, self._runner.validation_moments[0]]
        return Examination(
            self._trainee, self._run.recipe, moment, step, others, self._runner.history
        )

    @cached_property
    def _first_moments(self) -> list[Moment]:
        """The first training batches, with dropout draws of their own."""
        trainee = self._trainee
        batches = islice(trainee.job.data.training(trainee.seed), _OTHER_TRAINING_BATCHES)
        return trainee.moments(list(batches), step=-1)

    @cached_property
    def _is_diverging(self) -> bool:
        """Whether the weights are ruined for the batch that training began with, even in fp32."""
        run = self._run
        if not run.train_losses:
            return False
        loss = replay(self._trainee, self._first_moments[0], None).loss
        ruined = not math.isfinite(loss) or ruinous(loss, run.train_losses[0], run)
        return ruined or (run.recipe.precision.half is None and loss_exploded(run))

    def _divergence(self) -> Diagnosis:
        runner = self._runner
        return self._lost_moment or divergence(
            self._run, runner.plan.steps, runner.first_gradient_norm
        )

    def _poisoning(self, fault: Fault) -> tuple[Finding, ...]:
        buffers = self._runner.poisoned_buffers
        if not buffers:
            return ()
        finding = Finding(
            cause="poisoned-statistics",
            phase="forward",
            step=fault.step,
            module=buffers[0].rpartition(".")[0],
            message=f"the forward pass leaves {len(buffers)} of the buffers non-finite, first "
            f"{buffers[0]}. Skipping the update does not undo that, so validation goes wrong.",
            remedy="Cure the overflow. `autoprec.apply(..., guard=True)` also restores buffers.",
        )
        return (finding,)
