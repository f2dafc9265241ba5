"""Faults that fp32 has too: bad data, divergence, and arithmetic with no finite answer."""

import math

from autoprec.core.user_code import one_line
from autoprec.diagnosis.culprits import number, subject
from autoprec.diagnosis.non_finite import origin_of
from autoprec.diagnosis.replay import Trace
from autoprec.recipes.knobs import Problem, Switch
from autoprec.recipes.recipe import KNOBS, Recipe, knobs_that_reach
from autoprec.tensors.batches import batch_size, tensors_in
from autoprec.trials.replayable import ReplayableStep, StepKind
from autoprec.verdict.findings import Diagnosis, Finding, Phase
from autoprec.verdict.runs import Run

_LOWER_RATES = (0.3, 0.1, 0.03, 0.01, 0.001)
_OUTLIER = 20.0


def in_fp32_too(fp32: Trace, step: ReplayableStep, update: int | None) -> Diagnosis:
    """Why a pass fails in fp32, when training was not diverging."""
    origin = origin_of(fp32.spoiled) if fp32.spoiled else None
    finding = Finding(
        cause="invalid-math",
        phase=phase_of(step, in_backward=origin is not None and origin.in_backward),
        step=update,
        batch=step.position,
        message="the loss is not finite in fp32 either.",
        remedy="No precision will help: guard that op's input, or drop the batch that provokes it.",
    )
    if origin:
        finding = finding.replace(
            module=origin.module,
            op=(origin.forward or origin).name,
            source=origin.source,
            message=f"{subject(origin)} has no finite result, in fp32 either.",
        )
    elif raised := fp32.raised:
        message = f"fp32 raises too: {one_line(raised.error)}"
        finding = finding.replace(module=raised.module, source=raised.source, message=message)
    return Diagnosis(findings=(finding,))


def only_in_this_run(finding: Finding, recipe: Recipe) -> Diagnosis:
    """In place of `in_fp32_too`, where fp32's own run does not meet the fault."""
    what = f"{finding.op} has no finite result" if finding.op else "the step fails"
    finding = finding.replace(
        cause="rounding",
        message=f"{what}, even when replayed in fp32, on the weights and state that earlier steps "
        f"in {recipe.precision} have left.",
        remedy="Guard that op's input, or use a mode with more precision.",
    )
    if not (finding.module and recipe.precision.half):
        return Diagnosis(findings=(finding,))
    remedy = recipe.replace(keep_fp32=tuple(dict.fromkeys([*recipe.keep_fp32, finding.module])))
    return Diagnosis(findings=(finding,), remedies=(remedy,), problems=(Problem.IN_A_MODULE,))


def bad_data(step: ReplayableStep, update: int | None) -> Diagnosis | None:
    size = batch_size(step.batch)
    for index, tensor in enumerate(tensors_in(step.batch)):
        if not tensor.is_floating_point() or tensor.is_sparse:
            continue
        # A batch may carry an additive mask, whose -inf is deliberate.
        is_mask = bool(((tensor == 0) | (tensor == -math.inf)).all())
        where = (~tensor.isfinite()).nonzero()
        if is_mask or not len(where):
            continue
        data = "training" if step.kind is StepKind.TRAINING else "validation"
        first = tuple(where[0].tolist())
        finding = Finding(
            cause="bad-data",
            phase="data",
            step=update,
            batch=step.position,
            sample=first[0] if first and len(tensor) == size else None,
            message=f"tensor {index} of this {data} "
            f"batch holds {tensor[first].item()} at {list(first)} ({len(where)} such in all).",
            remedy="No precision will help: mend or drop that sample.",
        )
        return Diagnosis(findings=(finding,))
    return None


def outlying_sample(step: ReplayableStep) -> tuple[int, float] | None:
    """The one sample whose values dwarf the rest of its batch, and its largest value."""
    if step.kind is StepKind.SCORE:
        return None
    size = batch_size(step.batch)
    for tensor in tensors_in(step.batch):
        if tensor.is_floating_point() and not tensor.is_sparse and tensor.shape[:1] == (size,):
            peaks = tensor.reshape(size, -1).abs().nan_to_num(0.0, 0.0).float()
            if size > 2 and peaks.numel():
                top = peaks.amax(1).topk(2)
                if top.values[0] > _OUTLIER * top.values[1] > 0:
                    return int(top.indices[0]), float(top.values[0])
    return None


def divergence(run: Run, planned_steps: int, gradient_norm: float | None) -> Diagnosis:
    recipe, losses = run.recipe, run.train_losses
    course = f"went from {number(losses[0])} to {number(max(losses))}" if losses else "exploded"
    finding = Finding(
        cause="divergence",
        phase="optimizer",
        step=(run.fault and run.fault.step) or run.steps or None,
        message=f"training diverges: the loss {course}"
        + (f", then came {run.fault.summary}" if run.fault else "")
        + ". fp32 does no better with these weights.",
        remedy="Lower the learning rate, clip the gradients, warm up, or use amsgrad.",
    )
    remedies: list[Recipe] = [
        recipe.replace(lr_scale=float(f"{recipe.lr_scale * factor:.2g}")) for factor in _LOWER_RATES
    ]
    knobs = knobs_that_reach(Problem.DIVERGENCE)
    switches = [name for name in knobs if isinstance(KNOBS[name].values, Switch)]
    remedies[2:2] = [
        recipe.replace(clip_norm=float(f"{gradient_norm or 1.0:.1g}")),
        recipe.replace(warmup_steps=planned_steps // 3),
        *(recipe.replace(**{name: True}) for name in switches),
    ]
    return Diagnosis(
        findings=(finding,),
        remedies=tuple(remedy for remedy in remedies if remedy != recipe),
        problems=(Problem.DIVERGENCE,),
    )


def phase_of(step: ReplayableStep, *, in_backward: bool) -> Phase:
    if step.kind is not StepKind.TRAINING:
        return "validation"
    return "backward" if in_backward else "forward"
