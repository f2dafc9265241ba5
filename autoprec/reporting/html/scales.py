"""Axes: where a value lies along one, and which values get a tick."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

# Beyond this, a difference of two values could overflow; they are drawn at the edge.
_LARGEST = 1e300


@dataclass(frozen=True)
class Scale:
    low: float
    high: float
    ticks: list[tuple[float, str]]
    warp: Callable[[float], float] = float

    def share(self, value: float) -> float:
        """From 0 at the low end to 1 at the high end."""
        start, end = self.warp(self.low), self.warp(self.high)
        return (self.warp(min(max(value, self.low), self.high)) - start) / (end - start)


def linear(values: Iterable[float], *, unit: str = "", whole: bool = False) -> Scale:
    low, high = _extent(values)
    if high - low <= max(1e-6 * abs(high), 1e-30):
        margin = max(abs(high) / 10, 1e-30) if high else 1.0
        low, high = low - margin, high + margin
    power = 10.0 ** math.floor(math.log10((high - low) / 6))
    step = next(power * size for size in (1, 2, 5, 10, 20) if (high - low) / (power * size) <= 6)
    step = max(step, 1.0) if whole else step
    marks = [step * n for n in range(math.floor(low / step), math.ceil(high / step) + 1)]
    if whole:  # steps: the axis ends where the run did
        return Scale(low, high, [(mark, f"{mark:,.0f}") for mark in marks if low <= mark <= high])
    return Scale(marks[0], marks[-1], [(mark, f"{mark:.8g}{unit}") for mark in marks])


def logarithmic(values: Iterable[float], *, base: int = 10, most_ticks: int = 7) -> Scale:
    low, high = _extent(max(value, 1 / _LARGEST) for value in values if value > 0)
    log = math.log2 if base == 2 else math.log10
    first = math.floor(log(low))
    last = max(math.ceil(log(high)), first + 1)
    stride = math.ceil((last - first + 1) / most_ticks)
    powers = [power for power in range(first, last + 1) if power % stride == 0]
    ticks = [(float(base) ** power, _power(base, power)) for power in powers]
    return Scale(float(base) ** first, float(base) ** last, ticks, math.log)


def around_tolerance(gaps: Iterable[float], tolerance: float) -> Scale:
    """Linear within the tolerance and logarithmic beyond: a gap may be 0.01% or 5,000%."""
    low, high = _extent([*gaps, 0.0])
    low, high = min(1.5 * low, -0.4 * tolerance), max(1.5 * high, 2 * tolerance)
    scale = Scale(low, high, [(0.0, "0%")], lambda gap: math.asinh(2 * gap / tolerance))
    for power in range(12):
        for gap in (tolerance * 10**power, -tolerance * 10**power):
            apart = all(abs(scale.share(gap) - scale.share(at)) > 0.08 for at, _ in scale.ticks)
            if low <= gap <= high and apart:
                scale.ticks.append((gap, f"{100 * gap:g}%"))
    return scale


def _extent(values: Iterable[float]) -> tuple[float, float]:
    finite = [min(max(value, -_LARGEST), _LARGEST) for value in values if math.isfinite(value)]
    return min(finite, default=1.0), max(finite, default=1.0)


def _power(base: int, power: int) -> str:
    if 0 <= power <= (19 if base == 2 else 4):
        return f"{base**power:,}"
    return f"{base}{str(power).translate(str.maketrans('-0123456789', '⁻⁰¹²³⁴⁵⁶⁷⁸⁹'))}"
