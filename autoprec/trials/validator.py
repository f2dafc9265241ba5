"""What a run measures between its steps: validation, the score, and the same-step test."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from statistics import fmean, stdev

import torch

from autoprec.core.user_code import UserCodeError, is_device_error, is_out_of_memory
from autoprec.step.layout import Layout
from autoprec.tensors.batches import batch_size
from autoprec.trials.batch_norm import batch_norms, calibrate
from autoprec.trials.model_state import ModelState, disturb, is_matrix, shrink
from autoprec.trials.recorder import RunRecorder, RunStopped
from autoprec.trials.replayable import ReplayableStep, losses_of, module_that_raised, strict_fp32
from autoprec.trials.same_step import compare_same_step, is_cache_stale
from autoprec.verdict.judge import judge
from autoprec.verdict.learning import ruinous
from autoprec.verdict.limits import LIMITS
from autoprec.verdict.measures import Measure, Pair, on_same_weights
from autoprec.verdict.runs import Distance

_NEAR_ZERO = 1e-3  # exactly zero would make 0/0 of a normalisation


class Validator:
    """Writes what it finds to the recorder, and stops the run at a fault."""

    def __init__(
        self, recorder: RunRecorder, steps: Sequence[ReplayableStep], score: ReplayableStep | None
    ) -> None:
        self.steps, self.score = steps, score
        self._recorder, self._model = recorder, recorder.precision.model
        recorder.note(validation_samples=sum(batch_size(step.batch) for step in steps))

    def record_loss_in_fp32(self) -> None:
        recorder = self._recorder
        with strict_fp32(self._model) as layout:
            loss = self._loss(self.steps, layout)
        recorder.note(validation=(*recorder.run.validation, (recorder.step_number, loss)))

    def record_score_in_fp32(self) -> None:
        with strict_fp32(self._model) as layout:
            self._recorder.note(metric=self._score(layout))

    def record_untrained_loss(self, layout: Layout | None = None) -> None:
        """The loss of a model that knows nothing, such as log(classes), if it has one."""
        state = ModelState(self._model)
        try:
            shrink(filter(is_matrix, self._model.parameters()), _NEAR_ZERO)
            if math.isfinite(loss := fmean(losses_of(self.steps, layout))):
                self._recorder.note(untrained_loss=loss)
        except UserCodeError:
            pass
        finally:
            state.restore()

    def watch_own_precision(self, validations: Iterable[Sequence[ReplayableStep]]) -> None:
        """Validate in the recipe's own precision, for a fault to show."""
        with self._usable_statistics():
            for steps in validations:
                self._loss(steps, None)

    def compare_same_step(self, steps: Sequence[ReplayableStep] = ()) -> None:
        """Compare the gradients, by default of the latest steps, and stop if there is no hope."""
        recorder, plan = self._recorder, self._recorder.plan
        steps = steps or recorder.recent_steps
        try:
            if is_cache_stale(steps[0]):
                recorder.current_steps = [steps[0]]
                raise recorder.stop("stale-cache", "stale autocast cache", "forward")
            if found := compare_same_step(steps, recorder.step_number):
                recorder.note(same_steps=(*recorder.run.same_steps, found))
        except (UserCodeError, torch.OutOfMemoryError) as error:  # no fault of the recipe
            recorder.note(same_step_error=str(error).partition("\n")[0])
        if plan.reference and plan.prune and recorder.step_number < plan.steps:
            verdict = judge(Pair(recorder.run, plan.reference, plan.controls), plan.rules)
            if verdict.misses and verdict.controls_wanted <= len(plan.controls):
                raise RunStopped

    def compare_own_precision(self) -> None:
        """Hold the recipe's own validation and score against fp32's, on the final weights."""
        recorder, plan = self._recorder, self._recorder.plan
        with self._usable_statistics() as refreshed:
            own_loss, own_score = self._loss(self.steps, None), self._score(None)
        if refreshed:
            recorder.note(lagging_statistics=True)
        if plan.reference is None or refreshed:
            return
        loss, score = recorder.run.losses[-1], recorder.run.metric
        recorder.note(own_validation=Distance(own_loss - loss))
        if score is not None and own_score is not None:
            recorder.note(own_metric=Distance(score - own_score))
        for found in on_same_weights(recorder.run, plan.reference, plan.rules.tolerances):
            if found.missed and found.measure is Measure.OWN_VALIDATION:
                control = self.scatter(self.steps)
                recorder.note(own_validation=Distance(own_loss - loss, control))
            elif found.missed and self.score:
                recorder.note(own_metric=Distance(found.value, self.scatter([self.score])))

    @contextmanager
    def _usable_statistics(self) -> Iterator[bool]:
        """Early on, batch-norm statistics can lag so far that even fp32 validates absurdly.

        Half precision then overflows, as it will not after an epoch. So for this block they are
        those of the latest batch. After a fault they stay so, for its diagnosis.
        """
        recorder, layers = self._recorder, batch_norms(self._model)
        lagging = False
        if layers and recorder.plan.fp32_fits:
            run = recorder.run
            usual = max(abs(run.train_losses[-1]), abs(run.untrained_loss or 0.0))
            with strict_fp32(self._model) as layout:
                lagging = ruinous(losses_of(self.steps[:1], layout)[0], usual, run)
        if not lagging:
            yield False
            return
        state = ModelState(self._model, weights=False)
        calibrate(recorder.recent_steps[0], layers)
        yield True
        state.restore()

    def _loss(self, steps: Sequence[ReplayableStep], layout: Layout | None) -> float:
        with self._recorder.validating(steps, watched=layout is None):
            losses = losses_of(steps, layout)
            for step, loss in zip(steps, losses, strict=True):
                if not math.isfinite(loss):
                    self._recorder.current_steps = [step]
                    raise self._recorder.stop("non-finite", "NaN in validation")
        return fmean(losses)

    def _score(self, layout: Layout | None) -> float | None:
        if self.score is None:
            return None
        with self._recorder.validating([self.score], watched=layout is None):
            try:
                score = -losses_of([self.score], layout)[0]
            except UserCodeError as error:
                cause = error.__cause__ or error
                in_model = module_that_raised(self._model, cause) is not None
                if layout or in_model or is_out_of_memory(cause) or is_device_error(cause):
                    raise
                # The scoring code's own, and no fault of the recipe.
                self._recorder.note(evaluate_error=str(error).partition("\n")[0])
                return None
            if not math.isfinite(score):
                raise self._recorder.stop("non-finite", f"evaluate() is {score}")
        return score

    def scatter(self, steps: Sequence[ReplayableStep]) -> float:
        """How widely fp32's own result varies when its weights are disturbed by rounding.

        Around its mean, since a loss that every disturbance raises is damage and not noise.
        """
        state, values = ModelState(self._model), []
        for draw in range(LIMITS.controls):
            with strict_fp32(self._model) as layout:
                disturb(
                    self._model.parameters(), self._recorder.plan.recipe.precision.rounding, draw
                )
                values.append(fmean(losses_of(steps, layout)))
            state.restore()
        return stdev(values) if all(map(math.isfinite, values)) else 0.0
