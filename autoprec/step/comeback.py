"""Bringing a loss scale that has sunk back to where it was, far sooner than its schedule would."""

from autoprec.step.scaler import Scaler
from autoprec.verdict.limits import LIMITS

_SETTLING_STEPS = 50
_SUNK = 8.0
_FIRST_WAIT, _LONGEST_WAIT = 5, 640


class Comeback:
    """It doubles the scale every few clean steps. Each overflow that follows doubles the wait."""

    def __init__(self, scaler: Scaler) -> None:
        self.settled: float | None = None
        """The latest scale that went many steps without an overflow."""
        self._scaler, self._clean_steps = scaler, 0
        self._wait: int | None = None
        self._has_just_risen = False

    @property
    def is_sinking(self) -> bool:
        """One halving is ordinary, and so is the search that a run begins with."""
        scale = self._scaler.scale
        return scale < self.settled / 2 if self.settled else scale < LIMITS.comfortable_scale

    def undo_sinking(self) -> None:
        """The overflows were not the scale's doing."""
        self._scaler.scale = max(self._scaler.scale, self.settled or 0.0)

    def record(self, *, overflowed: bool) -> None:
        scaler = self._scaler
        self._clean_steps = 0 if overflowed else self._clean_steps + 1
        if overflowed:
            if self._wait and self._has_just_risen:
                self._wait *= 2
            self._has_just_risen = False
        elif self._wait is None:
            if self.settled and scaler.scale <= self.settled / _SUNK:
                self._wait = _FIRST_WAIT
            elif self._clean_steps >= _SETTLING_STEPS:
                self.settled = scaler.scale
        elif self._wait > _LONGEST_WAIT or scaler.scale >= (self.settled or 0.0):
            self._wait, self.settled = None, scaler.scale
        elif self._clean_steps % self._wait == 0:
            scaler.scale, self._has_just_risen = 2 * scaler.scale, True
