"""When to audit, so that audits take about 1% of a run's time."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager

_SHARE = 0.009
_FIRST_STEPS = (1, 10, 50)
_SHORTEST_WAIT = 100
_ADVANCE = 6  # steps' worth of time, to spend before the run has earned it
_SPARE_AUDITS, _STEPS_FOR_A_SPARE = 3, 500


class Budget:
    """A sign of trouble gets an audit out of turn, and the next regular one waits to pay for it."""

    def __init__(self) -> None:
        self.steps = 0
        self.due = _FIRST_STEPS[0]
        self.seconds = 0.0
        """Spent on audits, without the repairs."""
        self._began: float | None = None
        self._latest = self._seconds_before = 0.0
        self._spares_used = self._spares_at = 0.0

    @property
    def is_due(self) -> bool:
        """Whether the next step is to be audited."""
        return self.steps + 1 >= self.due

    @property
    def share(self) -> float:
        return self.seconds / self._elapsed

    @property
    def _elapsed(self) -> float:
        return time.perf_counter() - self._began if self._began else math.inf

    @contextmanager
    def spending(self) -> Iterator[None]:
        began = time.perf_counter()
        self._began = self._began or began
        try:
            yield
        finally:
            self.seconds += time.perf_counter() - began

    @contextmanager
    def exempt(self) -> Iterator[None]:
        """Within `spending`. A run that has needed a repair is to be watched no less for it."""
        began = time.perf_counter()
        try:
            yield
        finally:
            self.seconds -= time.perf_counter() - began

    def take_spare(self) -> bool:
        """Whether a sign may have an audit now."""
        earned, self._spares_at = (self.steps - self._spares_at) / _STEPS_FOR_A_SPARE, self.steps
        self._spares_used = max(0.0, self._spares_used - earned)
        if may := self._spares_used + 1 <= _SPARE_AUDITS:
            self._spares_used += 1
        return may

    def plan(self) -> None:
        """After an audit."""
        cost, self._seconds_before = self.seconds - self._seconds_before, self.seconds
        # The first audit of each sort is the dearest, so the cheaper of two is the better guess.
        expected, self._latest = min(cost, self._latest or cost), cost
        if early := next((step for step in _FIRST_STEPS if step > self.steps + 1), None):
            self.due = early
            return
        step_time = max(self._elapsed - self.seconds, 1e-6) / self.steps
        paid_at = ((self.seconds + expected) / step_time - _ADVANCE) / _SHARE
        # A single dear audit must not leave the run unwatched until it is paid for.
        longest = 2 * expected / step_time / _SHARE
        self.due = self.steps + math.ceil(max(_SHORTEST_WAIT, min(paid_at - self.steps, longest)))
