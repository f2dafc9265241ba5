"""A recipe's speed and memory: timed on real hardware, estimated for a target."""

from collections.abc import Iterable, Iterator

from autoprec.cost.counting import Count
from autoprec.cost.op_counts import OpCounts
from autoprec.cost.prediction import ESTIMATOR, estimate, speedup_range
from autoprec.cost.spreading import UNDER_A_POLICY, share_of
from autoprec.cost.timing import Time
from autoprec.hardware.catalogue import Gpu, find_gpu
from autoprec.jobs.results import Performance
from autoprec.process.executor import Executor
from autoprec.recipes.recipe import Recipe

# One step is a rough guide, so a mode is dropped at a glance only when it is far behind; further
# behind where the hardware gives reason to hope.
_HOPELESS_SPEEDUP = {"accelerated": 0.33, "unaccelerated": 0.8, "unavailable": 0.8}


def estimated(executor: Executor, recipe: Recipe, fp32: Recipe | None, target: str) -> Performance:
    counts = counts_of(executor, recipe)
    against = counts if fp32 == recipe else counts_of(executor, fp32) if fp32 else None
    return next(costed([counts], against, find_gpu(target)))


def counts_of(executor: Executor, recipe: Recipe) -> OpCounts:
    """Under FSDP, one rank's share of the step, with its communication."""
    spread, mode = executor.profile.spread, recipe.precision
    if spread.shards == 1:
        return executor.run(Count(recipe=recipe)).counts
    form = recipe.replace(precision=UNDER_A_POLICY.get(mode, mode), half_reduction=False)
    counted = executor.run(Count(recipe=form))
    spread = spread.replace(reduced_bytes=2 if recipe.half_reduction and mode.half else 4)
    return share_of(counted.counts, spread, mode, counted.batches)


def costed(steps: Iterable[OpCounts], fp32: OpCounts | None, gpu: Gpu) -> Iterator[Performance]:
    """What each of these counted steps would cost on the card."""
    other = estimate(fp32, gpu) if fp32 else None
    for counts in steps:
        own = other if other and counts is fp32 else estimate(counts, gpu)
        speedup = other.step_ms / own.step_ms if other else None
        yield Performance(
            speed_source="estimated",
            step_ms=own.step_ms,
            speedup=speedup,
            speedup_range=speedup_range(speedup) if speedup and counts is not fp32 else None,
            step_ms_range=own.step_ms_range,
            estimator=ESTIMATOR,
            bound=own.bound,
            memory_bytes=own.memory_bytes,
            memory_source="estimated",
            reduced_share=counts.reduced_share,
            fits=own.fits,
            largest_batch=own.largest_batch,
        )


def measured(
    executor: Executor,
    recipe: Recipe,
    fp32: Recipe | None,
    *,
    fp32_split: int = 1,
    thorough: bool = True,
    repeat: int = 0,
) -> Performance:
    """`fp32` is None where it cannot run. Without `thorough`, a far slower mode is let go early."""
    support = executor.hardware.precisions[recipe.precision]
    timing = executor.run(
        Time(
            recipe=recipe,
            against=None if recipe.is_plain_fp32 else fp32,
            against_split=fp32_split,
            give_up_below=0.0 if thorough else _HOPELESS_SPEEDUP[support],
            repeat=repeat,
        )
    )
    if executor.profile.is_sharded and not timing.memory_is_measured:
        # A count of FSDP's own passes cannot see it free the weights that it has gathered.
        timing = timing.replace(memory_bytes=counts_of(executor, recipe).peak_bytes)
    return Performance(
        speed_source="measured",
        step_ms=timing.step_ms,
        speedup=1.0 if recipe.is_plain_fp32 else timing.speedup,
        speedup_interval=timing.interval,
        memory_bytes=timing.memory_bytes,
        memory_source="measured" if timing.memory_is_measured else "counted",
        reduced_share=timing.reduced_share,
    )
