"""Pass, fail or inconclusive: a pure function of recorded numbers.

There are two witnesses: the gradients on the same step, and the learning curve. A recipe fails if
either contradicts it, and passes if at least one of them can speak.
"""

from enum import Enum
from typing import Literal

from autoprec.core.records import Record
from autoprec.verdict import measures
from autoprec.verdict.learning import learns
from autoprec.verdict.limits import LIMITS, Tolerances
from autoprec.verdict.measures import Comparison, Measure, Pair
from autoprec.verdict.runs import Distance, Run

Status = Literal["passed", "failed", "inconclusive"]

_CURVE = (Measure.BEHIND, Measure.AHEAD, Measure.FINAL_LOSS, Measure.METRIC, Measure.REPORTED)


class Doubt(Enum):
    """Why the learning curve cannot vouch for a recipe."""

    NO_REFERENCE = "fp32 cannot run"
    NOT_REPEATABLE = "runs are not repeatable"
    NO_LEARNING = "fp32 hardly learns"
    SELF_MADE = "the model makes its own data"


class Rules(Record):
    """What one pair of runs is held to."""

    tolerances: Tolerances = Tolerances()
    same_schedule: bool = True
    """False if the recipe changes the rate, clipping, warm-up or amsgrad, and so may be ahead."""
    compare_updates: bool = False
    hold_final_loss: bool = False


class Verdict(Record):
    status: Status
    reason: str
    comparisons: tuple[Comparison, ...] = ()
    doubt: Doubt | None = None
    gap: float | None = None
    """As a share of what fp32 learned. None if it learned nothing, or the run was cut short."""
    gradients: Distance | None = None
    """The whole gradient's distance from fp32's, at the step where it was largest."""

    def of(self, *wanted: Measure) -> Comparison | None:
        """Among these measures, the comparison that is nearest to its limit or furthest over."""
        return measures.worst([c for c in self.comparisons if c.measure in wanted])

    @property
    def misses(self) -> list[Comparison]:
        """Those that say most about the cause come first."""
        return [comparison for comparison in self.comparisons if comparison.missed]

    @property
    def scatter(self) -> float | None:
        """The gap of fp32 to itself, if a miss called for controls."""
        behind = self.of(Measure.BEHIND)
        return behind.scatter if behind and self.gap is not None else None

    @property
    def excess(self) -> float:
        """The worst measure as a multiple of its limit. A fault has no measure, and is worst."""
        nearest = self.of(*Measure)
        return nearest.excess if nearest else float("inf") if self.status == "failed" else 0.0

    @property
    def controls_wanted(self) -> int:
        """How many control runs it takes before the misses may be believed."""
        if any(miss.measure is Measure.UPDATES for miss in self.misses):
            return LIMITS.update_controls
        on_curve = [miss for miss in self.misses if miss.measure in _CURVE]
        if any(miss.beyond_any_scatter for miss in on_curve):
            return LIMITS.fewest_controls
        return LIMITS.controls if on_curve else 0

    @property
    def may_be_chance(self) -> bool:
        """Whether it failed only in ways that another seed might not."""
        narrow = (Measure.OWN_VALIDATION, Measure.OWN_METRIC)
        return bool(self.misses) and all(
            miss.measure in (*_CURVE, Measure.LAG)
            or (miss.measure in narrow and miss.excess < LIMITS.gross_miss)
            for miss in self.misses
        )

    @property
    def only_lags(self) -> bool:
        """Whether its one miss is of the kind that counts only if every seed has it."""
        return [miss.measure for miss in self.misses] == [Measure.LAG]


def judge(pair: Pair, rules: Rules) -> Verdict:
    """The verdict on one paired run."""
    run, reference, _ = pair
    if run.fault:
        return Verdict(status="failed", reason=run.fault.summary)
    if reference.fault:
        reason = f"fp32: {reference.fault.summary}"
        return Verdict(status="inconclusive", reason=reason, doubt=Doubt.NO_REFERENCE)

    doubt = _doubt(run, reference)
    # On data that each run has made for itself, neither of two losses is the better one.
    finished = doubt is not Doubt.SELF_MADE and len(run.losses) == len(reference.losses)
    gaps = [
        measures.gap(*one[:2])
        for _, one in measures.each_loss(pair)
        if finished and learns(one.reference)
    ]
    verdict = Verdict(
        status="passed",
        reason="within tolerance" + (", given fp32's scatter" if pair.controls else ""),
        comparisons=_comparisons(pair, rules, finished=finished),
        doubt=doubt,
        gap=max(gaps, default=None),
        gradients=max((step.total for step in run.same_steps), key=lambda d: d.own, default=None),
    )
    if verdict.misses:
        return verdict.replace(status="failed", reason=verdict.misses[0].complaint)
    if verdict.doubt and not same_step_speaks(run):
        return verdict.replace(status="inconclusive", reason=verdict.doubt.value)
    return verdict


def same_step_speaks(run: Run) -> bool:
    """Whether damage would have stood out from the noise of rounding."""
    return any(
        (step.total.control or 0.0) < LIMITS.blind_distance or step.tensor
        for step in run.same_steps
    )


def _comparisons(pair: Pair, rules: Rules, *, finished: bool) -> tuple[Comparison, ...]:
    run, reference, _ = pair
    steps = [(step, measures.gradients(step)) for step in run.same_steps]
    found = [
        # A miss with too few batches to repeat it on is left to the later steps.
        measures.worst([one for step, one in steps if measures.damaged(step) or not one.missed]),
        measures.updates(pair) if rules.compare_updates else None,
        *measures.on_same_weights(run, reference, rules.tolerances),
    ]
    if finished:
        curves = measures.curves(pair, rules.tolerances, hold_final_loss=rules.hold_final_loss)
        found += [one for one in curves if rules.same_schedule or one.measure is not Measure.AHEAD]
    if len(run.losses) == len(reference.losses):
        found += measures.reported(pair, rules.tolerances)
    return tuple(filter(None, found))


def _doubt(run: Run, reference: Run) -> Doubt | None:
    if run.fingerprint != reference.fingerprint:
        return Doubt.SELF_MADE if reference.moving_target else Doubt.NOT_REPEATABLE
    losses = measures.each_loss(Pair(reference, reference))
    return None if any(learns(one.reference) for _, one in losses) else Doubt.NO_LEARNING
