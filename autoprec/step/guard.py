"""A guard for the long run, where short trials cannot see."""

import math
import shlex
import warnings
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

import torch
from torch import Tensor

from autoprec.core.errors import AutoprecError
from autoprec.recipes.recipe import Recipe
from autoprec.step import ranks
from autoprec.step.buffers import BufferSnapshot
from autoprec.step.layout import Layout
from autoprec.step.saved_step import SavedStep
from autoprec.step.scaler import Scaler, StepOutcome
from autoprec.tensors.random_state import RandomState
from autoprec.tracing.ranges import RangeWatcher

_WARNING_HEADROOM = 8.0
_SPIKE_HISTORY, _SPIKE_MIN_HISTORY = 50, 10


class GuardWarning(UserWarning):
    """Training is heading for a fault, or a faulty step was kept from the weights."""


@dataclass(frozen=True, kw_only=True)
class Guard:
    """Settings for `autoprec.apply(..., guard=Guard(...))`."""

    folder: str | Path = "autoprec-faults"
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


class StepGuard:
    """A guard at work on one model."""

    def __init__(self, guard: Guard, recipe: Recipe, layout: Layout, scaler: Scaler | None) -> None:
        self._guard, self._recipe, self._layout, self._scaler = guard, recipe, layout, scaler
        self._format = recipe.precision.compute
        self.buffers = BufferSnapshot(layout.model)
        self.step = 1
        self._faults = 0
        self._passes: list[_Pass] = []
        self._batch: Any = None
        self._random_state: RandomState | None = None
        self._recent_losses: deque[float] = deque(maxlen=_SPIKE_HISTORY)
        self._warn_below = _WARNING_HEADROOM
        self.replay_command = "autoprec diagnose MODEL.py --replay {path}"

    def follow(self, layout: Layout) -> None:
        """The model has gained or lost modules."""
        self._layout, self.buffers = layout, BufferSnapshot(layout.model)
        self.buffers.take()

    @contextmanager
    def forward(self) -> Iterator[None]:
        if not torch.is_grad_enabled():  # validation
            yield
            return
        if self._random_state is None:
            self._random_state = RandomState.capture(self._layout.device)
            if not self._passes:
                self.buffers.take()
        if not self._format.needs_scaling or (self.step - 1) % self._guard.watch_every:
            yield
            return
        with ExitStack() as stack:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", ".*when there are global hooks")
            watcher = stack.enter_context(RangeWatcher(self._layout.model, self._format))
            yield
        self._check_headroom(watcher.peaks())

    def remember_batch(self, batch: Any) -> None:
        self._batch = batch

    def remember_loss(self, loss: Tensor) -> None:
        state = self._random_state or RandomState.capture(self._layout.device)
        self._passes.append(_Pass(state, self._batch, loss.detach()))
        self._batch = self._random_state = None

    def accepts(
        self, outcome: StepOutcome, loss: float, scale: float, suspect_buffers: bool
    ) -> bool:
        """Whether the step, taken at this scale, may reach the weights."""
        fault = self._fault(outcome, loss) or (self._spoiled_buffer() if suspect_buffers else None)
        try:
            if fault:
                self.buffers.restore_statistics()
                self._report(fault, scale)
        finally:
            self._passes.clear()
            self.step += 1
        return outcome is StepOutcome.UPDATE and not fault

    def _spoiled_buffer(self) -> str | None:
        names = self.buffers.spoiled()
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
        history = list(self._recent_losses)
        self._recent_losses.append(loss)  # spikes too, so that a lasting change is accepted
        if self._guard.spike and len(history) >= _SPIKE_MIN_HISTORY:
            usual = median(history)
            if loss - usual > (self._guard.spike - 1) * abs(usual):
                return f"the loss spiked to {loss:.3g} from about {usual:.3g}"
        return None

    def _check_headroom(self, peaks: dict[str | None, float]) -> None:
        module, peak = max(peaks.items(), key=lambda item: item[1], default=(None, 0.0))
        if peak and (headroom := self._format.largest / peak) < self._warn_below:
            self._warn_below = headroom / 2
            limit = self._format.largest
            try:
                self._warn(
                    f"{self._format} values in {module or 'the model'} have reached {peak:,.0f}, "
                    f"leaving {headroom:.1f}x of headroom to the limit of {limit:,.0f}"
                )
            except GuardWarning as warning:  # the user wants to stop at a fault, and this is none
                warnings.showwarning(warning, GuardWarning, __file__, 0, line="")

    def _report(self, fault: str, scale: float) -> None:
        self._faults += 1
        if self._faults == 1:
            self._warn(f"{fault}; the update was skipped. {self._save(scale)}")
        elif math.log10(self._faults).is_integer():
            self._warn(f"{fault}; {self._faults} faulty updates have now been skipped")

    def _save(self, scale: float) -> str:
        if not self._passes:
            return "Another optimizer had already taken its step, so it was not saved."
        worst = max(self._passes, key=lambda p: p.loss.float().nan_to_num(math.inf).item())
        rank = f"-rank{ranks.rank()}" if ranks.is_distributed() else ""
        path = Path(self._guard.folder, f"step-{self.step}{rank}.pt")
        saved = SavedStep(
            step=self.step,
            recipe=self._recipe,
            loss_scale=scale,
            weights=self._layout.model.state_dict(),
            batch=worst.batch,
            random_state=worst.random_state,
        )
        try:
            path = saved.save(path)
        except AutoprecError as error:  # a full disk must not end the training run
            return f"The step was not saved: {error}"
        command = self.replay_command.replace("{path}", shlex.quote(str(path)), 1)
        return f"To find the cause: {command}"

    def _warn(self, message: str) -> None:
        warnings.warn(f"autoprec, step {self.step}: {message}", GuardWarning, stacklevel=2)
