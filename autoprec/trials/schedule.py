"""Fitting the user's learning-rate schedule into a short trial."""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import OneCycleLR

from autoprec.core.user_code import calling

# In steps of the scheduler: how long a level rate is watched for a rise, and a rising one at most.
_LOOK_AHEAD = 20_000
_LOOK_AHEAD_WHILE_RISING = 200_000
_ROUNDING = 1e-9


@dataclass
class Timed:
    """A scheduler that is stepped every `period` optimizer steps."""

    scheduler: Any
    period: int = 1
    step: Callable[[int], None] | None = None
    """Steps it some other way than `scheduler.step()`, given the optimizer steps so far."""
    epoch: int | None = None
    """The count toward `period` starts anew after this many steps, as Lightning's does."""
    ended: bool = False

    def is_due(self, position: int) -> bool:
        return ((position - 1) % self.epoch + 1 if self.epoch else position) % self.period == 0


class Outline(NamedTuple):
    """The course of a schedule, in optimizer steps."""

    peak: int
    still_rising: bool
    end: int | None


class Schedule:
    """The optimizer's schedulers. Each holds still at its end."""

    def __init__(self, optimizer: Optimizer, schedulers: Sequence[Timed]) -> None:
        self._optimizer, self._schedulers = optimizer, schedulers
        self._tick = math.gcd(*(math.gcd(timed.period, timed.epoch or 0) for timed in schedulers))
        self._position = 0
        self._peak, self._stride = 0, 1

    def step(self) -> None:
        target = max(self._position + 1, min(self._position + self._stride, self._peak))
        first = (self._position // self._tick + 1) * self._tick
        with _stepping():
            for position in range(first, target + 1, self._tick):
                self._advance(position)
        self._position = target

    def hurry(self, *, peak: int, within: int) -> None:
        """Reach the peak, which is `peak` steps away, in `within` steps."""
        self._peak, self._stride = peak, math.ceil(peak / within)

    def outline(self, horizon: int) -> Outline:
        """Look ahead to the peak, and for an end up to `horizon` beyond. This uses it up."""
        # Each group has its own peak: one at a steady high rate must not hide another's warm-up.
        highest = dict(enumerate(self._rates()))
        peak = 0
        with _stepping():
            for tick in range(1, _LOOK_AHEAD_WHILE_RISING + 1):
                position = tick * self._tick
                self._advance(position)
                if all(timed.ended for timed in self._schedulers):
                    return Outline(peak, False, position)
                rates = self._rates()
                for group, high in list(highest.items()):
                    if rates[group] > high * (1 + _ROUNDING):
                        highest[group], peak = rates[group], position
                    elif tick == 1:  # many formulas treat step 0 as a special case
                        highest[group] = rates[group]
                    elif rates[group] < high * (1 - _ROUNDING):
                        del highest[group]
                level_for_long = position - peak > _LOOK_AHEAD * self._tick
                if level_for_long or (not highest and position > peak + horizon):
                    break
        return Outline(peak, peak == position, None)

    def _rates(self) -> list[Any]:
        rates = (group.get("lr") or 0.0 for group in self._optimizer.param_groups)
        return [rate.item() if isinstance(rate, Tensor) else rate for rate in rates]

    def _advance(self, position: int) -> None:
        for timed in self._schedulers:
            if timed.is_due(position) and not timed.ended:
                before = self._rates()
                timed.ended = not self._try_step(timed, position)
                if timed.ended:
                    self._restore(before)

    def _try_step(self, timed: Timed, position: int) -> bool:
        """Past its end a scheduler raises, or its formula stops giving a learning rate."""
        scheduler = timed.scheduler
        # One step further its rate turns around, and only then does it raise.
        if isinstance(scheduler, OneCycleLR) and scheduler.last_epoch + 1 >= scheduler.total_steps:
            return False
        try:
            timed.step(position) if timed.step else scheduler.step()
        except (ValueError, IndexError, ZeroDivisionError):
            if position == timed.period:
                raise
            return False
        return all(not isinstance(rate, complex) and 0 <= rate < math.inf for rate in self._rates())

    def _restore(self, rates: list[Any]) -> None:
        for group, rate in zip(self._optimizer.param_groups, rates, strict=True):
            if isinstance(group.get("lr"), Tensor):
                group["lr"].fill_(rate)
            elif group.get("lr") is not None:
                group["lr"] = rate


@contextmanager
def _stepping() -> Iterator[None]:
    with calling("the scheduler's step()"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*lr_scheduler.step")
        yield


def describe(outline: Outline, within: int) -> dict[str, str]:
    """Notes on how trials depart from the schedule."""
    notes = {}
    if outline.still_rising:
        notes["warm-up"] = (
            f"The learning rate is still rising after {outline.peak:,} steps. Trials reach that "
            f"rate in {within} steps, and do not test a higher one."
        )
    elif outline.peak > within:
        notes["warm-up"] = (
            f"The scheduler's warm-up of {outline.peak:,} steps is compressed to {within}, "
            "so that trials reach the peak learning rate."
        )
    if outline.end is not None:
        notes["schedule's end"] = (
            f"The schedule ends after {outline.end:,} steps; a longer run holds its last "
            "learning rate."
        )
    return notes
