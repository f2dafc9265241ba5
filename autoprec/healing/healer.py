"""What a real run does about its audits: when to make one, and what follows from each verdict."""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field

from torch import Tensor

from autoprec.core.wording import counted
from autoprec.healing.audit import Judgement, Repair
from autoprec.healing.auditor import Answer, Auditor
from autoprec.healing.budget import Budget
from autoprec.healing.front_end import Loop
from autoprec.healing.recording import Recording
from autoprec.healing.rewind import Rewinder
from autoprec.healing.signs import Signs
from autoprec.healing.stall import Skips, Stalled
from autoprec.healing.telling import tell, what_changes
from autoprec.recipes.modes import Mode
from autoprec.recipes.recipe import Recipe
from autoprec.step import ranks
from autoprec.torch_compat.compiler import is_observed
from autoprec.torch_compat.fsdp import units
from autoprec.trials.taped_step import TapedStep

_ALERT_STEPS, _HELD_STEPS, _LONGEST_HOLD = 25, 50, 500
_LONGEST_ROUND = 16
_MOST_REPAIRS = 50


@dataclass
class _Round:
    """Steps that are taped, until each optimizer has stepped and each kind of pass is audited."""

    audited: set[Hashable] = field(default_factory=set)
    optimizers: set[int] = field(default_factory=set)
    steps: int = 0


@dataclass
class _News:
    """What one rank has found in a step, and all must act on at its end."""

    remedies: dict[Recipe | None, str | None] = field(default_factory=dict)
    """Each with what is still to be told of it."""
    scale: float | None = None
    fails_in_fp32: bool = False
    is_loss_beside_the_point: bool = False
    drops_step: bool = False
    wants_audit: bool = False
    due: int = 0


class Healer:
    """Each rank audits and repairs its own pass. What they find is shared when the step ends."""

    def __init__(self, loop: Loop, *, rewinds: bool = False) -> None:
        self._loop, precision = loop, loop.precision
        assert precision.guard
        self._guard = precision.guard
        self._guard.listener = self
        self.is_auditing = precision.recipe.precision is not Mode.FP32
        self.is_quiet = False
        """Nothing is to be done in this step, unless it goes wrong."""
        self.recording: Recording | None = None
        self.skips, self._budget, self.signs = Skips(), Budget(), Signs()
        self._auditor, self._repairs = Auditor(loop, self._budget), 0
        self._rewinder = Rewinder(precision) if rewinds else None
        self._round: _Round | None = _Round()
        self._news: _News | None = None
        self._shared: list[_News] = []
        self._alert_until = self._held_until = self._held_since = 0
        self._tapes_early = False
        """The loss has come from weights by some way that begins before any call of a model."""

    @property
    def has_news(self) -> bool:
        return self._news is not None

    def ask(self) -> None:
        """For an audit of the pass in progress, or of the next."""
        self._round, self.is_quiet = self._round or _Round(), False
        self._round.audited.clear()

    def alert(self) -> None:
        """Tape the next steps, so that one which fails can be audited."""
        if not self._loop.precision.holds_scale:
            self._alert_until, self.is_quiet = self._budget.steps + _ALERT_STEPS, False

    def note_batch(self, kind: Hashable, tensors: Sequence[Tensor]) -> None:
        if self.signs.is_new(kind, tensors):
            self.ask()

    def start_recording(self) -> None:
        if not self.recording and self._wants_a_tape:
            with self._budget.spending():
                self.recording = Recording(self._loop, self._budget)

    def stop_recording(self) -> None:
        if self.recording and self.recording.close():
            self.recording = None

    def backward(self, loss: Tensor, backward: Callable[[], None]) -> None:
        if not self.recording:
            backward()
            return
        with self.recording.backward(loss, self._loop.precision.scale_of_a_pass) as step:
            backward()
            # A FLOP counter of the user's would count the replays too.
            if (step.is_loss or step.cotangents) and self.is_auditing and not is_observed():
                self._tapes_early |= not step.is_loss
                self._after_pass(step)
                if self._round and self._auditor.trusts_eps:
                    self.signs.note_gradients(self._loop.precision.updater.gradients())

    def examine_call(self, step: TapedStep) -> Judgement:
        """One that has raised or is not finite. After `NOT_FINITE`, it has been repaired."""
        answer = self._auditor.of_call(step, self._guard.step)
        self._act_on(answer)
        return answer.judgement

    def share_repairs(self) -> bool:
        """On all ranks together, in the middle of a step. Whether any has found one."""
        self._adopt_all(shared := ranks.gathered(self._news or _News()))
        return any(news.remedies for news in shared)

    def hear(self, loss: float, *, is_skipped: bool, has_news: bool) -> bool:
        """From the guard, on all ranks together. Returns whether a skip was the healer's doing."""
        if ranks.state.is_alone:
            return False
        self.skips.add(is_skipped=is_skipped)
        if self._rewinder:
            self._rewinder.hear(self._guard.step, loss)
        comeback = self._guard.comeback
        if is_skipped and not (math.isfinite(loss) and comeback and not comeback.is_sinking):
            self.alert()
        elif self.signs.has_loss_risen(loss):
            self.on_sign()
        if not has_news:
            return False
        news, self._news = self._news or _News(), None
        self._shared += (shared := ranks.gathered(news))
        return any(one.drops_step for one in shared)

    def hear_of_a_clean_step(self, loss: float, optimizer: object) -> None:
        """While it `is_quiet`, in place of the guard's news and of `updating`."""
        self.hear(loss, is_skipped=False, has_news=False)
        self._between_steps(optimizer)

    def on_sign(self) -> None:
        if self.is_auditing and not self._round and self._budget.take_spare():
            self._own_news().wants_audit = True
            self.signs.reset()

    @contextmanager
    def updating(self, optimizer: object) -> Iterator[None]:
        """Around the end of a step, skipped or not."""
        gradients = self._loop.precision.updater.gradients
        with self.recording.tape.paused() if self.recording else nullcontext():
            self.signs.glance_at(gradients)
            if self.signs.were_magnified(gradients):
                self._auditor.trusts_eps, self._own_news().wants_audit = False, True
            yield
        if not ranks.state.is_alone:
            self._between_steps(optimizer)

    def summary(self) -> str:
        parts = [f"{counted(self.skips.steps, 'step')}, {self.skips.total:,} skipped"]
        if audits := self._auditor.audits:
            parts.append(f"{counted(audits, 'audit')} in {self._budget.share:.1%} of the time")
            parts.append(counted(self._repairs, "repair"))
        if self._rewinder:
            parts.append(counted(self._rewinder.rewinds, "rewind"))
        return f"{'; '.join(parts)}."

    @property
    def _wants_a_tape(self) -> bool:
        return self.is_auditing and bool(self._round or self._budget.steps < self._alert_until)

    def _own_news(self) -> _News:
        self._news, self.is_quiet = self._news or _News(), False
        return self._news

    def _after_pass(self, step: TapedStep) -> None:
        precision, found = self._loop.precision, self._round
        kind = frozenset(node.handling.call for node in step.nodes if node.modes)
        is_alert = self._budget.steps < self._alert_until
        is_wanted = found is not None and kind not in found.audited
        if not (is_wanted or is_alert):
            return
        if has_failed := precision.has_pass_failed():
            # An overflow is ordinary until the scale sinks, and has nothing in it to compare.
            is_ordinary = self._guard.comeback and precision.is_loss_finite()
            if is_ordinary and not (is_alert or precision.holds_scale):
                return
            if self._guard.statistics.spoiled():
                self._guard.statistics.restore()
        elif not is_wanted:
            return
        answer = self._auditor.of_pass(step, self._guard.step, kind, has_failed=has_failed)
        is_open = answer.judgement is Judgement.IMPOSSIBLE or kind in self._auditor.doubts
        if found and not (is_open or (has_failed and answer.judgement is Judgement.UNDECIDED)):
            found.audited.add(kind)
        if answer.judgement is Judgement.FAILS_IN_FP32:
            self._own_news().fails_in_fp32 = True
        if answer.judgement is Judgement.ONLY_THE_LOSS_FAILS:
            self._own_news().is_loss_beside_the_point = True
        self._act_on(answer)
        if answer.repair:
            self._redo(step)

    def _act_on(self, answer: Answer) -> None:
        if answer.repair:
            self._apply(answer.repair)
        elif answer.cause and answer.judgement is Judgement.FAILS_IN_FP32:
            self._tell(f"fp32 fails here too, so precision is not the cause. {answer.cause}")
        elif answer.cause:
            cause = f"No audit can be made, since a replay raises {answer.cause}"
            if self._loop.is_tested:
                self._tell(f"from here on, only the guard watches. {cause}")
                self.is_auditing = False
            else:
                self._apply(Repair(None, cause))

    def _apply(self, repair: Repair) -> None:
        news, before, recipe = self._own_news(), self._loop.precision.recipe, repair.recipe
        stores_half = before.precision.half_optimizer
        # A weight that changes its dtype under DDP is no longer averaged.
        if self._repairs >= _MOST_REPAIRS or (stores_half and ranks.count() > 1):
            recipe = None
        if recipe and recipe.loss_scale and recipe.loss_scale != before.loss_scale:
            news.scale = recipe.loss_scale.init
        report = self._with_place(f"{what_changes(before, recipe)}. {repair.cause}")
        news.remedies[recipe] = report if units else None  # once, though all ranks may find it
        if not units:
            tell(report)
        # This step's graphs hold weights of the old dtype, and FSDP's ranks must all gather alike.
        if not (stores_half or units):
            self._adopt(recipe)

    def _adopt(self, remedy: Recipe | None) -> None:
        recipe = self._loop.precision.recipe
        if remedy is None and self.is_auditing:
            self._repairs, self.is_auditing = self._repairs + 1, False
            self._loop.fall_back()
        elif remedy and (healed := recipe.with_repairs_of(remedy)) != recipe:
            self._repairs += 1
            self._loop.switch_to(healed)

    def _adopt_all(self, shared: list[_News]) -> None:
        for remedy, report in (item for news in shared for item in news.remedies.items()):
            before = self._repairs
            self._adopt(remedy)
            if report and self._repairs > before and ranks.is_first_on_this_machine():
                tell(report)

    def _redo(self, step: TapedStep) -> None:
        """Where its gradients are already mixed with others, the update is dropped instead."""
        precision, news = self._loop.precision, self._own_news()
        is_alone = precision.passes == 1 and ranks.count() == 1 and not units
        can_redo = step.is_loss and is_alone and not precision.recipe.precision.half_optimizer
        scale = (news.scale or precision.scale_of_a_pass) if self.is_auditing else None
        redone = self._auditor.redone(step, scale) if can_redo else None
        news.drops_step |= redone is None
        precision.replace_pass(*redone or (math.nan, {}))

    def _between_steps(self, optimizer: object) -> None:
        budget = self._budget
        budget.steps += 1
        if self._round:
            self._follow_round(self._round, optimizer)
        if self._shared:
            self._act_on_news()
        if self._loop.precision.holds_scale:
            self._follow_hold()
        if self.signs.have_sizes_changed(budget.steps):
            self.on_sign()
        if self._rewinder:
            self._rewinder.between_steps(self._guard.step - 1)
        if self.skips.stalled_steps:
            self._on_stall()
        if budget.is_due and not self._round:
            self._round = _Round()
        if self.recording and not self._wants_a_tape:
            self.stop_recording()
        elif self._tapes_early:
            self.start_recording()
        is_busy = self._round or self._news or self.recording
        self.is_quiet = not (is_busy or budget.steps < self._alert_until)

    def _follow_round(self, found: _Round, optimizer: object) -> None:
        found.steps += 1
        found.optimizers.add(id(optimizer))
        everyone = set(map(id, self._loop.precision.updater.optimizers))
        is_whole = found.audited and found.optimizers >= everyone and not self._auditor.doubts
        if is_whole or found.steps >= _LONGEST_ROUND:
            self._round = None
            self._auditor.doubts.clear()
            self.signs.reset()
            self._budget.plan()
            if self.is_auditing and ranks.must_agree():
                self._own_news().due = self._budget.due

    def _act_on_news(self) -> None:
        shared, self._shared, precision = self._shared, [], self._loop.precision
        self._adopt_all(shared)
        self._budget.due = max(news.due for news in shared) or self._budget.due
        if any(news.wants_audit or news.remedies for news in shared):
            self.ask()
        if (scales := [news.scale for news in shared if news.scale]) and precision.scaler:
            precision.scaler.scale = min(scales)
        elif self._guard.comeback and any(news.fails_in_fp32 or news.remedies for news in shared):
            self._guard.comeback.undo_sinking()
        if any(news.is_loss_beside_the_point for news in shared) and precision.heeds_loss:
            precision.heeds_loss = False
            self._tell(
                "the loss is not finite in fp32 either, but its gradients are, so they decide."
            )
        if any(news.fails_in_fp32 for news in shared):
            if not precision.holds_scale:
                self._held_since = self._budget.steps
            precision.holds_scale, self._alert_until = True, 0
            self._held_until = self._budget.steps + _HELD_STEPS

    def _follow_hold(self) -> None:
        steps = self._budget.steps
        if steps >= self._held_until and self.is_auditing:
            self._loop.precision.holds_scale = False
        elif steps - self._held_since == _LONGEST_HOLD and not self.skips.stalled_steps:
            self._apply(Repair(None, "fp32's own gradients keep failing, so audits see nothing."))
        elif steps == self._held_until - _LONGEST_ROUND:
            self.ask()

    def _on_stall(self) -> None:
        if self.is_auditing and not (self._loop.precision.holds_scale or self._news):
            self._apply(Repair(None, "Updates keep being skipped, and no replay shows why."))
        if self.skips.is_hopeless:
            raise Stalled(f"autoprec: error: {self.skips.complaint()}")

    def _tell(self, news: str) -> None:
        tell(self._with_place(news))

    def _with_place(self, news: str) -> str:
        rank = f", rank {ranks.rank()}" if ranks.count() > 1 else ""
        return f"step {self._guard.step:,}{rank}: {news}"
