"""What goes wrong when autocast casts each weight only once in a forward pass."""

from collections import Counter

from autoprec.diagnosis.beyond_precision import phase_of
from autoprec.diagnosis.drift import drift
from autoprec.diagnosis.replay import Trace, replay
from autoprec.recipes.knobs import Problem
from autoprec.tracing.tracer import Op
from autoprec.trials.replayable import ReplayableStep
from autoprec.trials.same_step import is_cache_stale
from autoprec.verdict.findings import Cause, Diagnosis, Finding

# Without the cache, the gradients must be this much nearer to fp32's for it to be blamed.
_GAIN = 2.0


def cache_at_fault(step: ReplayableStep, update: int | None) -> Diagnosis | None:
    recipe, scale = step.precision.recipe, step.precision.loss_scale
    if not recipe.autocast_cache:
        return None
    without = recipe.replace(autocast_cache=False)
    plain = replay(step, without, scale=scale, keep_samples=True)
    if (cast := _most_repeated_cast(plain)) is None:
        return None
    cause: Cause
    if stale := is_cache_stale(step):
        cause = "stale-cache"
        message = (
            "a weight changes between two uses in one forward pass, and autocast's cache serves "
            "its earlier value."
        )
    else:
        fp32, cached = (replay(step, r, scale=scale, keep_samples=True) for r in (None, recipe))
        error, error_without = (drift(trace, fp32).gradient_error for trace in (cached, plain))
        if not (cached.clean and error > _GAIN * error_without):
            return None
        cause = "rounding"
        message = (
            f"with autocast's cache, the gradients from a weight's many uses are added up in "
            f"{recipe.precision.compute}. They are {error:.1%} off, and {error_without:.1%} "
            "without it."
        )
    finding = Finding(
        cause=cause,
        phase=phase_of(step, in_backward=not stale),
        step=update,
        module=cast.module,
        source=cast.source,
        message=message,
        remedy="Turn the cache off, as with `torch.autocast(..., cache_enabled=False)`.",
    )
    return Diagnosis(findings=(finding,), remedies=(without,), problems=(Problem.AUTOCAST_CACHE,))


def _most_repeated_cast(trace: Trace) -> Op | None:
    """Of a trained weight. None if each is cast once, since the cache then changes nothing."""
    casts = [op for op in trace.ops if op.name == "_to_copy" and op.weight and not op.in_backward]
    uses = Counter(op.weight for op in casts)
    cast = max(reversed(casts), key=lambda op: uses[op.weight], default=None)
    return cast if cast and uses[cast.weight] > 1 else None
