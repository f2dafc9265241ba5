"""The gates of a check: each compares what was saved with what was just measured."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from autoprec.core.baseline import Baseline
from autoprec.core.errors import suggestion
from autoprec.core.modes import Mode
from autoprec.core.results import Check, Performance
from autoprec.core.runs import Fault, Run
from autoprec.core.verdict import MIN_HEADROOM, Limits, diverged, learns, metric_limit
from autoprec.diagnosis.assessor import Assessment

# How far a figure may drift from the saved one. The first four are counted, not timed, and repeat
# exactly on unchanged code; the slack is for harmless edits and other library versions.
SHARE_KEPT = 0.9
MEMORY_GROWTH = 1.1
LEARNING_KEPT = 0.5
SCALE_KEPT = 1 / 16
# A quarter more time in the low-precision path leaves 0.8 of the speed-up.
SPEEDUP_KEPT = 0.9

_FAULTS_OF = {"headroom": ("headroom", "growth"), "loss-scale": ("collapse",)}
_STOPPED = "the run stopped early"


@dataclass
class Observed:
    """What today's code did. A part that is missing has its reason in `obstacle`."""

    modules: dict[str, int] | None = None
    reference: Run | None = None
    paired: Assessment | None = None
    soak: Run | None = None
    reduced_share: float | None = None
    performance: Performance | None = None
    same_hardware: bool = False
    obstacle: str = _STOPPED

    @property
    def runs(self) -> list[Run]:
        paired = [run for run, _ in self.paired.pairs] if self.paired else []
        return [*paired, *filter(None, [self.soak])]

    @property
    def faults(self) -> list[Fault]:
        return [run.fault for run in filter(None, [self.reference, *self.runs]) if run.fault]

    @property
    def complete(self) -> bool:
        return self.soak is not None and all(fault.kind == "behind" for fault in self.faults)


def speed_limit(saved: Performance) -> float:
    """From the low end of the saved interval, in case that measurement was a lucky one."""
    low = saved.speedup_interval[0] if saved.speedup_interval else saved.speedup
    return SPEEDUP_KEPT * (low or 1.0)


class Gates:
    """With `against_saved` off, only the gates that any recipe must pass can fail."""

    def __init__(
        self, name: str, baseline: Baseline, now: Observed, *, against_saved: bool
    ) -> None:
        self._name, self._baseline, self._now = name, baseline, now
        self._recipe, self._saved = baseline.recipe, baseline.evidence
        self._against_saved = against_saved

    def __iter__(self) -> Iterator[Check]:
        """Only those that apply to the recipe."""
        mode = self._recipe.precision
        yield self._finite()
        if self._saved.gap is not None or self._recipe != self._baseline.reference:
            yield self._gap()
            if self._saved.metric is not None:
                yield self._metric()
        if mode.half == "fp16":
            yield self._headroom()
        if self._recipe.loss_scale:
            yield self._loss_scale()
        if self._recipe.keep_fp32:
            yield self._fp32_modules()
        if mode is not Mode.FP32:
            yield self._reduced_share()
        yield self._memory()
        yield self._learning()
        if mode is not Mode.FP32:
            yield self._speedup()

    def _finite(self) -> Check:
        now = self._now
        row = self._row("finite", saved=max(self._saved.paired_steps, self._saved.soak_steps))
        elsewhere = ("behind", *(kind for kinds in _FAULTS_OF.values() for kind in kinds))
        limit = self._baseline.options.steps
        row = row.replace(limit=limit, bound="at least")
        for run in filter(None, [now.reference, *now.runs]):
            if run.fault and run.fault.kind not in elsewhere:
                whose = "fp32: " if run is now.reference else ""
                return _failed(row.replace(now=run.steps), whose + run.fault.summary)
        if now.soak and diverged(now.soak):
            return _failed(row, "the soak diverges")
        if not now.complete:
            return self._skipped(row)
        return row.replace(now=max(run.steps for run in now.runs))

    def _gap(self) -> Check:
        limit = self._baseline.options.tolerance
        row = self._row("gap", saved=self._saved.gap, limit=limit, unit="share")
        paired = self._now.paired
        if paired is None or (paired.run.fault and paired.verdict.gap is None):
            return self._skipped(row)
        verdict, row = paired.verdict, row.replace(now=paired.verdict.gap)
        only_the_metric = verdict.reason.startswith("metric") and (verdict.gap or 0.0) <= limit
        if verdict.status == "passed" or (only_the_metric and self._saved.metric is not None):
            return row
        return row.replace(status=verdict.status, reason=verdict.reason)

    def _metric(self) -> Check:
        saved, paired = self._saved, self._now.paired
        row = self._row("metric-drop", saved=(saved.fp32_metric or 0.0) - (saved.metric or 0.0))
        if paired is None or (drop := paired.verdict.metric_drop) is None:
            gone = paired and paired.verdict.status == "passed"
            return self._skipped(row, "evaluate() is no longer defined" if gone else None)
        limits = Limits(metric_tolerance=self._baseline.options.metric_tolerance)
        limit = metric_limit(paired.pairs[0].reference, limits)
        row = row.replace(now=drop, limit=limit)
        return _failed(row, "evaluate() is below fp32's") if drop > limit * (1 + 1e-6) else row

    def _headroom(self) -> Check:
        rooms = [run.headroom for run in self._now.runs if run.headroom is not None]
        row = self._row("headroom", saved=self._saved.headroom, now=min(rooms, default=None))
        return self._by_faults(row.replace(limit=MIN_HEADROOM, unit="times", bound="at least"))

    def _loss_scale(self) -> Check:
        assert self._recipe.loss_scale is not None
        saved = self._saved.lowest_loss_scale
        lowest = min((run.lowest_scale for run in self._now.runs if run.lowest_scale), default=None)
        limit = self._recipe.loss_scale.collapse_point
        if self._against_saved and saved:
            limit = max(limit, SCALE_KEPT * saved)
        row = self._row("loss-scale", saved=saved, now=lowest, limit=limit, bound="at least")
        paired = self._now.paired
        if paired and paired.failed and paired.diagnosis.knobs == ("loss_scale",):
            return _failed(row, "gradients are flushed to zero at this scale")
        if lowest is not None and lowest < limit:
            return _failed(row, "gradients overflow until the scale is this low")
        return self._by_faults(row)

    def _fp32_modules(self) -> Check:
        wanted, modules = self._recipe.keep_fp32, self._now.modules
        row = self._row("fp32-modules", saved=len(wanted), limit=len(wanted), bound="at least")
        if modules is None:
            return self._skipped(row)
        missing = [name for name in wanted if name not in modules]
        row = row.replace(now=len(wanted) - len(missing))
        names = ", ".join(f"'{name}'{suggestion(name, modules)}" for name in missing)
        return _failed(row, f"no longer in the model: {names}") if missing else row

    def _reduced_share(self) -> Check:
        saved = self._saved.performance.reduced_share
        row = self._row("reduced-share", saved=saved, limit=SHARE_KEPT * saved, unit="share")
        row = row.replace(now=self._now.reduced_share, bound="at least")
        return self._by_limit(row, "less of the matmul work runs in reduced precision")

    def _memory(self) -> Check:
        saved, now = self._saved.performance, self._now.performance
        row = self._row(
            "memory", saved=saved.memory_bytes, limit=MEMORY_GROWTH * saved.memory_bytes
        )
        row = row.replace(unit="bytes", estimated=saved.memory_source == "estimated")
        if self._now.reduced_share is not None and (
            not now or now.memory_source != saved.memory_source
        ):
            return self._skipped(row, f"it was {saved.memory_source} on other hardware")
        return self._by_limit(row.replace(now=now and now.memory_bytes), "a step needs more memory")

    def _learning(self) -> Check:
        saved = self._saved.fp32_initial_loss - self._saved.fp32_best_loss
        row = self._row("fp32-learning", saved=saved, bound="at least")
        reference = self._now.reference
        if not self._saved.fp32_learns:
            return self._skipped(row, "fp32 hardly learned when the baseline was saved")
        if reference is None or reference.fault:
            return self._skipped(row)
        # A loss that was merely rescaled has a limit rescaled with it.
        rescaled = abs(reference.losses[0]) / (abs(self._saved.fp32_initial_loss) or 1.0)
        row = row.replace(now=reference.progress, limit=LEARNING_KEPT * saved * min(1.0, rescaled))
        if diverged(reference) or not learns(reference):
            return _failed(row, "fp32 diverges" if diverged(reference) else "fp32 hardly learns")
        return self._by_limit(row, "fp32's validation loss improves far less")

    def _speedup(self) -> Check:
        saved, now = self._saved.performance, self._now.performance
        row = self._row("speed-up", saved=saved.speedup, unit="times", bound="at least")
        hardware = self._baseline.hardware.name
        if saved.speed_source == "estimated":
            row = row.replace(now=now and now.speedup, estimated=True)
            return self._skipped(row, f"an estimate is no gate; tune on a real {hardware} for one")
        if not self._now.same_hardware:
            return self._skipped(row, f"it was measured on other hardware ({hardware})")
        row = row.replace(now=now and now.speedup, limit=speed_limit(saved))
        return self._by_limit(row, "slower against fp32 than it was, in most of three measurements")

    def _row(self, name: str, **fields: Any) -> Check:
        return Check(baseline=self._name, name=name, status="passed", **fields)

    def _by_faults(self, row: Check) -> Check:
        for fault in self._now.faults:
            if fault.kind in _FAULTS_OF[row.name]:
                return _failed(row, fault.summary)
        return row if self._now.complete else self._skipped(row.replace(now=None))

    def _by_limit(self, row: Check, complaint: str) -> Check:
        if row.now is None or row.limit is None:
            return self._skipped(row)
        if not self._against_saved:
            return row.replace(limit=None)
        within = row.now >= row.limit if row.bound == "at least" else row.now <= row.limit
        return row if within else _failed(row, complaint)

    def _skipped(self, row: Check, reason: str | None = None) -> Check:
        return row.replace(status="skipped", reason=reason or self._now.obstacle)


def _failed(row: Check, reason: str) -> Check:
    return row.replace(status="failed", reason=reason)
