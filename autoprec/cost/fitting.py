"""The least change that makes a job fit its card."""

from collections.abc import Iterator

from autoprec.cost.mode_counts import CountedModes
from autoprec.cost.op_counts import OpCounts
from autoprec.cost.prediction import largest_batch, room_on
from autoprec.hardware.catalogue import Gpu
from autoprec.recipes.modes import Mode

_MOST_GPUS, _GPUS_PER_MACHINE = 4096, 8


def change_that_fits(counted: CountedModes, gpu: Gpu, mode: Mode) -> str:
    """In order of how little they change: the first two leave the arithmetic as it is."""
    for change, counts in _changes(counted, gpu, mode):
        if batch := _batch_that_fits(counts, gpu):
            more = counts.batch_size // batch
            smaller = f"use batches of {batch:,}, and accumulate {more:,} times as many"
            return "; ".join(filter(None, [change, smaller if more > 1 else None]))
    return "no single change is enough; try FSDP together with checkpointing"


def _changes(counted: CountedModes, gpu: Gpu, mode: Mode) -> Iterator[tuple[str | None, OpCounts]]:
    yield None, (own := counted.share(mode))
    has_room_for_weights = all(size.fixed < room_on(gpu) for size in own.live_bytes)
    if has_room_for_weights and (counts := counted.checkpointed(mode)):
        yield "checkpoint the activations of each block", counts
    if not mode.half_optimizer and (half := counted.in_half_weights(gpu)):
        yield f"use {half}, if `autoprec tune` passes it", counted.share(half)
    gpus = 2 * counted.spread.shards
    while gpus <= _MOST_GPUS:
        machine = min(gpus, _GPUS_PER_MACHINE)
        spread = counted.spread.replace(gpus=gpus, shards=gpus, gpus_per_machine=machine)
        yield f"shard it over {gpus:,} GPUs with FSDP", counted.share(mode, spread)
        gpus *= 2


def _batch_that_fits(counts: OpCounts, gpu: Gpu) -> int:
    """One that divides the batch. While it accumulates, the gradients are there throughout."""
    size = counts.batch_size
    if largest_batch(counts, room_on(gpu)) >= size:
        return size
    most = max(moment.fixed for moment in counts.live_bytes)
    moments = tuple(moment._replace(fixed=most) for moment in counts.live_bytes)
    largest = largest_batch(counts.replace(live_bytes=moments), room_on(gpu))
    return next((batch for batch in range(largest, 0, -1) if size % batch == 0), 0)
