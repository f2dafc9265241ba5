"""A counted step's time and memory on a GPU from the catalogue: its kernels, in a launch queue."""

import math
from functools import cache

from autoprec.core.records import Record
from autoprec.cost.calibration import FITTED, SPEEDUP_MISS, STEP_MISS, Calibration
from autoprec.cost.communication import exposed_seconds
from autoprec.cost.kernel_time import Bound, Device, DeviceTime, host_seconds
from autoprec.cost.op_counts import Kernel, OpCounts
from autoprec.hardware.catalogue import Gpu

ESTIMATOR = 3
"""Raised whenever the same step would get another estimate, so that saved ones are told apart."""
BATCH_CAP = 65_536
"""Beyond this, something other than memory limits the batch."""

# The host's time to check torch.compile's guards and enter its two graphs. An assumption.
_COMPILED_CALL_SECONDS = 200e-6
# Of nominal memory: a T4 offers about 15 of 16 GiB and an L4 22.5 of 24 (gpus.csv).
_USABLE_MEMORY = 0.9375
# Assumed: the CUDA context with its libraries, then fragmentation and workspaces.
_CONTEXT_BYTES = 2**29
_ALLOCATOR_SLACK = 1.1


class Estimate(Record):
    step_ms: float
    step_ms_range: tuple[float, float]
    """Where nine in ten measured steps lay, around estimates that were not fitted to them."""
    device_ms: float
    """How long the GPU is busy: the step's time, were the host infinitely fast."""
    bound: Bound
    """Where most of the time goes."""
    memory_bytes: int
    """Live tensors at their peak, as `torch.cuda.max_memory_allocated` would count them."""
    fits: bool
    """With room for the CUDA context and the allocator's slack."""
    largest_batch: int
    """0 if not even one sample fits, and at most `BATCH_CAP` or the counted batch."""


def speedup_range(speedup: float) -> tuple[float, float]:
    """Where nine in ten measured speed-ups lay, around estimates that were not fitted to them."""
    return speedup / SPEEDUP_MISS, speedup * SPEEDUP_MISS


def estimate(counts: OpCounts, gpu: Gpu, constants: Calibration = FITTED) -> Estimate:
    device = Device(gpu, constants)

    @cache  # a model repeats its layers
    def cost(kernel: Kernel) -> tuple[float, DeviceTime, bool]:
        return host_seconds(kernel, constants), device.time(kernel), kernel.waits

    costs = [cost(kernel) for kernel in counts.kernels]
    entry = _COMPILED_CALL_SECONDS if any(kernel.compiled for kernel in counts.kernels) else 0
    seconds = _step_seconds(costs, entry)
    spent: dict[Bound, float] = {"launch": 0.0, "compute": 0.0, "memory": 0.0}
    for _, (time, bound), _ in costs:
        spent[bound] += time
    busy = sum(spent.values())
    spent["launch"] += seconds - busy
    # When the host is the slower of the two, faster kernels would change little.
    starved = sum(launch for launch, _, _ in costs) >= busy
    room = room_on(gpu)
    seconds += exposed_seconds(counts.collectives, gpu, seconds)
    return Estimate(
        step_ms=seconds * 1e3,
        step_ms_range=(seconds * 1e3 / STEP_MISS, seconds * 1e3 * STEP_MISS),
        device_ms=busy * 1e3,
        bound="launch" if starved else max(spent, key=spent.__getitem__),
        memory_bytes=counts.peak_bytes,
        fits=counts.peak_bytes <= room,
        largest_batch=largest_batch(counts, room),
    )


def room_on(gpu: Gpu) -> float:
    """For live tensors, in bytes."""
    return (gpu.memory_gib * 2**30 * _USABLE_MEMORY - _CONTEXT_BYTES) / _ALLOCATOR_SLACK


def _step_seconds(costs: list[tuple[float, DeviceTime, bool]], host: float) -> float:
    """The host queues work ahead of the GPU, and loses that lead whenever it waits for a result.

    A step that shows no wait is taken to have one at its end, since nearly every loop logs its loss
    or copies a batch from the host.
    """
    start = max((index + 1 for index, (_, _, waits) in enumerate(costs) if waits), default=0)
    device = 0.0
    # Steps repeat, so go once round from a moment when the queue is known to be empty.
    for launch, (time, _), waits in costs[start:] + costs[:start]:
        host += launch
        device = (device if device > host else host) + time
        if waits:
            host = device
    return device


def largest_batch(counts: OpCounts, room: float) -> int:
    if any(size.fixed > room for size in counts.live_bytes):
        return 0
    growth = [(room - size.fixed) / size.batched for size in counts.live_bytes if size.batched]
    largest = counts.batch_size * min(growth, default=math.inf)
    return math.floor(min(max(BATCH_CAP, counts.batch_size), largest))
