"""The gates of a check: each compares what was saved with what was just measured."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from autoprec.core.errors import suggestion
from autoprec.core.wording import percent
from autoprec.jobs.baseline import Baseline
from autoprec.jobs.results import Check, Performance
from autoprec.recipes.knobs import Problem
from autoprec.recipes.modes import Mode
from autoprec.regression.fp32_drift import Drift, Fp32Drift
from autoprec.search.tester import RecipeResult, evaluates_finitely
from autoprec.verdict.findings import Fault
from autoprec.verdict.judge import Verdict
from autoprec.verdict.learning import diverged
from autoprec.verdict.limits import LIMITS, collapse_point
from autoprec.verdict.measures import Measure
from autoprec.verdict.metrics import MetricEvidence, meant_by
from autoprec.verdict.runs import Run

_FAULTS_OF = {"headroom": ("headroom", "growth"), "loss-scale": ("collapse",)}
_OF_THE_LOSS = (
    Measure.BEHIND,
    Measure.LAG,
    Measure.AHEAD,
    Measure.FINAL_LOSS,
    Measure.OWN_VALIDATION,
)
_NO_EVALUATE = "evaluate() is no longer defined"
_NOT_ESTIMATED = "it was estimated, and this run is on a real device"
OTHER_ESTIMATOR = (
    "another release's estimator made the saved figure; `check --update` re-records it"
)
_STOPPED = "the run stopped early"


@dataclass
class Observed:
    """What today's code did. A part that is missing has its reason in `obstacle`."""

    modules: dict[str, int] | None = None
    references: list[Run] = field(default_factory=list)
    """fp32 on the saved seed, and on more if that was worse than the saved evidence."""
    fp32_failure: Run | None = None
    paired: RecipeResult | None = None
    soak: Run | None = None
    reduced_share: float | None = None
    performance: Performance | None = None
    same_hardware: bool = False
    obstacle: str = _STOPPED

    @property
    def runs(self) -> list[Run]:
        paired = self.paired.runs if self.paired else []
        return [*paired, *filter(None, [self.soak])]

    @property
    def faults(self) -> list[Fault]:
        return [run.fault for run in filter(None, [self.fp32_failure, *self.runs]) if run.fault]

    @property
    def complete(self) -> bool:
        return self.soak is not None and not self.faults


def speed_limit(saved: Performance) -> float:
    """From the low end of the saved interval, in case that measurement was a lucky one."""
    low = saved.speedup_interval[0] if saved.speedup_interval else saved.speedup
    return LIMITS.speedup_kept * (low or 1.0)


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
        saved, fp32 = self._saved, Fp32Drift(self._baseline, self._now.references)
        if saved.evaluates_finitely:
            yield self._evaluation()
        compared = saved.gap is not None or saved.gradient_error is not None
        if compared or self._recipe != self._baseline.reference:
            yield self._gradients()
            if mode.half_optimizer or self._recipe.eps != self._baseline.reference.eps:
                yield self._updates()
            yield self._gap()
            if saved.metric is not None or any(run.metric is not None for run in self._now.runs):
                yield self._metric()
            yield from self._reported()
        if mode.compute.needs_scaling:
            yield self._headroom()
        if self._recipe.loss_scale:
            yield self._loss_scale()
        if self._recipe.named_modules:
            yield self._fp32_modules()
        if mode is not Mode.FP32:
            yield self._reduced_share()
        yield self._memory()
        # A model that had converged has no learning to guard, but one that never moves has a fault.
        if saved.fp32_learns or any(not run.weights_moved for run in self._now.references):
            yield self._learning(fp32)
        if fp32.gates_the_loss:
            yield self._drift("fp32-final-loss", saved.fp32_final_loss, fp32.final_loss)
        if saved.fp32_metric is not None:
            yield self._drift("fp32-metric", saved.fp32_metric, fp32.metric)
        for metric in saved.metrics:
            yield self._fp32_reported(metric, fp32)
        if saved.performance.speed_source == "estimated":
            yield self._step_time()
        if not self._recipe.is_plain_fp32:
            yield self._speedup()

    def _finite(self) -> Check:
        now = self._now
        row = self._row("finite", saved=max(self._saved.paired_steps, self._saved.soak_steps))
        elsewhere = [kind for kinds in _FAULTS_OF.values() for kind in kinds]
        limit = self._baseline.options.steps
        row = row.replace(limit=limit, bound="at least")
        for run in filter(None, [now.fp32_failure, *now.runs]):
            if run.fault and run.fault.kind not in elsewhere:
                whose = "fp32: " if run is now.fp32_failure else ""
                return _failed(row.replace(now=run.steps), whose + run.fault.summary)
        if now.fp32_failure:
            return _failed(row, "fp32 diverges")
        if now.soak and diverged(now.soak):
            return _failed(row, "the soak diverges")
        if not now.complete:
            return self._skipped(row)
        return row.replace(now=max(run.steps for run in now.runs))

    def _evaluation(self) -> Check:
        row, finite = self._row("evaluation"), evaluates_finitely(self._now.runs)
        if finite is None:
            return self._skipped(row, "no trial reaches one" if self._now.complete else None)
        if finite or not self._against_saved:
            return row
        return _failed(row, "a model returns NaN or inf there, in fp32 too")

    def _gradients(self) -> Check:
        row = self._row("gradients", saved=self._saved.gradient_error, unit="share")
        verdict = self._verdict
        if verdict is None:
            return self._skipped(row)
        found = verdict.of(Measure.GRADIENTS)
        if found is None or verdict.gradients is None:
            return self._skipped(row, "fp32 gave no gradient to compare with")
        if found.missed:
            return _failed(row.replace(now=found.value, limit=found.limit), found.complaint)
        total = verdict.gradients
        return row.replace(now=total.own, limit=total.allowed(LIMITS.gradient_error))

    def _updates(self) -> Check:
        row, verdict = self._row("updates", unit="times"), self._verdict
        if verdict is None:
            return self._skipped(row)
        if (found := verdict.of(Measure.UPDATES)) is None:
            return self._skipped(row, "fp32's weights do not move")
        row = row.replace(now=math.exp(found.value), limit=math.exp(found.limit))
        return _failed(row, found.complaint) if found.missed else row

    def _gap(self) -> Check:
        row, verdict = self._row("gap", saved=self._saved.gap, unit="share"), self._verdict
        if verdict is None:
            return self._skipped(row.replace(limit=self._baseline.options.tolerance))
        behind = verdict.of(Measure.BEHIND)
        row = row.replace(now=verdict.gap, limit=behind and behind.limit)
        if misses := [miss for miss in verdict.misses if miss.measure in _OF_THE_LOSS]:
            return _failed(row, misses[0].complaint)
        if verdict.status != "passed" and not verdict.misses:
            return row.replace(status=verdict.status, reason=verdict.reason)
        if verdict.doubt:
            return row.replace(reason=f"no worse than fp32, but {verdict.doubt.value}")
        return row.replace(reason=_beside_scatter(verdict.scatter, percent))

    def _metric(self) -> Check:
        saved, verdict = self._saved, self._verdict
        drop = None if saved.metric is None else (saved.fp32_metric or 0.0) - saved.metric
        row = self._row("metric-drop", saved=drop)
        if verdict is None:
            return self._skipped(row)
        trained, own = verdict.of(Measure.METRIC), verdict.of(Measure.OWN_METRIC)
        if (found := own if own and own.missed else trained) is None:
            return self._skipped(row, _NO_EVALUATE if verdict.comparisons else None)
        row = row.replace(now=found.value, limit=found.limit)
        if found.missed:
            return _failed(row, found.complaint)
        return row.replace(reason=_beside_scatter(found.scatter, "{:.2g}".format))

    def _reported(self) -> Iterator[Check]:
        """Each of a script's own metrics, against today's fp32."""
        saved = {metric.name: metric.value for metric in self._saved.metrics}
        verdict, paired = self._verdict, self._now.paired
        compared = {one.metric: one for one in verdict.comparisons} if verdict else {}
        trues = {true.name: true for true in paired.pair.reference.metrics} if paired else {}
        for name in (name for name in saved | trues if name in compared or name in saved):
            row = self._row(f"metric: {name}", saved=saved.get(name))
            if not (paired and (found := compared.get(name))):
                yield self._skipped(row, "fp32 gave no value to compare with" if verdict else None)
                continue
            true, own = trues[name], paired.run.metric_like(trues[name])
            row = row.replace(now=own and own.value, limit=true.value + found.limit)
            if true.higher_is_better:
                row = row.replace(limit=true.value - found.limit, bound="at least")
            reason = _beside_scatter(found.scatter, "{:.2g}".format)
            yield _failed(row, found.complaint) if found.missed else row.replace(reason=reason)
        for name in self._baseline.options.metric_names:
            if not meant_by(name, saved | trues):
                yield self._skipped(self._row(f"metric: {name}"), "no trial reaches an evaluation")

    def _fp32_reported(self, saved: MetricEvidence, fp32: Fp32Drift) -> Check:
        row = self._drift(f"fp32-metric: {saved.name}", saved.fp32_value, fp32.reported(saved))
        if row.reason != _NO_EVALUATE:
            return row
        row = row.replace(reason="the script no longer reports it within a trial")
        return row.replace(status="failed") if self._against_saved else row

    @property
    def _verdict(self) -> Verdict | None:
        """None if a fault left nothing to compare."""
        paired = self._now.paired
        return paired.verdict if paired and not paired.run.fault else None

    def _headroom(self) -> Check:
        rooms = [run.headroom for run in self._now.runs if run.headroom is not None]
        row = self._row("headroom", saved=self._saved.headroom, now=min(rooms, default=None))
        return self._by_faults(row.replace(limit=LIMITS.headroom, unit="times", bound="at least"))

    def _loss_scale(self) -> Check:
        assert self._recipe.loss_scale is not None
        saved = self._saved.lowest_loss_scale
        lowest = min((run.lowest_scale for run in self._now.runs if run.lowest_scale), default=None)
        limit = collapse_point(self._recipe.loss_scale)
        if self._against_saved and saved:
            limit = max(limit, LIMITS.scale_kept * saved)
        row = self._row("loss-scale", saved=saved, now=lowest, limit=limit, bound="at least")
        paired = self._now.paired
        if paired and paired.failed and paired.diagnosis.problems == (Problem.GRADIENT_RANGE,):
            return _failed(row, "gradients are flushed to zero at this scale")
        if lowest is not None and lowest < limit:
            return _failed(row, "gradients overflow until the scale is this low")
        return self._by_faults(row)

    def _fp32_modules(self) -> Check:
        wanted, modules = self._recipe.named_modules, self._now.modules
        row = self._row("fp32-modules", saved=len(wanted), limit=len(wanted), bound="at least")
        if modules is None:
            return self._skipped(row)
        missing = [name for name in wanted if name not in modules]
        row = row.replace(now=len(wanted) - len(missing))
        names = ", ".join(f"'{name}'{suggestion(name, modules)}" for name in missing)
        return _failed(row, f"no longer in the model: {names}") if missing else row

    def _reduced_share(self) -> Check:
        saved = self._saved.performance.reduced_share
        row = self._row(
            "reduced-share", saved=saved, limit=LIMITS.reduced_share_kept * saved, unit="share"
        )
        row = row.replace(now=self._now.reduced_share, bound="at least")
        return self._by_limit(row, "less of the matmul work runs in reduced precision")

    def _memory(self) -> Check:
        saved, now = self._saved.performance, self._now.performance
        row = self._row(
            "memory", saved=saved.memory_bytes, limit=LIMITS.memory_growth * saved.memory_bytes
        )
        row = row.replace(unit="bytes", estimated=saved.memory_source == "estimated")
        if self._now.reduced_share is not None and (
            not now or now.memory_source != saved.memory_source
        ):
            return self._skipped(row, f"it was {saved.memory_source} on other hardware")
        return self._by_limit(row.replace(now=now and now.memory_bytes), "a step needs more memory")

    def _learning(self, fp32: Fp32Drift) -> Check:
        saved = self._saved.fp32_initial_loss - self._saved.fp32_best_loss
        if not self._saved.fp32_learns:
            row = self._row("fp32-learning", saved=saved, bound="at least")
            return self._skipped(row, "the weights do not move, and fp32 never learned")
        row = self._drift("fp32-learning", saved, fp32.learning)
        if self._now.fp32_failure and diverged(self._now.fp32_failure):
            return _failed(row, "fp32 diverges")
        if self._now.references and not fp32.learns and not self._now.fp32_failure:
            return _failed(row, "fp32 hardly learns")
        return row

    def _drift(self, name: str, saved: float, drift: Drift | None) -> Check:
        row = self._row(name, saved=saved)
        if drift is None or self._now.fp32_failure:
            gone = self._now.references and not self._now.fp32_failure
            return self._skipped(row, _NO_EVALUATE if gone else None)
        row = row.replace(now=drift.now, limit=drift.limit, bound=drift.bound)
        return self._by_limit(row, drift.complaint)

    def _step_time(self) -> Check:
        saved, now = self._saved.performance.step_ms, self._now.performance
        row = self._row("step-time", saved=saved, limit=LIMITS.step_time_growth * saved, unit="ms")
        row = row.replace(estimated=True)
        if obstacle := self._unlike_estimates:
            return self._skipped(row, obstacle)
        return self._by_limit(row.replace(now=now and now.step_ms), "a step has more work in it")

    def _speedup(self) -> Check:
        saved, now = self._saved.performance, self._now.performance
        row = self._row("speed-up", saved=saved.speedup, unit="times", bound="at least")
        complaint = "slower against fp32 than it was"
        if saved.speed_source == "estimated":
            row = row.replace(estimated=True)
            if obstacle := self._unlike_estimates:
                return self._skipped(row, obstacle)
        elif self._now.same_hardware:
            complaint += ", in most of three measurements"
        else:
            hardware = self._baseline.hardware.name
            return self._skipped(row, f"it was measured on other hardware ({hardware})")
        if saved.speedup is None:
            return self._skipped(row, "fp32 did not fit when the baseline was saved")
        return self._by_limit(
            row.replace(now=now and now.speedup, limit=speed_limit(saved)), complaint
        )

    @property
    def _unlike_estimates(self) -> str | None:
        """Why today's speed cannot be held to a saved estimate, if it cannot."""
        saved, now = self._saved.performance, self._now.performance
        if now and now.speed_source != "estimated":
            return _NOT_ESTIMATED
        is_other = now and now.estimator != saved.estimator and self._against_saved
        return OTHER_ESTIMATOR if is_other else None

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


def _beside_scatter(scatter: float | None, spelt: Callable[[float], str]) -> str | None:
    return f"fp32's own scatter is {spelt(scatter)}" if scatter else None


def _failed(row: Check, reason: str) -> Check:
    return row.replace(status="failed", reason=reason)
