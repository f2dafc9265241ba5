"""Deciding which kind of fault a recorded run had, while its model is still at hand."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property

from autoprec.diagnosis import half_optimizer
from autoprec.diagnosis.autocast_cache import cache_at_fault
from autoprec.diagnosis.beyond_precision import bad_data, divergence, in_fp32_too
from autoprec.diagnosis.fp8_rounding import fp8_at_fault
from autoprec.diagnosis.replay import replay
from autoprec.diagnosis.step_diagnoser import StepDiagnoser
from autoprec.recipes.knobs import Problem
from autoprec.trials.recorder import RunRecorder
from autoprec.trials.replayable import ReplayableStep, losses_of, strict_fp32
from autoprec.verdict.findings import Diagnosis, Fault, Finding, Phase
from autoprec.verdict.judge import judge
from autoprec.verdict.learning import diverged, loss_exploded, ruinous
from autoprec.verdict.limits import LIMITS
from autoprec.verdict.measures import Comparison, Measure, Pair, movements, rounding_noise
from autoprec.verdict.runs import Run


class RunDiagnoser:
    def __init__(
        self,
        recorder: RunRecorder,
        first_steps: Callable[[], Sequence[ReplayableStep]],
        validation: Sequence[ReplayableStep] = (),
        score: ReplayableStep | None = None,
    ) -> None:
        """`first_steps` gives those that training began with. Only a failed run asks for them."""
        self._recorder, self._run, self._precision = recorder, recorder.run, recorder.precision
        self._load_first_steps, self._validation, self._score = first_steps, validation, score
        self._lost_moment = recorder.early_diagnosis

    def diagnosed_run(self) -> Run:
        run, diagnosis = self._run, self.diagnosis()
        if diagnosis is None and run.fault:
            diagnosis = unexplained(run)
        if diagnosis is None:
            return run
        mode = str(run.recipe.precision)
        findings = tuple(finding.replace(precision=mode) for finding in diagnosis.findings)
        return run.replace(diagnosis=diagnosis.replace(findings=findings))

    def diagnosis(self) -> Diagnosis | None:
        run, plan = self._run, self._recorder.plan
        if run.fault:
            return self._of_fault(run.fault)
        if plan.reference is None:
            return self._divergence() if diverged(run) else None
        pair = Pair(run, plan.reference, plan.controls)
        misses = judge(pair, plan.rules).misses
        return self._of_miss(misses[0], pair) if misses else None

    def _of_fault(self, fault: Fault) -> Diagnosis | None:
        if fault.kind == "stale-cache":
            return cache_at_fault(self._recorder.current_steps[0], fault.step)
        if fault.phase == "optimizer":
            return None if fault.kind == "error" else self._divergence()
        for step in self._recorder.current_steps:
            diagnoser = self._diagnoser(step, fault.step)
            fp32 = replay(step, None, scale=diagnoser.lowest_scale)
            if self._is_diverging:
                return self._divergence()
            if not fp32.clean and (data := bad_data(step, fault.step)):
                return data
            if not fp32.clean:
                return in_fp32_too(fp32, step, fault.step)
            if found := diagnoser.of_non_finite(fp32):
                return found.replace(findings=(*found.findings, *self._poisoning(fault)))
        if findings := self._poisoning(fault):
            recipe = self._run.recipe
            kept = (*recipe.keep_fp32, findings[0].module or "")
            remedies = (recipe.replace(keep_fp32=kept),) if all(kept) else ()
            return Diagnosis(findings=findings, remedies=remedies, problems=(Problem.IN_A_MODULE,))
        return None

    def _of_miss(self, miss: Comparison, pair: Pair) -> Diagnosis:
        if self._lost_moment or diverged(self._run):
            return self._divergence()
        if in_fp8 := fp8_at_fault(self._recorder.last_training_steps[0], self._run.steps):
            return in_fp8
        if miss.measure in (Measure.OWN_VALIDATION, Measure.OWN_METRIC):
            step, update = self._worst_validation(miss), self._run.steps
            found = cache_at_fault(step, update) or self._diagnoser(step, update).of_validation()
        elif miss.measure is Measure.GRADIENTS:
            found = self._of_gradients(miss.tensor)
        elif miss.measure is Measure.UPDATES:
            found = self._of_updates(pair)
        else:  # damage too slight for the same step, unless the controls show that it is chaos
            found = self._of_gradients(None) or self._of_updates(pair)
        if miss.measure is Measure.REPORTED and any(one.in_half for one in self._run.metrics):
            found = found or _own_autocast_at_fault(miss, self._run)
        return half_optimizer.with_small_updates(
            found or _unlocated(miss, self._run), self._run.recipe
        )

    def _of_gradients(self, tensor: str | None) -> Diagnosis | None:
        step = self._recorder.last_training_steps[0]
        diagnoser = self._diagnoser(step, self._run.steps)
        hidden = diagnoser.of_non_finite(replay(step, None))
        found = hidden or cache_at_fault(step, self._run.steps)
        return found or diagnoser.of_drift(self._precision.scale_of_a_pass, tensor)

    def _of_updates(self, pair: Pair) -> Diagnosis | None:
        precision, update = self._precision, self._run.steps
        if not self._recorder.plan.rules.compare_updates:
            return None
        found = half_optimizer.overflowed_second_moment(precision, update)
        missed = [movement for movement in movements(pair) if movement.missed]
        step = self._recorder.last_training_steps[0]
        if outside := half_optimizer.lost_outside_the_optimizer(step, missed, update):
            return outside
        if missed and not found:
            found = half_optimizer.unlike_updates(precision, missed, update)
        lost = half_optimizer.lost_updates(step, update)
        if found and lost and not self._run.recipe.eps:
            # The same fault, with better evidence but a vaguer place.
            module = found.findings[0].module
            evidence = lost.findings[0]
            return found.replace(findings=(evidence.replace(module=module or evidence.module),))
        return found or lost

    def _worst_validation(self, miss: Comparison) -> ReplayableStep:
        if miss.measure is Measure.OWN_METRIC and self._score:
            return self._score
        steps, own = self._validation, losses_of(self._validation)
        with strict_fp32(self._precision.model) as layout:
            true = losses_of(steps, layout)
        return steps[max(range(len(steps)), key=lambda index: own[index] - true[index])]

    def _diagnoser(self, step: ReplayableStep, update: int | None) -> StepDiagnoser:
        others = [*self._first_steps, *self._validation[:1]]
        sensitive = [name for found in self._run.same_steps for name in found.sensitive]
        return StepDiagnoser(step, update, others, self._recorder.history, sensitive)

    @cached_property
    def _first_steps(self) -> Sequence[ReplayableStep]:
        return self._load_first_steps()

    @cached_property
    def _is_diverging(self) -> bool:
        """Whether the weights are ruined for the batch that training began with, even in fp32."""
        run = self._run
        if not run.train_losses:
            return False
        loss = replay(self._first_steps[0], None).loss
        ruined = not math.isfinite(loss) or ruinous(loss, run.train_losses[0], run)
        return ruined or (not run.recipe.precision.half and loss_exploded(run))

    def _divergence(self) -> Diagnosis:
        recorder = self._recorder
        return self._lost_moment or divergence(
            self._run, recorder.plan.steps, recorder.first_gradient_norm
        )

    def _poisoning(self, fault: Fault) -> tuple[Finding, ...]:
        buffers = self._recorder.poisoned_buffers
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


def _own_autocast_at_fault(miss: Comparison, run: Run) -> Diagnosis:
    finding = Finding(
        cause="rounding",
        phase="validation",
        step=run.steps,
        message=f"{miss.complaint} in fp32. The training steps agree with fp32's, but the script "
        "evaluates in half precision, by its own autocast or its framework's.",
        remedy="Evaluate in fp32: take the evaluation out of that autocast.",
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
        why = "Small errors add up over the steps."
        if (noise := rounding_noise(run)) > LIMITS.coarse_distance:
            why = (
                f"Rounding the weights alone moves the gradients by {noise:.0%}: look for weights "
                "that are far larger than their differences, and keep their module in fp32."
            )
        remedy = f"{why} {remedy}"
    module = miss.tensor.rpartition(".")[0] if miss.tensor else None
    finding = Finding(
        cause="rounding", phase=phase, step=run.steps, module=module, message=message, remedy=remedy
    )
    return Diagnosis(findings=(finding,))
