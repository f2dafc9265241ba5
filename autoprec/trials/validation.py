"""Validation on altered weights, which puts a validation result in proportion."""

import math
from collections.abc import Callable
from statistics import fmean

from autoprec.core.limits import LIMITS, Tolerances
from autoprec.core.measures import Measure, on_same_weights
from autoprec.core.runs import Distance, Run
from autoprec.training.layout import Layout
from autoprec.trials.model_state import ModelState, disturb, is_matrix
from autoprec.trials.trainee import Moment, Trainee
from autoprec.workload.user_code import UserCodeError

_NEAR_ZERO = 1e-3  # exactly zero would make 0/0 of a normalisation


def untrained_loss(
    trainee: Trainee, moments: list[Moment], layout: Layout | None = None
) -> float | None:
    """The loss of a model that knows nothing, such as log(classes). None if it has no such loss."""
    state = ModelState(trainee.model)
    try:
        for weight in filter(is_matrix, trainee.model.parameters()):
            if weight.is_floating_point():
                weight.data.mul_(_NEAR_ZERO)
        loss = fmean(trainee.validation_losses(moments, layout))
    except UserCodeError:
        return None
    finally:
        state.restore()
    return loss if math.isfinite(loss) else None


def with_control(
    trainee: Trainee, moments: list[Moment], run: Run, reference: Run, tolerances: Tolerances
) -> dict[str, Distance]:
    """The run's own-precision results that miss their limits, each now with its control."""
    missed = {c.measure for c in on_same_weights(run, reference, tolerances) if c.missed}
    found = {}
    if Measure.OWN_VALIDATION in missed and run.own_validation:
        control = _scatter(
            trainee,
            lambda layout: fmean(trainee.validation_losses(moments, layout)),
            run.losses[-1],
        )
        found["own_validation"] = run.own_validation._replace(control=control)
    if Measure.OWN_METRIC in missed and run.own_metric and run.metric is not None:
        control = _scatter(
            trainee, lambda layout: trainee.metric(trainee.scoring(moments), layout), run.metric
        )
        found["own_metric"] = run.own_metric._replace(control=control)
    return found


def _scatter(trainee: Trainee, measure: Callable[[Layout], float | None], true: float) -> float:
    state, squares = ModelState(trainee.model), []
    for draw in range(LIMITS.controls):
        with trainee.in_strict_fp32() as layout:
            disturb(trainee.model.parameters(), trainee.precision.recipe.precision.rounding, draw)
            value = measure(layout)
        state.restore()
        if value is not None and math.isfinite(value):
            squares.append((value - true) ** 2)
    return math.sqrt(fmean(squares or [0.0]))
