"""A guard for the long run, where short trials cannot see."""

import math
import shlex
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from autoprec.core.errors import AutoprecError
from autoprec.jobs.repairs import FAULTS
from autoprec.recipes.recipe import Recipe
from autoprec.step import ranks
from autoprec.step.comeback import Comeback
from autoprec.step.layout import Layout
from autoprec.step.saved_step import SavedStep
from autoprec.step.scaler import Scaler, StepOutcome, decide_step
from autoprec.step.statistics import Statistics
from autoprec.tensors.random_state import RandomState
from autoprec.torch_compat.dtensors import local
from autoprec.tracing.ranges import RangeWatcher

_WARNING_HEADROOM, _MOST_PERIODS = 8.0, 20
_OVERFLOWS = (StepOutcome.OVERFLOW, StepOutcome.SCALE_COLLAPSED)
_READ_ALL_EVERY = 100
_SPIKE_HISTORY, _SPIKE_MIN_HISTORY = 50, 10


class GuardWarning(UserWarning):
    """Training is heading for a fault, or a faulty step was kept from the weights."""


@dataclass(frozen=True, kw_only=True)
class Guard:
    """Settings for `autoprec.apply(..., guard=Guard(...))`."""

    folder: str | Path = FAULTS
    """Where the first faulty step is saved."""
    spike: float | None = None
    """Also skip a step whose loss is this many times the recent median."""
    watch_every: int = 25
    """Steps between measurements of the headroom to the fp16 limit."""

    def __post_init__(self) -> None:
        if self.spike is not None and not self.spike > 1:
            raise AutoprecError(f"spike must be a factor above 1, not {self.spike!r}")
        if self.watch_every < 1:
            raise AutoprecError(f"watch_every must be at least 1, not {self.watch_every!r}")


@dataclass
class _Pass:
    """One batch of the step in progress."""

    random_state: RandomState
    batch: Any
    loss: Tensor


class _Step(NamedTuple):
    number: int
    passes: list[_Pass]


class _Generators:
    """Reading them is slow. Those that passes do not draw from are read only now and then."""

    def __init__(self) -> None:
        self._whole: RandomState | None = None
        self._is_fresh = self._draws = self._draws_outside_torch = False

    def before_pass(self, step: int, device: torch.device) -> RandomState:
        if self._whole is None or self._draws_outside_torch or step % _READ_ALL_EVERY == 1:
            self._whole, self._is_fresh = RandomState.capture(device), True
        elif self._draws:
            return RandomState.capture(device, like=self._whole)
        return self._whole

    def after_pass(self, state: RandomState, device: torch.device) -> None:
        if self._is_fresh:
            self._is_fresh = False
            self._draws |= not state.is_current(device)
            self._draws_outside_torch |= state.has_drawn_outside_torch()


class Listener(Protocol):
    """The healer."""

    @property
    def has_news(self) -> bool: ...

    def hear(self, loss: float, *, is_skipped: bool, has_news: bool) -> bool: ...

    def on_sign(self) -> None: ...


class StepGuard:
    """A guard at work on one model."""

    def __init__(self, guard: Guard, recipe: Recipe, layout: Layout, scaler: Scaler | None) -> None:
        self._guard, self._recipe, self._layout, self._scaler = guard, recipe, layout, scaler
        self._format = recipe.precision.compute
        self.statistics = Statistics(layout.model)
        self.listener: Listener | None = None
        self.comeback = Comeback(scaler) if scaler and scaler.settings.dynamic else None
        self.spaces_out = False
        """Measure the headroom less often while there is much of it."""
        self.step = self._watches_at = 1
        self._headroom: float | None = None
        self._unheard: tuple[Callable[[], list[float]], _Step] | None = None
        self._faults = 0
        self._passes: list[_Pass] = []
        self._batch: Any = None
        self.random_state: RandomState | None = None
        self._generators = _Generators()
        self._recent_losses: deque[float] = deque(maxlen=_SPIKE_HISTORY)
        self._warn_below = _WARNING_HEADROOM
        self.replay_command = "autoprec diagnose MODEL.py --replay {path}"

    @property
    def has_news(self) -> bool:
        return bool(self.listener and self.listener.has_news)

    def follow(self, recipe: Recipe, layout: Layout) -> None:
        """The model has gained or lost modules, or has been repaired."""
        self._recipe, self._layout, self.statistics = recipe, layout, Statistics(layout.model)
        self._watches_at = self.step

    def begin_forward(self) -> AbstractContextManager[None] | None:
        """On a step that measures the headroom, returns the context to make the pass in."""
        if not torch.is_grad_enabled():  # validation
            return None
        if self.random_state is None:
            self.random_state = self._generators.before_pass(self.step, self._layout.device)
            if not self._passes:
                self.statistics.take()
        is_due = self._format.needs_scaling and self.step >= self._watches_at
        return self._watching() if is_due else None

    def remember_batch(self, batch: Any) -> None:
        self._batch = batch

    def remember_loss(self, loss: Tensor) -> None:
        """A detached one."""
        state = self.random_state or RandomState.capture(self._layout.device)
        self._generators.after_pass(state, self._layout.device)
        self._passes.append(_Pass(state, self._batch, loss))
        self._batch = self.random_state = None

    def accepts(
        self, outcome: StepOutcome, loss: float, scale: float, suspect_buffers: bool
    ) -> bool:
        """Whether the step, taken at this scale, may reach the weights.

        Ranks that have news for each other say so through `suspect_buffers`.
        """
        fault = self._fault(outcome, loss) or (self._spoiled_buffer() if suspect_buffers else None)
        is_accepted = outcome is StepOutcome.UPDATE and not fault
        is_shared = not (ranks.state.is_alone or ranks.state.are_uneven)
        if self.comeback and is_shared and (is_accepted or outcome in _OVERFLOWS):
            self.comeback.record(overflowed=not is_accepted)
        has_news = suspect_buffers if ranks.must_agree() else self.has_news
        is_dropped = self.listener and self.listener.hear(
            loss, is_skipped=not is_accepted, has_news=has_news
        )
        step = self._end_step()
        if fault:
            self.statistics.restore()
            if not is_dropped:
                self._report(fault, step, scale)
        return is_accepted

    def note_clean_step(self) -> None:
        """In place of `accepts`, where no spike is looked for and the caller tells the listener."""
        if self.comeback:
            self.comeback.record(overflowed=False)
        self._end_step()

    def hear_later(self, read: Callable[[], list[float]]) -> None:
        """The device has decided. `read` gives its flag, the loss, and any rank's news."""
        self._unheard = read, self._end_step()

    def catch_up(self) -> None:
        """Before the next update, so that a faulty step is saved with the weights that it had."""
        if self._unheard:
            (read, step), self._unheard = self._unheard, None
            is_faulty, loss, *news = read()
            fault = self._fault(decide_step(None, math.inf if is_faulty else 0.0, loss), loss)
            is_dropped = self.listener and self.listener.hear(
                loss, is_skipped=bool(fault), has_news=any(news) if news else self.has_news
            )
            if fault and not is_dropped:
                self._report(fault, step, 1.0)

    def _end_step(self) -> _Step:
        step, self._passes = _Step(self.step, self._passes), []
        if self._headroom is not None:
            self._watches_at = self.step + self._guard.watch_every * self._periods(self._headroom)
        self.step, self._headroom = self.step + 1, None
        return step

    def _periods(self, headroom: float) -> int:
        """With `spaces_out`, two for each doubling that is left before a warning."""
        doublings = math.log2(max(headroom / _WARNING_HEADROOM, 1.0)) if self.spaces_out else 0
        return int(min(max(2 * doublings, 1), _MOST_PERIODS))

    @contextmanager
    def _watching(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", ".*when there are global hooks")
            watcher = stack.enter_context(RangeWatcher(self._layout.model, self._format))
            yield
        self._check_headroom(watcher.peaks())

    def _spoiled_buffer(self) -> str | None:
        names = self.statistics.spoiled()
        if not ranks.mean(torch.tensor(float(len(names)), device=self._layout.device)):
            return None
        return f"{names[0] if names else 'a buffer on another rank'} is no longer finite"

    def _fault(self, outcome: StepOutcome, loss: float) -> str | None:
        if outcome is StepOutcome.NON_FINITE_LOSS:
            return f"the loss is {loss}"
        if outcome is StepOutcome.NON_FINITE_GRADIENTS:
            return "the gradients are not finite"
        if outcome is StepOutcome.SCALE_COLLAPSED and self._scaler:
            return f"the loss scale has collapsed to {self._scaler.scale:g}"
        history = list(self._recent_losses) if self._guard.spike else []
        if not math.isfinite(loss):
            return None
        self._recent_losses.append(loss)  # spikes too, so that a lasting change is accepted
        if self._guard.spike and len(history) >= _SPIKE_MIN_HISTORY:
            usual = median(history)
            if loss - usual > (self._guard.spike - 1) * abs(usual):
                return f"the loss spiked to {loss:.3g} from about {usual:.3g}"
        return None

    def _check_headroom(self, peaks: dict[str | None, float]) -> None:
        module, peak = max(peaks.items(), key=lambda item: item[1], default=(None, 0.0))
        headroom = self._format.largest / peak if peak else math.inf
        self._headroom = headroom if self._headroom is None else min(self._headroom, headroom)
        if not headroom and self.listener:  # too late for a warning
            self.listener.on_sign()
        elif headroom < self._warn_below:
            self._warn_below = headroom / 2
            if self.listener:
                self.listener.on_sign()
            limit = self._format.largest
            try:
                self._warn(
                    f"{self._format} values in {module or 'the model'} have reached {peak:,.0f}, "
                    f"leaving {headroom:.1f}x of headroom to the limit of {limit:,.0f}",
                    self.step,
                )
            except GuardWarning as warning:  # the user wants to stop at a fault, and this is none
                warnings.showwarning(warning, GuardWarning, __file__, 0, line="")

    def _report(self, fault: str, step: _Step, scale: float) -> None:
        self._faults += 1
        if self._faults == 1:
            self._warn(f"{fault}; the update was skipped. {self._save(step, scale)}", step.number)
        elif math.log10(self._faults).is_integer():
            self._warn(f"{fault}; {self._faults} faulty updates have now been skipped", step.number)

    def _save(self, step: _Step, scale: float) -> str:
        if not step.passes:
            return "Another optimizer had already taken its step, so it was not saved."
        worst = max(step.passes, key=lambda p: p.loss.float().nan_to_num(math.inf).item())
        rank = f"-rank{ranks.rank()}" if ranks.is_distributed() or ranks.rank() else ""
        path = Path(self._guard.folder, f"step-{step.number}{rank}.pt")
        saved = SavedStep(
            step=step.number,
            recipe=self._recipe,
            loss_scale=scale,
            weights={name: local(t) for name, t in self._layout.model.state_dict().items()},
            batch=worst.batch,
            random_state=worst.random_state,
        )
        try:
            path = saved.save(path)
        except AutoprecError as error:  # a full disk must not end the training run
            return f"The step was not saved: {error}"
        command = self.replay_command.replace("{path}", shlex.quote(str(path)), 1)
        return f"To find the cause: {command}"

    def _warn(self, message: str, step: int) -> None:
        warnings.warn(f"autoprec, step {step}: {message}", GuardWarning, stacklevel=2)
