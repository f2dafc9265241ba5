"""Getting a script's learning rate to its peak within a short trial, or saying that it was not."""

import inspect
import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import pairwise
from types import SimpleNamespace
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from autoprec.core.user_code import UserCodeError
from autoprec.frontends.script.discovery import live_instances
from autoprec.torch_compat.internals import copy_of_scheduler, scheduler_parts
from autoprec.trials.schedule import Schedule, Timed

_ROUNDING = 1e-6


class WarmUp:
    """One optimizer's. Its rates are raised only while it steps, so the script never sees that."""

    def __init__(self, optimizer: Optimizer, within: int) -> None:
        self._optimizer, self._within = optimizer, within
        self._own: list[float] = []
        """The highest group's rate at each update, as the script set it."""
        self._schedulers = _schedulers_of(optimizer)
        self._peaks = _scheduled_peaks(optimizer, self._schedulers)
        self._is_guess = self._hurried = self._is_over = False

    @contextmanager
    def hurried(self) -> Iterator[None]:
        """Around an update."""
        groups, own = self._optimizer.param_groups, _rates(self._optimizer)
        self._own.append(max(own))
        if self._peaks is None and len(self._own) == 3 and self._heads_for_given_rate():
            self._peaks = [rate * self._given_rate / max(own) for rate in own]
            self._is_guess = True
        if self._peaks:
            self._is_over |= max(own) >= max(self._peaks) * (1 - _ROUNDING) or self._has_fallen
        raised = []
        share = min(1.0, len(self._own) / self._within)
        for group, rate, peak in zip(groups, own, self._peaks or (), strict=False):
            if not self._is_over and share * peak > rate * (1 + _ROUNDING):
                raised.append((group, group["lr"]))
                group["lr"], self._hurried = share * peak, self._hurried or share == 1
        try:
            yield
        finally:
            for group, rate in raised:
                group["lr"] = rate

    @property
    def is_rising(self) -> bool:
        """Toward a peak that is unknown."""
        late = self._own[len(self._own) * 3 // 4 - 1 :]
        rises = len(late) > 1 and late[-1] > late[0] and late[-1] >= max(self._own)
        return rises and not self._peaks

    @property
    def caveat(self) -> str | None:
        highest = max(self._own, default=0.0)
        untested = "so its peak was not tested. To test it, shorten the warm-up for `tune`."
        if self.is_rising or (self._peaks and not (self._is_over or self._hurried)):
            return (
                f"The learning rate was still in its warm-up after {len(self._own):,} steps, at "
                f"{self._own[-1]:.2g}, {untested}"
            )
        is_held_back = highest < self._given_rate / 2 and not self._has_fallen
        if is_held_back and not (self._peaks or self._schedulers):
            return (
                f"The learning rate stayed at {highest:.2g}, and the optimizer was built with "
                f"{self._given_rate:.2g}. If that is a warm-up, it is a slow one, {untested}"
            )
        return None

    @property
    def remark(self) -> str | None:
        if not (self._peaks and self._hurried):
            return None
        reached = f"Trials compress the warm-up, to reach a rate of {max(self._peaks):.2g}"
        if self._is_guess:
            return f"{reached}, which the optimizer was built with. A higher peak was not tested."
        return f"{reached}, the scheduler's peak."

    @property
    def _has_fallen(self) -> bool:
        # Many formulas treat step 0 as a special case.
        return any(after < before * (1 - _ROUNDING) for before, after in pairwise(self._own[1:]))

    @property
    def _given_rate(self) -> float:
        """What the optimizer was built with. 0 if that looks like a placeholder."""
        rate = float(self._optimizer.defaults.get("lr") or 0.0)
        default = inspect.signature(type(self._optimizer)).parameters.get("lr")
        return 0.0 if rate >= 1 or (default and default.default == rate) else rate

    def _heads_for_given_rate(self) -> bool:
        """Whether a hand-written warm-up is a straight line that meets that rate at some step."""
        first, second, third = self._own
        if not first < second < third < self._given_rate:
            return False
        steps = (self._given_rate - third) / (third - second)
        is_straight = math.isclose(second - first, third - second, rel_tol=_ROUNDING)
        return is_straight and math.isclose(steps, round(steps), abs_tol=1e-3)


def _rates(optimizer: Any) -> list[float]:
    return [float(group.get("lr") or 0.0) for group in optimizer.param_groups]


def _schedulers_of(optimizer: Optimizer) -> list[Any]:
    own = [
        scheduler
        for scheduler in live_instances(LRScheduler)
        if getattr(getattr(scheduler, "optimizer", None), "param_groups", None)
        is optimizer.param_groups
    ]
    parts = [part for scheduler in own for part in scheduler_parts(scheduler)]
    return [s for s in own if s not in parts and not isinstance(s, ReduceLROnPlateau)]


def _scheduled_peaks(optimizer: Optimizer, schedulers: list[Any]) -> list[float] | None:
    """Each group's rate at the top of the schedulers' warm-up, found on copies of them."""

    def rehearsal() -> tuple[Any, Schedule]:
        stand_in: Any = SimpleNamespace(
            param_groups=[
                group | {"lr": rate}
                for group, rate in zip(optimizer.param_groups, _rates(optimizer), strict=True)
            ],
            defaults=optimizer.defaults,
            step=optimizer.step,
        )
        return stand_in, Schedule(
            stand_in, [Timed(copy_of_scheduler(s, stand_in)) for s in schedulers]
        )

    with suppress(UserCodeError):  # then it is watched like a hand-written one
        outline = rehearsal()[1].outline(horizon=0) if schedulers else None
        if outline and outline.peak and not outline.still_rising:
            stand_in, schedule = rehearsal()
            for _ in range(outline.peak):
                schedule.step()
            return _rates(stand_in)
    return None
