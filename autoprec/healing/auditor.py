"""Making audits in the middle of a real run, which must neither notice them nor end in one."""

import math
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from typing import NamedTuple

import torch

from autoprec.core.errors import AutoprecError
from autoprec.core.user_code import is_out_of_memory, one_line
from autoprec.emulation.randomness import paired_randomness
from autoprec.healing.audit import Audit, CallAudit, Judgement, PassAudit, Repair
from autoprec.healing.budget import Budget
from autoprec.healing.front_end import Loop
from autoprec.healing.telling import unheard
from autoprec.trials.aside import activations_on_host
from autoprec.trials.replayable import losses_of, strict_fp32
from autoprec.trials.same_step import Gradients, SameStepTest, gradients_of
from autoprec.trials.taped_step import TapedStep
from autoprec.verdict.limits import LIMITS
from autoprec.verdict.measures import Comparison

_QUIRKY_STEPS = 5  # an initialisation's quirks, such as layer scales of 1e-6, are gone after these
_RECENT_STEPS = 25
_USUAL_GROWTH = 1.5
_MOST_RESCALINGS, _MOST_FAILURES = 3, 3


class Answer(NamedTuple):
    judgement: Judgement
    repair: Repair | None = None
    cause: str | None = None
    """Why fp32 fails, or why no audit can be made, when that is to be told."""


class Auditor:
    def __init__(self, loop: Loop, budget: Budget) -> None:
        self._loop, self._budget = loop, budget
        self.audits = 0
        self.doubts: dict[Hashable, int] = {}
        """For each kind of pass that has missed once, how many more to look at."""
        self._usual: dict[Hashable, float] = {}
        """For each kind, the error that a control has last cleared."""
        self._rescalings = self._failures = self._failures_of_fp32 = 0
        self._overflowed_at = -math.inf
        self._saves_memory = False
        self.trusts_eps = True
        """A gradient under the optimizer's eps moves nothing, unless the script magnifies it."""

    def of_call(self, step: TapedStep, number: int) -> Answer:
        def examine() -> Answer:
            audit = CallAudit(step, number)
            return self._answer(audit, audit.judge(), may_rescale=False)

        return self._made(step, examine)

    def of_pass(self, step: TapedStep, number: int, kind: Hashable, *, has_failed: bool) -> Answer:
        def is_usual(miss: Comparison) -> bool:
            is_quirk = miss.tensor is not None and self._budget.steps < _QUIRKY_STEPS
            return is_quirk or miss.excess <= _USUAL_GROWTH * self._usual.get(kind, 0.0)

        def examine() -> Answer:
            test = SameStepTest(
                self._loop.precision, saves_memory=self._saves_memory, has_floors=self.trusts_eps
            )
            try:
                audit = PassAudit(step, number, test)
                judgement = audit.judge(has_failed=has_failed, is_usual=is_usual)
                judgement = self._with_earlier_batches(kind, audit, judgement)
                may_rescale = self._rescalings < _MOST_RESCALINGS
                return self._answer(audit, judgement, may_rescale=may_rescale)
            finally:
                test.state.restore()

        return self._made(step, examine)

    def redone(self, step: TapedStep, scale: float | None) -> tuple[float, Gradients] | None:
        """Its loss and gradients under the present recipe, or with no scale in fp32."""
        with (
            suppress(AutoprecError, torch.OutOfMemoryError),
            self._set_aside(pairs=False),
            nullcontext() if scale else strict_fp32(step.precision.model) as layout,
        ):
            found = gradients_of(step, layout, scale or 1.0, saves_memory=self._saves_memory)
            return None if found is None else (losses_of([step], layout)[0], found)
        return None

    def _with_earlier_batches(
        self, kind: Hashable, audit: PassAudit, judgement: Judgement
    ) -> Judgement:
        """A flipped ReLU or a rerouted token shows on one batch, and damage on most."""
        doubts, precision = self.doubts.pop(kind, 0), self._loop.precision
        if judgement is Judgement.NOT_FINITE and precision.scaler and precision.is_loss_finite():
            # One batch of huge gradients is skipped, and must not pull the scale down for all.
            steps = self._budget.steps
            is_first, self._overflowed_at = steps > self._overflowed_at + _RECENT_STEPS, steps
            return Judgement.UNDECIDED if is_first else judgement
        if judgement is Judgement.MISSES and not doubts and audit.excess < LIMITS.gross_miss:
            self.doubts[kind] = LIMITS.same_step_batches - 1
            return Judgement.UNDECIDED
        if judgement is Judgement.HEALTHY and doubts > 1:
            self.doubts[kind] = doubts - 1
        if judgement is Judgement.HEALTHY and audit.excess and audit.comparison:
            self._usual[kind] = audit.comparison.excess
        return judgement

    def _answer(self, audit: Audit, judgement: Judgement, *, may_rescale: bool) -> Answer:
        if judgement is Judgement.FAILS_IN_FP32:
            self._failures_of_fp32 += 1
            is_to_be_told = math.log10(self._failures_of_fp32).is_integer()
            return Answer(judgement, cause=audit.why_fp32_fails() if is_to_be_told else None)
        if judgement not in (Judgement.MISSES, Judgement.NOT_FINITE):
            return Answer(judgement)
        with self._budget.exempt():
            repair = audit.repair(may_rescale=may_rescale)
        self._rescalings += bool(repair.recipe and audit.rescales(repair.recipe))
        return Answer(judgement, repair)

    def _made(self, step: TapedStep, examine: Callable[[], Answer]) -> Answer:
        pairs = step.may_have_drawn(step.precision.layout.device)
        try:
            with self._budget.spending(), self._set_aside(pairs=pairs):
                answer = examine()
        except Exception as error:
            if self._saves_memory or not any(map(is_out_of_memory, (error, error.__cause__))):
                self._failures += 1
                is_lasting = self._failures >= _MOST_FAILURES
                cause = one_line(error.__cause__ or error) if is_lasting else None
                return Answer(Judgement.IMPOSSIBLE, cause=cause)
        else:
            self.audits, self._failures = self.audits + 1, 0
            return answer
        self._saves_memory = True  # out here, where the exception no longer holds its tensors
        return self._made(step, examine)

    @contextmanager
    def _set_aside(self, *, pairs: bool) -> Iterator[None]:
        model, device = self._loop.precision.model, self._loop.precision.layout.device
        with ExitStack() as stack:
            stack.enter_context(unheard())
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.enter_context(self._loop.aside())
            if pairs:
                stack.enter_context(paired_randomness(model, device.type))
            if self._saves_memory:
                stack.enter_context(activations_on_host())
            yield
