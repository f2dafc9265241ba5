"""Noticing that a run has stopped learning, because its updates are skipped."""

import time
from collections import deque

_WINDOW, _MOST_SKIPPED = 100, 90
_PATIENCE_IN_STEPS, _PATIENCE_IN_SECONDS = 900, 600.0


class Stalled(SystemExit):
    """Not an `Exception`, which a loop might catch and train on."""


class Skips:
    def __init__(self) -> None:
        self.steps = self.total = self.stalled_steps = 0
        self._recent: deque[int] = deque(maxlen=_MOST_SKIPPED)
        self._stalled_at = 0.0

    @property
    def is_hopeless(self) -> bool:
        """A bad stretch of data gets some time to end."""
        if not self.stalled_steps:
            return False
        is_long = time.monotonic() - self._stalled_at > _PATIENCE_IN_SECONDS
        return is_long or self.stalled_steps > _PATIENCE_IN_STEPS

    def add(self, *, is_skipped: bool) -> None:
        self.steps += 1
        if is_skipped:
            self.total += 1
            self._recent.append(self.steps)
        if len(self._recent) < _MOST_SKIPPED or self._recent[0] <= self.steps - _WINDOW:
            self.stalled_steps = 0
            return
        if not self.stalled_steps:
            self._stalled_at = time.monotonic()
        self.stalled_steps += 1

    def complaint(self) -> str:
        steps = self.stalled_steps + _MOST_SKIPPED - 1
        return (
            f"training has stopped learning: nearly all of its last {steps:,} updates were skipped"
        )
