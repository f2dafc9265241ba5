"""Whether fp32 itself trains worse than it did, beyond what another seed would explain.

A refactor that reorders random draws is another seed. So one run that is nearly as good as the
saved one settles it, and a failure takes several seeds, with an allowance for their scatter.
"""

import math
from collections.abc import Sequence
from statistics import fmean, geometric_mean, stdev
from typing import Literal, NamedTuple

from autoprec.jobs.baseline import Baseline
from autoprec.verdict.learning import learns
from autoprec.verdict.limits import LIMITS
from autoprec.verdict.measures import metric_limit
from autoprec.verdict.metrics import MetricEvidence
from autoprec.verdict.runs import Run


class Drift(NamedTuple):
    now: float
    limit: float
    bound: Literal["at most", "at least"]
    complaint: str
    settled: bool
    """Some seed is within the limit even without an allowance for scatter."""


class Fp32Drift:
    """Today's fp32 runs against the saved evidence. A figure is None without runs to give it."""

    def __init__(self, baseline: Baseline, runs: Sequence[Run]) -> None:
        self._saved, self._tolerances = baseline.evidence, baseline.options.tolerances
        self._runs = runs

    @property
    def wants_more_seeds(self) -> bool:
        losses = (self.learning, self.final_loss) if self.gates_the_loss else ()
        drifts = filter(None, (*losses, self.metric, *map(self.reported, self._saved.metrics)))
        stopped_learning = self._saved.fp32_learns and not self.learns
        return stopped_learning or not all(drift.settled for drift in drifts)

    @property
    def gates_the_loss(self) -> bool:
        """A GAN's loss, or a policy's, says nothing of how well it trains."""
        return self._saved.fp32_learns or not any(run.moving_target for run in self._runs)

    @property
    def learns(self) -> bool:
        return any(map(learns, self._runs))

    @property
    def learning(self) -> Drift | None:
        saved = self._saved
        if not (self._runs and saved.fp32_learns):
            return None
        # A loss that was merely scaled down has a limit scaled with it.
        shrunk = min(1.0, abs(self._runs[0].losses[0]) / (abs(saved.fp32_initial_loss) or 1.0))
        limit = LIMITS.learning_kept * (saved.fp32_initial_loss - saved.fp32_best_loss) * shrunk
        best = max(run.progress for run in self._runs)
        complaint = "fp32's validation loss improves far less"
        return Drift(best, limit, "at least", complaint, best >= limit)

    @property
    def final_loss(self) -> Drift | None:
        if not self._runs:
            return None
        losses, saved = (
            [run.losses[-1] for run in self._runs],
            self._rescaled * self._saved.fp32_final_loss,
        )
        limit = saved + LIMITS.final_loss_drift * self._loss_size
        positive = min(saved, *losses) > 0
        if positive:
            limit = min(limit, LIMITS.final_loss_growth * saved)
        complaint = f"fp32 ends higher than it did, on {len(losses)} seeds"
        if min(losses) <= limit or len(losses) == 1:
            return Drift(min(losses), limit, "at most", complaint, min(losses) <= limit)
        if positive:  # such losses scatter by a factor
            widened = _widened(math.log(limit / saved), [math.log(loss) for loss in losses])
            return Drift(
                geometric_mean(losses), saved * math.exp(widened), "at most", complaint, False
            )
        return Drift(
            fmean(losses), saved + _widened(limit - saved, losses), "at most", complaint, False
        )

    @property
    def metric(self) -> Drift | None:
        saved = self._saved.fp32_metric
        scores = [run.metric for run in self._runs if run.metric is not None]
        if saved is None or not scores:
            return None
        slack = max(metric_limit(self._runs[0], self._tolerances), LIMITS.metric_drift * abs(saved))
        return _of_scores(
            saved, scores, slack, f"fp32 scores lower than it did, on {len(scores)} seeds"
        )

    def reported(self, saved: MetricEvidence) -> Drift | None:
        """One of a script's own metrics."""
        found = list(filter(None, (run.metric_like(saved) for run in self._runs)))
        if not found:
            return None
        sign, share = 1 if saved.higher_is_better else -1, self._tolerances.metric
        slack = max(max(share, LIMITS.metric_drift) * abs(saved.fp32_value), found[0].resolution)
        complaint = f"worse in fp32 than it was, on {len(found)} seeds"
        if found[0].step != saved.step:
            complaint += f"; it is now read at step {found[0].step:,}, and was at {saved.step:,}"
        scores = [sign * one.value for one in found if math.isfinite(one.value)] or [-math.inf]
        drift = _of_scores(sign * saved.fp32_value, scores, slack, complaint)
        if saved.higher_is_better:
            return drift
        return drift._replace(now=-drift.now, limit=-drift.limit, bound="at most")

    @property
    def _loss_size(self) -> float:
        """The loss of knowing nothing. Each sign of it can be inflated, so the least counts."""
        run, first = self._runs[0], self._rescaled * self._saved.fp32_initial_loss
        if not self._saved.fp32_learns:  # it may have begun converged
            return max(abs(first), abs(run.untrained_loss or 0.0))
        return min(abs(first), abs(run.train_losses[0]), abs(run.untrained_loss or first))

    @property
    def _rescaled(self) -> float:
        """By what factor the loss has been multiplied. A bad start raises the first loss alone."""
        saved, run = self._saved, self._runs[0]
        if not (saved.fp32_untrained_loss and saved.fp32_initial_loss and run.untrained_loss):
            return 1.0
        factors = (
            run.untrained_loss / saved.fp32_untrained_loss,
            run.losses[0] / saved.fp32_initial_loss,
        )
        if min(factors) > LIMITS.rescaled_loss:
            return min(factors)
        return max(factors) if min(factors) > 0 and max(factors) < 1 / LIMITS.rescaled_loss else 1.0


def _of_scores(saved: float, scores: Sequence[float], slack: float, complaint: str) -> Drift:
    """Where higher is better."""
    limit = saved - slack
    if max(scores) >= limit or len(scores) == 1:
        return Drift(max(scores), limit, "at least", complaint, max(scores) >= limit)
    return Drift(fmean(scores), saved - _widened(slack, scores), "at least", complaint, False)


def _widened(slack: float, values: Sequence[float]) -> float:
    """The slack is for other data and the scatter for other seeds, which are independent."""
    return math.hypot(slack, LIMITS.scatter_multiple * stdev(values))
