"""Whether fp16 values are still growing toward the limit: the soak's rule for going on."""

from collections.abc import Mapping

from autoprec.verdict.limits import LIMITS

Peaks = Mapping[str | None, float]

_MIDWAY = 0.5**0.5


class PeakHistory:
    """Each module's largest fp16 value so far, remembered at geometrically spaced steps."""

    def __init__(self, limit: float) -> None:
        self._limit = limit
        self.peaks: dict[str | None, float] = {}
        self._step = 0
        self._first_depths: dict[str | None, float] = {}
        self._earlier: list[tuple[int, Peaks]] = []

    def record(self, step: int, peaks: Peaks, depths: Peaks) -> None:
        """`depths` are the magnitudes of negative values, which may be a mask's."""
        self._step = step
        for module, peak in peaks.items():
            depth = depths.get(module, 0.0)
            # A mask is large, and the same at every step.
            moves = depth > LIMITS.first_growth * self._first_depths.setdefault(module, depth)
            counted = depth if depth < LIMITS.smallest_mask or moves else 0.0
            self.peaks[module] = max(peak, counted, self.peaks.get(module, 0.0))
        if not self._earlier or step >= 1.05 * self._earlier[-1][0]:
            self._earlier.append((step, dict(self.peaks)))

    def growth(self, start: float = 0.5, end: float = 1.0) -> dict[str | None, float]:
        """By what factor each module's peak grew over a part of the run, such as its last half."""
        before, after = self._peaks_at(start), self._peaks_at(end)
        return {
            module: max(after.get(module, peak), LIMITS.negligible_peak)
            / max(before.get(module, peak), LIMITS.negligible_peak)
            for module, peak in self.peaks.items()
        }

    def growth_ahead(self) -> dict[str | None, float]:
        """For the modules that grow steadily, by what factor more if their trend holds."""
        if self._step < LIMITS.steps_for_a_trend:
            return {}
        # The slower of two stretches counts, so that one outlying batch is not taken for a trend.
        earlier, later = self.growth(0.5, _MIDWAY), self.growth(_MIDWAY, 1.0)
        steady = {module: min(earlier[module], later[module]) ** 2 for module in self.peaks}
        return {
            module: growth**LIMITS.doublings_ahead
            for module, growth in steady.items()
            if growth >= LIMITS.first_growth
        }

    def heading_for_overflow(self) -> list[str | None]:
        """The modules that lose their headroom if their trend holds."""
        return [
            module
            for module, factor in self.growth_ahead().items()
            if self.peaks[module] * factor > self._limit / LIMITS.headroom
        ]

    def warrants_longer_run(self, *, first_checkpoint: bool) -> bool:
        threshold = LIMITS.first_growth if first_checkpoint else LIMITS.later_growth
        fastest = max(self.growth().values(), default=1.0)
        return fastest >= threshold or self._accelerates() or bool(self.heading_for_overflow())

    def _accelerates(self) -> bool:
        """Exponential growth starts slowly, but squares its factor with each doubling."""
        before = self.growth(0.25, 0.5)
        return any(
            factor >= max(LIMITS.accelerating_growth, before[module] ** LIMITS.acceleration)
            for module, factor in self.growth().items()
        )

    def _peaks_at(self, share: float) -> Peaks:
        earlier = [peaks for step, peaks in self._earlier if step <= share * self._step]
        return earlier[-1] if earlier and share < 1 else self.peaks
