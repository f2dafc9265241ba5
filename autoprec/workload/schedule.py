"""Fitting the user's learning-rate schedule into a short trial."""

import math
import warnings
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import OneCycleLR

from autoprec.workload.user_code import calling

_LOOK_AHEAD = 20_000
_LOOK_AHEAD_WHILE_RISING = 200_000


class Schedule:
    """A scheduler that is stepped every `period` optimizer steps, and holds still at its end."""

    def __init__(self, scheduler: Any, optimizer: Optimizer, period: int = 1) -> None:
        self.scheduler = scheduler
        self._optimizer, self._period = optimizer, period
        self._position = 0
        self._ended = False
        self._peak, self._stride = 0, 1

    def step(self) -> None:
        target = max(self._position + 1, min(self._position + self._stride, self._peak))
        for _ in range(target // self._period - self._position // self._period):
            self._advance()
        self._position = target

    def hurry(self, *, peak: int, within: int) -> None:
        """Reach the peak, which is `peak` steps away, in `within` steps."""
        self._peak, self._stride = peak, math.ceil(peak / within)

    def steps_to_peak(self) -> int:
        """How long the warm-up is. This uses the scheduler up."""
        highest, peak = self._rate(), 0
        for position in range(1, _LOOK_AHEAD_WHILE_RISING):
            self._advance()
            rate = self._rate()
            if rate > highest:
                highest, peak = rate, position
            elif rate < highest or self._ended or position - peak > _LOOK_AHEAD:
                break
        return peak * self._period

    def _rate(self) -> float:
        return max(float(group.get("lr") or 0) for group in self._optimizer.param_groups)

    def _advance(self) -> None:
        scheduler = self.scheduler
        if isinstance(
            scheduler, OneCycleLR
        ):  # one step further its LR turns around, then it raises
            self._ended = scheduler.last_epoch + 1 >= scheduler.total_steps
        if self._ended:
            return
        with calling("the scheduler's step()"), warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*lr_scheduler.step")
            try:
                scheduler.step()
            except (ValueError, IndexError, ZeroDivisionError):
                if getattr(scheduler, "last_epoch", 0) <= 1:
                    raise
                self._ended = True
