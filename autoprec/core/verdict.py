"""Pass, fail or inconclusive: a pure function of recorded numbers."""

from collections.abc import Sequence
from itertools import pairwise
from statistics import fmean, median, stdev
from typing import Literal, NamedTuple

from autoprec.core.records import Record
from autoprec.core.runs import Run

MIN_HEADROOM = 2.0
# A gap within this many tolerances may be one seed's bad luck. Real faults start near 16%.
BORDERLINE = 5.0
# Evaluating in half shifts a healthy loss too (1.4% for flan-t5-small in bf16).
OWN_VALIDATION_TOLERANCES = 3.0
# Half weights lose small updates slowly, which shows in the final loss before the gap.
HALF_WEIGHTS_LENGTH = 4
HALF_WEIGHTS_FINAL_LOSS = 0.05
FINAL_LOSS_TOLERANCES = 25.0
MIN_LEARNING = 0.005
BLOW_UP = 10.0

Status = Literal["passed", "failed", "inconclusive"]


class Pair(NamedTuple):
    """Two runs that share initial weights, batches and dropout masks."""

    run: Run
    reference: Run


class Limits(Record):
    tolerance: float = 0.01
    metric_tolerance: float = 0.01
    noise: float = 0.0
    """The gap between two fp32 runs, where kernels are not deterministic."""
    hold_final_loss: bool = False


class Verdict(Record):
    status: Status
    reason: str
    gap: float | None = None
    metric_drop: float | None = None
    borderline: bool = False
    """A narrow miss, or a lead so large that it must be luck: more seeds should decide."""


def gap(run: Run, reference: Run) -> float:
    """Mean excess validation loss, as a share of what the reference learned."""
    excess = [own - other for own, other in zip(run.losses, reference.losses, strict=False)]
    return fmean(excess[1:]) / reference.progress


def learns(reference: Run) -> bool:
    """Whether the loss fell by more than it wobbles, and by enough to measure a gap against."""
    start, *later = reference.losses
    rises = [after - before for before, after in pairwise(later) if after > before]
    return (
        reference.weights_moved
        and reference.progress > MIN_LEARNING * abs(start)
        and start - median(later) > fmean(rises or [0.0])
    )


def loss_exploded(run: Run) -> bool:
    """Whether the training loss ended far above where it began."""
    if not run.train_losses:
        return False
    return far_above(max(run.train_losses[-3:]), run.train_losses[0])


def diverged(run: Run) -> bool:
    """Whether a run that stayed finite blew up all the same."""
    if not (run.losses and run.train_losses):
        return False
    if loss_exploded(run) and far_above(run.losses[-1], run.losses[0]):
        return True
    # The loss may come down again, to where a network of dead units leaves it.
    usual = max(run.train_losses[0], run.losses[0], key=abs)  # one batch can be an easy one
    spiked = far_above(max(run.train_losses), usual)
    return spiked and not learns(run)


def far_above(loss: float, start: float) -> bool:
    return loss - start > BLOW_UP * abs(start)


def clearly_behind(run: Run, reference: Run, tolerance: float) -> bool:
    """Whether an unfinished run is so far behind that finishing it would be a waste."""
    points = len(run.losses) - 1
    if points < 2 or not learns(reference):
        return False
    gap_if_it_caught_up_now = gap(run, reference) * points / (len(reference.losses) - 1)
    return gap_if_it_caught_up_now > BORDERLINE * tolerance


def metric_limit(reference: Run, limits: Limits) -> float:
    """The allowed drop in the metric: never less than one sample is worth."""
    return max(limits.metric_tolerance, 1 / max(1, reference.validation_samples))


def judge(pairs: Sequence[Pair], limits: Limits) -> Verdict:
    """The verdict on one recipe, from one paired run per seed. The mean over seeds decides."""
    for run, _ in pairs:
        if run.fault and run.fault.kind != "behind":
            return Verdict(status="failed", reason=run.fault.summary)
    if obstacle := next(filter(None, map(_obstacle, pairs)), None):
        return Verdict(status="inconclusive", reason=obstacle)

    gaps = [gap(*pair) for pair in pairs]
    mean_gap = fmean(gaps)
    if any(run.fault for run, _ in pairs):
        return Verdict(status="failed", reason="far behind fp32", gap=mean_gap)
    drops = [
        reference.metric - run.metric
        for run, reference in pairs
        if run.metric is not None and reference.metric is not None
    ]
    drop = fmean(drops) if drops else None
    excess, reason = max(_excesses(pairs, limits, mean_gap, drop))
    verdict = Verdict(status="passed", reason="within tolerance", gap=mean_gap, metric_drop=drop)
    if limits.noise > limits.tolerance and mean_gap <= limits.tolerance + limits.noise:
        return verdict.replace(
            status="inconclusive", reason=f"fp32 differs from itself by {limits.noise:.1%}"
        )
    if excess > 1 + 1e-6:  # a drop of exactly one sample must not fail on rounding
        return verdict.replace(status="failed", reason=reason, borderline=excess <= BORDERLINE)
    # Where rounding sends training down another path, luck can hide even gross damage.
    gross = BORDERLINE * limits.tolerance
    if len(gaps) > 1 and mean_gap + 2 * stdev(gaps) / len(gaps) ** 0.5 > gross:
        return verdict.replace(status="inconclusive", reason="the seeds disagree")
    return verdict.replace(borderline=mean_gap < -gross)


def _obstacle(pair: Pair) -> str | None:
    run, reference = pair
    if reference.fault:
        return f"fp32: {reference.fault.summary}"
    if run.fingerprint != reference.fingerprint:
        return "runs are not repeatable"
    return None if learns(reference) else "fp32 hardly learns"


def _excesses(
    pairs: Sequence[Pair], limits: Limits, mean_gap: float, drop: float | None
) -> list[tuple[float, str]]:
    """Each measure as a multiple of its limit, with what to say if it is the worst."""
    excesses = [(mean_gap / limits.tolerance, f"{mean_gap:.1%} behind fp32")]
    if drop is not None:
        excesses.append(
            (drop / metric_limit(pairs[0].reference, limits), f"metric down {drop:.2g}")
        )
    shifts = [
        (run.own_validation - run.losses[-1]) / reference.progress
        for run, reference in pairs
        if run.own_validation is not None
    ]
    if shifts:
        shift, limit = fmean(shifts), OWN_VALIDATION_TOLERANCES * limits.tolerance
        excesses.append((shift / limit, f"validates {shift:.1%} worse"))
    final = fmean(_final_loss_excess(pair, limits) for pair in pairs)
    ending = [fmean(run.losses[-1] for run in side) for side in zip(*pairs, strict=True)]
    return [*excesses, (final, f"final loss {ending[0]:.3g} against {ending[1]:.3g}")]


def _final_loss_excess(pair: Pair, limits: Limits) -> float:
    """A huge first loss makes any gap look small, so the last one has a limit of its own."""
    own, (_, *reference) = pair.run.losses[-1], pair.reference.losses
    size = abs(reference[-1])
    if limits.hold_final_loss:
        allowed = max(HALF_WEIGHTS_FINAL_LOSS, limits.tolerance) * size
    else:  # the second term is for a loss that ends near zero
        later_progress = reference[0] - min(reference)
        allowed = limits.tolerance * max(FINAL_LOSS_TOLERANCES * size, later_progress)
    return (own - reference[-1]) / (allowed or limits.tolerance * pair.reference.progress)
