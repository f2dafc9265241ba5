"""The ways in which a run can differ from fp32, each measured against its limit."""

import math
from collections.abc import Callable, Iterable, Iterator
from enum import Enum
from statistics import fmean, median
from typing import NamedTuple

from autoprec.core.records import Record
from autoprec.core.wording import percent, times
from autoprec.verdict.learning import learns
from autoprec.verdict.limits import LIMITS, Tolerances
from autoprec.verdict.metrics import Metric, words_of
from autoprec.verdict.runs import Distance, Movement, Run, SameStep

_STILL = 1e-6  # the ratio that stands for no movement at all


class Measure(Enum):
    # On the same weights, so chaos plays no part. Their controls are in the run.
    GRADIENTS = "gradients"
    OWN_VALIDATION = "own validation"
    OWN_METRIC = "own metric"
    # Between two runs, which chaos can part. Their controls are further runs.
    UPDATES = "updates"
    BEHIND = "behind"
    LAG = "lag"
    """The same gap against a narrower limit, where the gradients are too coarse to vouch."""
    AHEAD = "ahead"
    FINAL_LOSS = "final loss"
    METRIC = "metric"
    REPORTED = "reported metric"
    """One that a script prints or logs."""


class Pair(NamedTuple):
    """Runs that share initial weights, batches and dropout masks."""

    run: Run
    reference: Run
    controls: tuple[Run, ...] = ()
    """fp32 again, disturbed once by as much as the recipe's format rounds."""


class Comparison(Record):
    """One measure of one run."""

    measure: Measure
    value: float
    limit: float
    """With the allowance for the scatter."""
    scatter: float | None
    """How far fp32 is from itself by this measure. None if no control was run."""
    complaint: str
    """A few words to say if it is over the limit."""
    tensor: str | None = None
    metric: str | None = None

    @property
    def excess(self) -> float:
        """The value as a multiple of its limit."""
        return self.value / self.limit if self.limit else math.inf if self.value > 0 else 0.0

    @property
    def missed(self) -> bool:
        return self.excess > 1 + 1e-6  # a drop of exactly one sample must not fail on rounding

    @property
    def beyond_any_scatter(self) -> bool:
        """Whether further controls could hardly explain the miss. A score moves in jumps, so a few
        equal ones do not show that."""
        if self.scatter is None or self.measure in (Measure.METRIC, Measure.REPORTED):
            return False
        needed = self.scatter + (self.value - self.limit) / LIMITS.scatter_multiple
        return needed > LIMITS.hopeless_scatter * self.scatter


def worst(comparisons: Iterable[Comparison]) -> Comparison | None:
    return max(comparisons, key=lambda comparison: comparison.excess, default=None)


def gradients(step: SameStep) -> Comparison:
    """The whole gradient if it misses, and otherwise whichever is nearer to its limit."""

    def compared(distance: Distance, tensor: str | None) -> Comparison:
        whose = f"gradient of {tensor}" if tensor else "gradients"
        return Comparison(
            measure=Measure.GRADIENTS,
            value=distance.own,
            limit=distance.allowed(
                LIMITS.tensor_gradient_error if tensor else LIMITS.gradient_error
            ),
            scatter=distance.control,
            complaint=f"{whose} {percent(distance.own)} off",
            tensor=tensor,
        )

    total = compared(step.total, None)
    if total.missed or step.of_tensor is None:
        return total
    return worst([total, compared(step.of_tensor, step.tensor)]) or total


def damaged(step: SameStep) -> bool:
    return step.batches >= LIMITS.same_step_batches and gradients(step).missed


def rounding_noise(run: Run) -> float:
    """The most that rounding the weights alone was seen to move the whole gradient."""
    return max((step.total.control or 0.0 for step in run.same_steps), default=0.0)


def on_same_weights(run: Run, reference: Run, tolerances: Tolerances) -> Iterator[Comparison]:
    """Validation in the recipe's own precision, against the same weights in fp32."""
    if shift := run.own_validation:
        learned = _learned(reference)
        limit = LIMITS.own_validation_tolerances * tolerances.loss
        yield Comparison(
            measure=Measure.OWN_VALIDATION,
            value=shift.own / learned,
            limit=shift.allowed(limit * learned) / learned,
            scatter=shift.control and shift.control / learned,
            complaint=f"validates {percent(shift.own / learned)} worse",
        )
    if drop := run.own_metric:
        yield Comparison(
            measure=Measure.OWN_METRIC,
            value=drop.own,
            limit=drop.allowed(metric_limit(reference, tolerances)),
            scatter=drop.control,
            complaint=f"metric down {drop.own:.2g} in its own precision",
        )


def each_loss(pair: Pair) -> list[tuple[str | None, Pair]]:
    """The pair once for each of a script's losses, with the line that backpropagates it."""
    found = []
    for loss in pair.reference.curves:
        run, reference = pair.run.with_only(loss), pair.reference.with_only(loss)
        controls = tuple(filter(None, (control.with_only(loss) for control in pair.controls)))
        if run and reference:
            found.append((loss.line, Pair(run, reference, controls)))
    return found or [(None, pair)]


def curves(pair: Pair, tolerances: Tolerances, *, hold_final_loss: bool) -> Iterator[Comparison]:
    for line, one in each_loss(pair):
        for found in _curve(one, tolerances, hold_final_loss=hold_final_loss):
            yield found.replace(complaint=f"{found.complaint} ({line})") if line else found
    if pair.run.metric is not None and pair.reference.metric is not None:
        limit = metric_limit(pair.reference, tolerances)
        drop = _against_controls(pair, Measure.METRIC, _metric_drop, limit)
        yield drop.replace(complaint=f"metric down {drop.value:.2g}")


def reported(pair: Pair, tolerances: Tolerances) -> Iterator[Comparison]:
    """Each of a script's own metrics. One that the run never reports is worse than any."""
    for true in pair.reference.metrics:
        if not math.isfinite(true.value):
            continue

        def drop(run: Run, reference: Run, true: Metric = true) -> float:
            own = run.metric_like(true)
            return own.drop_from(true.value) if own else math.inf

        own = pair.run.metric_like(true)
        limit = reported_limit(true, pair.reference, tolerances.metric, own)
        controls = tuple(one for one in pair.controls if math.isfinite(drop(one, one)))
        found = _against_controls(pair._replace(controls=controls), Measure.REPORTED, drop, limit)
        value = f"{own.value:.4g}" if own else "missing,"
        yield found.replace(
            metric=true.name, complaint=f"{true.name} {value} against {true.value:.4g}"
        )


def reported_limit(true: Metric, reference: Run, share: float, own: Metric | None = None) -> float:
    """A share of its size, since a script's metric may be a percentage or an error of 1e-6."""
    learned = reference.progress if words_of(true.name)[-1:] == ("loss",) else 0.0
    factor = LIMITS.own_validation_tolerances if own and own.in_half else 1.0
    return max(factor * share * max(abs(true.value), true.span, learned), true.resolution)


def _curve(pair: Pair, tolerances: Tolerances, *, hold_final_loss: bool) -> Iterator[Comparison]:
    run, reference, _ = pair
    if learns(reference):
        behind = _against_controls(pair, Measure.BEHIND, gap, tolerances.loss)
        yield behind.replace(complaint=f"{percent(behind.value)} behind fp32")
        if behind.scatter and not behind.missed and rounding_noise(run) > LIMITS.coarse_distance:
            limit, complaint = (
                tolerances.loss + behind.scatter,
                f"{percent(behind.value)} behind fp32",
            )
            yield behind.replace(measure=Measure.LAG, limit=limit, complaint=complaint)
        limit = LIMITS.ahead_tolerances * tolerances.loss
        ahead = _against_controls(pair, Measure.AHEAD, lambda *runs: -gap(*runs), limit)
        yield ahead.replace(complaint=f"trains differently, {percent(ahead.value)} ahead of fp32")
        limit = _final_loss_limit(reference, tolerances, hold=hold_final_loss)
        final = _against_controls(pair, Measure.FINAL_LOSS, _final_loss_rise, limit)
        losses = f"{run.losses[-1]:.3g} against {reference.losses[-1]:.3g}"
        yield final.replace(complaint=f"final loss {losses}")
    else:
        limit = tolerances.loss * reference.loss_size
        late = _against_controls(pair, Measure.FINAL_LOSS, _late_loss_rise, limit)
        losses = f"{_late_loss(run):.3g} against {_late_loss(reference):.3g}"
        yield late.replace(complaint=f"late loss {losses}")


def gap(run: Run, reference: Run) -> float:
    """Mean excess validation loss, as a share of what the reference learned."""
    # While batch-norm statistics lag, a loss can be in the hundreds. How many says nothing.
    ceiling = reference.losses[0] + reference.loss_size
    both = zip(run.losses[1:], reference.losses[1:], strict=True)
    return (
        fmean(min(own, ceiling) - min(other, ceiling) for own, other in both) / reference.progress
    )


def metric_limit(reference: Run, tolerances: Tolerances) -> float:
    """The allowed drop in the metric: never less than one sample is worth."""
    return max(tolerances.metric, 1 / max(1, reference.validation_samples))


def updates(pair: Pair) -> Comparison | None:
    """The movement that is least like fp32's."""
    return worst(movements(pair))


def movements(pair: Pair) -> list[Comparison]:
    """Of each weight matrix, and of the model as a whole. Values are logarithms of a ratio.

    A frozen gain or bias is not held against a recipe: the matrix beside it can do its work.
    """

    # A frozen weight may seem to move, when it is rounded.
    still = {
        n for n, one in pair.reference.movement.items() if one.follows and not any(one.distances)
    }
    weights = [n for n, one in pair.run.movement.items() if not (one.is_statistic or n in still)]

    def compared(tensor: str | None, point: int) -> Comparison:
        def log_ratio(run: Run, reference: Run) -> float:
            own, other = (
                _moved(each, [tensor] if tensor else weights, point) for each in (run, reference)
            )
            return math.log(max(own / other, _STILL))

        found = _against_controls(pair, Measure.UPDATES, log_ratio, math.log(LIMITS.movement_ratio))
        who = f"{tensor} moves" if tensor else "the weights move"
        complaint = f"{who} {times(math.exp(found.value))} as far as in fp32"
        if found.value <= math.log(_STILL):
            complaint = f"{tensor} does not move" if tensor else "the weights do not move"
        return found.replace(value=abs(found.value), tensor=tensor, complaint=complaint)

    points = min((len(one.distances) for one in pair.run.movement.values()), default=0)
    statistics = []
    for name, true in _drifting_statistics(pair, points - 1).items():
        own = pair.run.movement[name]
        if own.distances[points - 1] < LIMITS.frozen_share * true.distances[points - 1]:
            statistics.append(compared(name, points - 1))
        elif own.may_stall:
            complaint = f"{name} keeps changing, and would stall in 16 bits"
            stalled = compared(name, points - 1).replace(value=-math.log(_STILL))
            statistics.append(stalled.replace(complaint=complaint))
    return statistics + [
        compared(tensor, point)
        for point in range(points)
        for tensor in (None, *_moving_matrices(pair.reference.movement, point))
        if tensor in (None, *weights)
        and _moved(pair.reference, [tensor] if tensor else weights, point)
    ]


def _drifting_statistics(pair: Pair, point: int) -> dict[str, Movement]:
    """fp32's that are still on their way. One that stood still would fall ever further behind."""
    return {
        name: true
        for name, true in pair.reference.movement.items()
        if true.is_statistic
        and name in pair.run.movement
        and true.distances[point] > LIMITS.steady_drift * true.distances[0] > 0
    }


def _moving_matrices(movement: dict[str, Movement], point: int) -> list[str]:
    moved = {name: one.distances[point] for name, one in movement.items() if one.is_matrix}
    usual = median([distance for distance in moved.values() if distance] or [0.0])
    least = LIMITS.negligible_movement * usual
    return [name for name in moved if moved[name] > (0 if movement[name].follows else least)]


def _moved(run: Run, names: list[str], point: int) -> float:
    tensors = [run.movement[name] for name in names if name in run.movement]
    return math.sqrt(sum(one.size * one.distances[point] ** 2 for one in tensors))


def _against_controls(
    pair: Pair, measure: Measure, difference: Callable[[Run, Run], float], limit: float
) -> Comparison:
    squares = [difference(control, pair.reference) ** 2 for control in pair.controls]
    scatter = math.sqrt(fmean(squares)) if squares else None
    return Comparison(
        measure=measure,
        value=difference(pair.run, pair.reference),
        limit=limit + LIMITS.scatter_multiple * (scatter or 0.0),
        scatter=scatter,
        complaint="",
    )


def _final_loss_rise(run: Run, reference: Run) -> float:
    return run.losses[-1] - reference.losses[-1]


def _late_loss(run: Run) -> float:
    """The best of the last half, which one spike cannot spoil."""
    return min(run.losses[len(run.losses) // 2 + 1 :])


def _late_loss_rise(run: Run, reference: Run) -> float:
    return _late_loss(run) - _late_loss(reference)


def _metric_drop(run: Run, reference: Run) -> float:
    return (reference.metric or 0.0) - (run.metric or 0.0)


def _learned(reference: Run) -> float:
    return max(reference.progress, LIMITS.least_learned * reference.loss_size) or 1.0


def _final_loss_limit(reference: Run, tolerances: Tolerances, *, hold: bool) -> float:
    _, *losses = reference.losses
    if hold:
        allowed = max(LIMITS.half_optimizer_final_loss, tolerances.loss) * abs(losses[-1])
    else:  # the second term is for a loss that ends near zero
        size = LIMITS.final_loss_tolerances * abs(losses[-1])
        allowed = tolerances.loss * max(size, losses[0] - min(losses))
    return allowed or tolerances.loss * reference.progress
