"""What goes wrong when the optimizer itself works in half precision."""

from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from autoprec.core.wording import parameter_share
from autoprec.diagnosis.replay import replay
from autoprec.recipes.formats import FP16
from autoprec.recipes.knobs import Choice, Problem
from autoprec.recipes.recipe import KNOBS, Recipe
from autoprec.step.precision import Precision
from autoprec.trials.model_state import names_of_weights
from autoprec.trials.replayable import ReplayableStep, backward
from autoprec.verdict.findings import Cause, Diagnosis, Finding
from autoprec.verdict.measures import Comparison

_USE_FP32_WEIGHTS = "Use a mode that updates fp32 weights: fp16-master or a mixed mode."
_SECOND_MOMENTS = ("exp_avg_sq", "square_avg", "sum")
# Where the second moment is lost the step is divided by eps alone, so eps must stand in for the
# root of the smallest value that fp16 holds, which is 2.4e-4.
_EPS_FOR_FP16 = (1e-4, 1e-3)
_NOTABLE_SHARE = 0.05
_LOST_UPDATES = 0.25
# With more of the weights in fp32, a mode that keeps them all so is the simpler answer.
_FEW_PARAMETERS = 0.25


def lost_second_moment(precision: Precision) -> Diagnosis | None:
    """Adam's denominator is zero, or far too small, in fp16. Call it after the first update."""
    recipe = precision.recipe
    lost = total = 0
    eps, worst = 0.0, (0, "")
    for name, group_eps, moment in _fp16_second_moments(precision):
        eps = recipe.eps or group_eps
        zeros = moment.numel() - int(moment.count_nonzero())
        lost, total = lost + zeros, total + moment.numel()
        worst = max(worst, (zeros, name.rpartition(".")[0]))
    eps_vanishes = eps < FP16.smallest / 2
    if not lost or not (eps_vanishes or (lost / total > _NOTABLE_SHARE and eps < _EPS_FOR_FP16[0])):
        return None
    consequence = (
        f"eps {eps:g} rounds to zero too, so the update divides by zero"
        if eps_vanishes
        else f"their updates are divided by eps {eps:g} alone"
    )
    finding = Finding(
        cause="underflow",
        phase="optimizer",
        step=1,
        module=worst[1],
        message=f"the optimizer's second moment is zero in fp16 for {lost / total:.0%} of the "
        f"weights, and {consequence}.",
        remedy="An eps of 1e-4 or more avoids this, but may change the steps too much. "
        f"{_USE_FP32_WEIGHTS}",
    )
    remedies = tuple(recipe.replace(eps=value) for value in _EPS_FOR_FP16)
    return Diagnosis(
        findings=(finding,), remedies=remedies, problems=(Problem.SECOND_MOMENT_UNDERFLOW,)
    )


def overflowed_second_moment(precision: Precision, update: int | None) -> Diagnosis | None:
    names = [name for name, _, moment in _fp16_second_moments(precision) if moment.isinf().any()]
    if not names:
        return None
    finding = Finding(
        cause="overflow",
        phase="optimizer",
        step=update,
        module=names[0].rpartition(".")[0],
        message=f"the optimizer's second moment is inf in fp16 for {len(names)} parameters, so "
        "some weights have stopped moving.",
        remedy=f"Clip the gradients. {_USE_FP32_WEIGHTS}",
    )
    remedy = precision.recipe.replace(clip_norm=100.0)  # its square still fits
    return Diagnosis(
        findings=(finding,), remedies=(remedy,), problems=(Problem.SECOND_MOMENT_OVERFLOW,)
    )


def lost_updates(step: ReplayableStep, update: int | None) -> Diagnosis | None:
    """Updates too small to move a half-precision weight. This takes a real step to see."""
    precision = step.precision
    if precision.recipe.small_updates or not precision.recipe.precision.half_optimizer:
        return None  # most weights then stand still in any one step, and nothing is lost
    precision.backpropagate(step.forward(step.prepare()), partial(backward, step))
    weights = {
        name: (weight, weight.detach().to("cpu", copy=True), (weight.grad != 0).cpu())
        for name, weight in precision.model.named_parameters()
        if weight.element_size() == 2 and weight.grad is not None and not weight.grad.is_sparse
    }
    has_updated = precision.conclude()
    precision.clear()
    if not has_updated:
        return None
    stuck = {name: int((push & (w.cpu() == old)).sum()) for name, (w, old, push) in weights.items()}
    share = sum(stuck.values()) / max(1, sum(int(push.sum()) for _, _, push in weights.values()))
    if share < _LOST_UPDATES:
        return None
    stored = precision.recipe.precision.weights
    finding = Finding(
        cause="rounding",
        phase="optimizer",
        step=update,
        module=max(stuck, key=stuck.__getitem__).rpartition(".")[0],
        message=f"{share:.0%} of the weights that have a gradient do not move: an update under "
        f"about {stored.rounding:.2%} of a weight is rounded away in {stored}.",
        remedy=_USE_FP32_WEIGHTS,
    )
    return Diagnosis(findings=(finding,))


def lost_outside_the_optimizer(
    step: ReplayableStep, missed: Sequence[Comparison], update: int | None
) -> Diagnosis | None:
    """A tensor that the model's own code updates, such as a moving average, and that lags."""
    precision, recipe = step.precision, step.precision.recipe
    trained = set(precision.updater.parameters)
    stepped = {name for name, weight in precision.model.named_parameters() if weight in trained}
    others = [miss for miss in missed if miss.tensor and miss.tensor not in stepped]
    if not others or not recipe.precision.half_weights:
        return None
    worst, stored = max(others, key=lambda miss: miss.excess), recipe.precision.weights
    op = replay(step, recipe).writers.get(worst.tensor or "")
    finding = Finding(
        cause="rounding",
        phase="forward",
        step=update,
        module=(worst.tensor or "").rpartition(".")[0],
        op=op and op.name,
        source=op and op.source,
        message=f"{worst.complaint}. It is updated outside the optimizer, and a step under about "
        f"{stored.rounding:.2%} of a value is rounded away in {stored}.",
        remedy="Keep that state in fp32 and update it with `.float()` values, or use a mixed mode.",
    )
    owners = {(miss.tensor or "").rpartition(".")[0] for miss in others} | {*recipe.keep_fp32}
    kept = tuple(name for name, _ in precision.model.named_modules() if name in owners)
    remedies = (recipe.replace(keep_fp32=kept),) if all(kept) else ()
    return Diagnosis(findings=(finding,), remedies=remedies, problems=(Problem.IN_A_MODULE,))


def with_small_updates(diagnosis: Diagnosis, recipe: Recipe) -> Diagnosis:
    """Add the ways of keeping bf16's small updates that this recipe has not tried."""
    knob, first = KNOBS["small_updates"], diagnosis.findings[0]
    assert isinstance(knob.values, Choice)
    methods = (None, *knob.values.options)
    untried = methods[methods.index(recipe.small_updates) + 1 :]
    if not (untried and knob.applies(recipe.precision) and first.phase in ("optimizer", None)):
        return diagnosis
    remedy = f"{first.remedy} Or set small_updates to {' or '.join(map(str, untried))}."
    return Diagnosis(
        findings=(first.replace(remedy=remedy), *diagnosis.findings[1:]),
        remedies=(*diagnosis.remedies, *(recipe.replace(small_updates=m) for m in untried)),
        problems=(*diagnosis.problems, Problem.LOST_UPDATES),
    )


def unlike_updates(
    precision: Precision, missed: Sequence[Comparison], update: int | None
) -> Diagnosis:
    """Matrices that move much further than in fp32, or much less far."""
    recipe, model = precision.recipe, precision.model
    worst = max(missed, key=lambda miss: miss.excess)
    names = {miss.tensor.rpartition(".")[0] for miss in missed if miss.tensor}
    kept = tuple(name for name, _ in model.named_modules() if name in {*names, *recipe.keep_fp32})
    spared = {weight for name in kept for weight in model.get_submodule(name).parameters()}
    share = sum(w.numel() for w in spared) / sum(w.numel() for w in model.parameters())
    remedy, remedies = _USE_FP32_WEIGHTS, []
    if recipe.precision.half_weights and kept != recipe.keep_fp32 and share <= _FEW_PARAMETERS:
        remedy = f"Keep {', '.join(kept)} in fp32 ({parameter_share(share)}). {remedy}"
        remedies.append(recipe.replace(keep_fp32=kept))
    cause: Cause
    cause, why = "rounding", f"{recipe.precision.weights} cannot hold its updates"
    if recipe.eps:
        cause, why = "changed-eps", f"eps {recipe.eps:g} changes its updates"
    finding = Finding(
        cause=cause,
        phase="optimizer",
        step=update,
        module=worst.tensor.rpartition(".")[0] if worst.tensor else None,
        message=f"{worst.complaint}, though the gradients agree: {why}.",
        remedy=remedy,
    )
    return Diagnosis(findings=(finding,), remedies=tuple(remedies), problems=(Problem.IN_A_MODULE,))


def _fp16_second_moments(precision: Precision) -> Iterator[tuple[str, float, Tensor]]:
    updater = precision.updater
    names = names_of_weights(precision.model)
    for group in updater.groups:
        for parameter in group["params"]:
            state = updater.state_of(parameter)
            for moment in (state[key] for key in _SECOND_MOMENTS if key in state):
                if moment.dtype == torch.float16 and isinstance(group.get("eps"), int | float):
                    yield names.get(parameter, ""), group["eps"], moment
