"""One GPU's share of a step that DDP or FSDP spreads over several, from the count of the whole."""

from autoprec.cost.op_counts import Collective, Kernel, OpCounts, Size
from autoprec.jobs.spread import Spread, WeightGroup
from autoprec.recipes.modes import Mode

# FSDP holds the group at work, the buffer that it came in, and the next one's.
_GROUPS_IN_FLIGHT = 3
# All that FSDP adds on the GPU itself, as passes over memory. Chosen on published runs.
_PASSES_OVER_WHAT_MOVES = 10
_BUCKET_BYTES = 25 * 2**20
# What FSDP's Python does around each group's gather or reduction, in views. An assumption.
_HOST_OPS_OF_A_COLLECTIVE = 100

UNDER_A_POLICY = {Mode.BF16_MIXED: Mode.BF16_TRUE, Mode.FP16_MIXED: Mode.FP16_TRUE}
"""Under FSDP a mixed mode computes with half weights, as this one does, and stores fp32 shards."""


def share_of(counts: OpCounts, spread: Spread, mode: Mode, passes: int) -> OpCounts:
    """For FSDP, `counts` must be of the mode's form `UNDER_A_POLICY`, if it has one."""
    if spread.shards > 1:
        return _sharded(counts, spread, mode, passes)
    return _replicated(counts, spread, mode) if spread.gpus > 1 else counts


def _replicated(counts: OpCounts, spread: Spread, mode: Mode) -> OpCounts:
    """Accumulated passes are taken to reduce their gradients once."""
    nbytes = sum(group.trained for group in spread.groups) * (2 if mode.half_optimizer else 4)
    buckets = -(-nbytes // _BUCKET_BYTES)
    copies = [Kernel("copy", Size(4 * nbytes), launches=buckets)] * spread.copies_gradients
    return counts.replace(
        kernels=(*counts.kernels, *copies),
        live_bytes=tuple(
            Size(size.fixed + nbytes * spread.copies_gradients, size.batched)
            for size in counts.live_bytes
        ),
        collectives=(_all_reduce(nbytes, buckets, spread.gpus, spread.gpus_per_machine),),
    )


def _sharded(counts: OpCounts, spread: Spread, mode: Mode, passes: int) -> OpCounts:
    groups, shards = spread.groups, spread.shards
    width, widening = 2 if mode.half else 4, 2 if mode in UNDER_A_POLICY else 1

    def gathered(group: WeightGroup) -> int:
        return width * group.trained + group.frozen_bytes

    passing = [group for group in groups if not group.stays_gathered]
    whole, regathered = sum(map(gathered, groups)), sum(map(gathered, passing))
    in_flight = max(
        (_GROUPS_IN_FLIGHT * gathered(g) + width * g.trained for g in passing), default=0
    )
    frozen = sum(group.frozen_bytes for group in groups)
    # The moment with the most that is fixed is the update's, when nothing is gathered.
    update = max(counts.live_bytes) if len(counts.live_bytes) > 1 else None
    live_bytes = (
        Size(
            (frozen + widening * (size.fixed - frozen)) / shards
            + (size != update) * (whole - regathered + in_flight),
            size.batched,
        )
        for size in counts.live_bytes
    )
    gradients = sum(group.trained for group in groups) * (spread.reduced_bytes or width)
    moved, calls = (
        passes * (whole + regathered + gradients),
        passes * (2 * len(groups) + len(passing)),
    )
    per_machine = min(shards, spread.gpus_per_machine)
    collectives = [Collective(moved, calls, shards, per_machine)]
    if (replicas := spread.gpus // shards) > 1:
        collectives.append(_all_reduce(gradients, len(groups), replicas, 1))
    copies = Kernel(
        "copy",
        Size(_PASSES_OVER_WHAT_MOVES * moved),
        launches=calls,
        host_ops=_HOST_OPS_OF_A_COLLECTIVE * calls,
    )
    kernels = (_of_a_shard(k, widening / shards) if k.in_update else k for k in counts.kernels)
    return counts.replace(
        kernels=(copies, *kernels), live_bytes=tuple(live_bytes), collectives=tuple(collectives)
    )


def _all_reduce(nbytes: int, calls: int, ranks: int, per_machine: int) -> Collective:
    """It goes round twice: once to reduce, and once to gather."""
    return Collective(2 * nbytes, 2 * calls, ranks, per_machine)


def _of_a_shard(kernel: Kernel, share: float) -> Kernel:
    traffic, values = (
        Size(share * size.fixed, size.batched) for size in (kernel.traffic, kernel.values)
    )
    return kernel._replace(traffic=traffic, values=values)
