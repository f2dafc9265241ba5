"""A trial of a script. The script drives, and each of its calls is reported to the recorder."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from typing import Any, NoReturn

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from autoprec.diagnosis.half_optimizer import lost_second_moment
from autoprec.diagnosis.run_diagnoser import RunDiagnoser, unexplained
from autoprec.emulation.randomness import without_fused_dropout
from autoprec.frontends.script.capture import Capture, Pass, ScriptFailed, raise_
from autoprec.frontends.script.comparison import Comparison
from autoprec.frontends.script.evaluation import CallWatcher
from autoprec.frontends.script.link import Link
from autoprec.frontends.script.losses import Losses
from autoprec.frontends.script.replayed_pass import ScriptStep, through_fsdp
from autoprec.frontends.script.sample import Sample
from autoprec.frontends.script.scoring import Scoring
from autoprec.frontends.script.warm_up import WarmUp
from autoprec.step import ranks
from autoprec.step.precision import scaling
from autoprec.step.rounds import rounds
from autoprec.step.scaler import Scaler, decide_step
from autoprec.step.wrappers import has_lazy_weights
from autoprec.taping.handling import Handling
from autoprec.taping.provenance import Provenance
from autoprec.torch_compat import targets
from autoprec.torch_compat.patching import Function
from autoprec.trials.context import fingerprint_of
from autoprec.trials.course import Course, conditions_of, recipe_for
from autoprec.trials.plan import Plan
from autoprec.trials.recorder import RunRecorder
from autoprec.trials.replayable import StepKind, backward
from autoprec.trials.same_step import gradients_of
from autoprec.trials.unrounded import remember_unrounded
from autoprec.verdict.limits import LIMITS
from autoprec.verdict.runs import Run

_OTHER_TRAINING_PASSES = 4


class ScriptTrial(Capture):
    def __init__(self, link: Link, plan: Plan) -> None:
        super().__init__(
            link,
            recipe_for(plan, link.request.setup.method),
            plan.seed,
            strict=plan.strict,
            compared=plan.calls,
        )
        self._plan, self._method = plan, link.request.setup.method
        self._parts: tuple[RunRecorder, CallWatcher, Comparison] | None = None
        self._losses = Losses(self.models)
        self._scoring = Scoring(self._method, lambda: (self.steps, self.passes))
        self._tape.provenance = Provenance()
        self._sample = Sample(self)
        self._warm_ups: dict[Optimizer, WarmUp] = {}
        self._this_step: list[ScriptStep] = []
        self._pending: list[Pass] = []
        """The passes since any optimizer last stepped."""
        self._first_passes: list[ScriptStep] = []
        self._loss = 0.0
        self._fingerprint = ""
        self._longest_loader = 0
        self._is_measured = False

    def install(self) -> None:
        self.patches.wrap(targets.LOADER_START, self._measuring_epochs)
        if self._plan.seeks_metrics:
            self._scoring.install(self.patches)
        super().install()

    def install_recipe(self) -> None:
        is_first = not self._fingerprint
        if is_first:  # before any cast
            weights = (w for w in self.models.parameters() if not nn.parameter.is_lazy(w))
            self._fingerprint = fingerprint_of(weights, "")
        if self._plan.recipe.precision.half_weights:
            remember_unrounded(self.models)
        super().install_recipe()
        if is_first:
            self.numerics.enter_context(conditions_of(self._plan, self.precision))
        elif not self._plan.soak:
            self.numerics.enter_context(without_fused_dropout(self.models))
        if self._parts and not has_lazy_weights(self.models):
            self._parts[0].follow_model()

    def on_any_call(self, module: nn.Module, how: Handling, arguments: Any) -> None:
        if how.call:
            self._losses.note_call(how.call, module)
            if self.steps and self._losses.is_evaluation(how.call):
                self._scoring.note_evaluation(how, arguments)

    def on_call(self, step: ScriptStep, call: Callable[[], Any]) -> Any:
        self._sample.note_call(step)
        # Before there is an optimizer, a call is a dummy pass or a look at the untrained model.
        if has_lazy_weights(self.models) or not self.models.optimizers:
            return call()
        _, watcher, comparison = self._start()
        if step.kind is StepKind.TRAINING:
            self._begin_step()
        comparison.before_call()
        return watcher.watch(step, call)

    def on_backward(self, found: Pass, backward: Callable[[], None]) -> None:
        recorder, watcher, comparison = self._start()
        if self._is_measured and self._scoring.is_over() and self.link.rank == 0:
            raise _Finished
        self._scoring.note_pass()
        self._sample.note_pass(found)
        self._begin_step()
        self._this_step.append(found.step)
        self._pending.append(found)
        if len(self._first_passes) < _OTHER_TRAINING_PASSES:
            self._first_passes.append(found.step)
        if len(self._this_step) == 1:
            recorder.recent_steps.appendleft(found.step)
        batch = (constant.value for constant in found.step.constants if not constant.is_derived)
        self._fingerprint = fingerprint_of(batch, self._fingerprint)
        if not math.isfinite(found.loss):
            recorder.current_steps = [found.step]
            recorder.require_finite_loss(found.loss)
        watcher.judge()
        redoes = found.step.is_loss and not (self._plan.soak or ranks.state.are_uneven)
        redone = self._redone_after_overflow(recorder, found.step) if redoes else nullcontext()
        with redone, recorder.backward():
            backward()
        if not self._is_measured:
            self._losses.note_pass(found, self.steps, comparison.after_pass(found))

    def on_update(self, optimizer: Optimizer, update: Callable[[], Any]) -> None:
        recorder, _, comparison = self._start()
        self._begin_step()
        self._loss += sum(found.loss for found in self._pending)
        comparison.before_update(self._pending)
        self._pending = []
        if optimizer not in self._warm_ups:
            self._warm_ups[optimizer] = WarmUp(optimizer, self._method.steps // 3)
        with self.precision.stepping(optimizer), self._warm_ups[optimizer].hurried():
            self.meet()
            should_update = recorder.should_update()
            self.meet()
            if should_update:
                comparison.course.before_update()
                with recorder.update():
                    self.precision.update(update)

    def on_step_end(self) -> None:
        recorder, _, comparison = self._start()
        self._sample.note_step()
        if self._is_measured:  # on the way to an evaluation
            return
        recorder.end_step(self._loss)
        self._loss = 0.0
        self._note_so_far(recorder)
        is_first_rank = self.link.rank == 0
        comparison.course.after_step(judges=is_first_rank)
        if self.steps < comparison.course.length:
            return
        if self._plan.seeks_metrics and self._scoring.begin_overtime():
            if is_first_rank:
                with self.aside():
                    self._measure_last(recorder, comparison)
            self._is_measured = True
        elif is_first_rank and not self._soaks_longer(comparison.course):
            raise _Finished

    def conclude(self, error: BaseException | None) -> NoReturn:
        if self.link.rank and error is None:
            self.link.wait_for_the_end()
        self.link.claim()
        self.link.answer(partial(self._result, error))
        profile, recorder = self._sample.profile, self._parts and self._parts[0]
        is_sound = (
            recorder and not recorder.fault and (error is None or isinstance(error, _Finished))
        )
        # Other ranks are waiting in a collective, which NCCL ends after some minutes.
        can_stay = profile and (
            profile.ranks == 1 or profile.is_sharded or profile.hardware.kind == "cpu"
        )
        self.link.offer(serves := bool(is_sound and can_stay and self.link.rank == 0))
        if serves:
            self._sample.serve()
        self.link.wait_for_the_end()

    def follow(self) -> NoReturn:
        self._sample.follow()

    def _result(self, error: BaseException | None) -> Run:
        if self._parts is None:
            raise_(error or self.no_update())
        recorder, watcher, comparison = self._parts
        with self.aside():
            self._note_so_far(recorder)
            recorder.note(
                left_alone=self._losses.left_alone, **self._scoring.results(error is None)
            )
            with recorder.recording():
                self._finish(error)
            self._note_so_far(recorder)
            recorder.note_compilation()
            self._note_limits(recorder, watcher, has_ended=error is None)
            if self.sharding.is_used and not rounds.are_open:
                return recorder.run.replace(diagnosis=recorder.fault and unexplained(recorder.run))
            if worst := comparison.worst_pass:
                recorder.last_training_steps = [worst]
            elif not recorder.last_training_steps:
                recorder.last_training_steps = list(recorder.recent_steps)
            validation = list(recorder.recent_steps)
            if recorder.fault and watcher.latest_evaluation:
                validation = [watcher.latest_evaluation]
            return RunDiagnoser(recorder, lambda: self._first_passes, validation).diagnosed_run()

    def _finish(self, error: BaseException | None) -> None:
        recorder, watcher, comparison = self._start()
        if isinstance(error, ScriptFailed) and self._scoring.may_have_provoked(error.error):
            error = None
        if isinstance(error, ScriptFailed):
            watcher.judge(has_failed=True)
            if calls := self.calls_behind(error.error):
                is_training = calls[-1].kind is StepKind.TRAINING
                recorder.resume_at("forward" if is_training else "validation", calls)
        if error and not isinstance(error, _Finished):
            raise_(error)
        if not self.steps:
            raise self.no_update()
        watcher.judge()
        if not self._is_measured:
            self._measure_last(recorder, comparison)

    def _measure_last(self, recorder: RunRecorder, comparison: Comparison) -> None:
        recorder.step_number = self.steps
        recorder.last_training_steps = self._this_step or list(recorder.recent_steps)
        comparison.finish()
        self._is_measured = True

    def _start(self) -> tuple[RunRecorder, CallWatcher, Comparison]:
        if self._parts is None:
            plan, batches = self._plan, self._method.val_batches
            with torch.inference_mode(False):
                recorder = RunRecorder(self.precision, plan, lost_second_moment)
            batches *= LIMITS.longest_soak if plan.soak else 1
            watcher = CallWatcher(recorder, self.aside, batches)
            self._parts = recorder, watcher, Comparison(recorder, self.models, self.aside)
        return self._parts

    def _begin_step(self) -> None:
        recorder, _, comparison = self._start()
        if recorder.step_number == self.steps:
            self._this_step = []
            recorder.begin_step(self._this_step)
            comparison.before_step()

    @contextmanager
    def _redone_after_overflow(self, recorder: RunRecorder, step: ScriptStep) -> Iterator[None]:
        """Around a backward pass. The reference trains on it, so a fair comparison must as well."""
        precision, scaler = self.precision, self.precision.scaler
        if not (scaler and scaler.settings.dynamic):
            yield
            return
        if self.sharding.is_used:
            yield
            self._redo_through_fsdp(recorder, scaler)
            return
        weights = self.models.named_parameters()
        earlier = {name: w.grad.to_dense().clone() for name, w in weights if w.grad is not None}
        yield
        overflowed = precision.overflowed()
        while overflowed:
            recorder.record_skip(decide_step(scaler, math.inf, None))
            with self.aside():
                found = gradients_of(step, None, scaler.scale)
            failed = torch.tensor(float(found is None), device=precision.layout.device)
            if not (overflowed := bool(ranks.mean(failed))) and found is not None:
                precision.set_gradients(found, earlier)
                recorder.settles_scale()

    def _redo_through_fsdp(self, recorder: RunRecorder, scaler: Scaler) -> None:
        """All the step's passes, since FSDP may have held their gradients back until now."""
        precision = self.precision
        overflowed = precision.overflowed() and all(one.step.is_loss for one in self._pending)
        while overflowed and ranks.is_distributed():
            recorder.record_skip(decide_step(scaler, math.inf, None))
            precision.clear()
            overflowed = False
            with through_fsdp(self):
                for step, _, site, *_ in self._pending:
                    loss = step.forward(step.prepare())
                    precision.backward_from(site, loss, scaling(loss, partial(backward, step)))
                    overflowed |= precision.overflowed()
            if not overflowed:
                recorder.settles_scale()

    def _soaks_longer(self, course: Course) -> bool:
        """Also while the rate rises, or to the script's first evaluation."""
        epoch = math.ceil(self._longest_loader * self.steps / self.passes)
        return course.lengthen(
            is_rising=any(warm_up.is_rising for warm_up in self._warm_ups.values()),
            at_least=0 if self._scoring.has_evaluated else epoch + 1,
        )

    def _note_so_far(self, recorder: RunRecorder) -> None:
        recorder.note(moving_target=self._losses.has_moving_target)
        if not self._is_measured:
            recorder.note(
                fingerprint=self._fingerprint,
                curves=self._losses.curves,
                calls=tuple(self._losses.compared),
            )

    def _note_limits(self, recorder: RunRecorder, watcher: CallWatcher, *, has_ended: bool) -> None:
        warm_ups = self._warm_ups.values()
        caveats = [warm_up.caveat for warm_up in warm_ups]
        if has_ended and self.steps < self._plan.steps:
            caveats.append(
                f"The script ends after {self.steps:,} of the {self._plan.steps:,} steps that a "
                "trial asks for, and was judged on those."
            )
        remarks = [*(warm_up.remark for warm_up in warm_ups), *self._scoring.remarks]
        if watcher.fails_in_fp32:
            remarks.append("A model returns NaN or inf in fp32 too, at a call that no loss uses.")
        if watcher.fails_in_fp32 or self._scoring.has_evaluated:
            recorder.note(evaluates_finitely=not watcher.fails_in_fp32)
        if self._plan.soak and not self._scoring.has_evaluated:
            remarks.append(
                f"No evaluation was watched, since none was seen in steps 1 to {self.steps:,}. One "
                "that has neither `no_grad` nor `eval()`, on a line that training uses, is reduced."
            )
        recorder.note(
            caveats=tuple(dict.fromkeys(filter(None, caveats))),
            remarks=tuple(dict.fromkeys(filter(None, remarks))),
        )

    def _measuring_epochs(self, stock: Function) -> Function:
        def __iter__(loader: DataLoader[Any]) -> Any:
            with suppress(TypeError):  # a stream
                self._longest_loader = max(self._longest_loader, len(loader))
            return stock(loader)

        return __iter__


class _Finished(Exception):
    """The run has reached its length."""
