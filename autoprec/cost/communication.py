"""How much longer a step takes for its collectives."""

from collections.abc import Iterable

from autoprec.cost.op_counts import Collective
from autoprec.hardware.catalogue import Gpu, find_link

# Of a link's rate. NCCL's rings reach 78% on an A100 and 82% on an H200 (see links.csv).
_BUS_SHARE = 0.8
# For each step of a ring, within a machine and between two. Assumed.
_LINK_SECONDS, _NETWORK_SECONDS = 3e-6, 15e-6
# Overlap is not free, since collectives take SMs and bandwidth. Chosen on published runs.
_INTERFERENCE = 0.3


def exposed_seconds(collectives: Iterable[Collective], gpu: Gpu, busy: float) -> float:
    """`busy` is the step's time without them."""
    seconds = sum(_ring_seconds(collective, gpu) for collective in collectives)
    hidden = min(seconds, busy)
    return seconds - hidden + _INTERFERENCE * hidden


def _ring_seconds(collective: Collective, gpu: Gpu) -> float:
    nbytes, calls, ranks, per_machine = collective
    crossings = ranks // per_machine if ranks > per_machine else 0
    rate = find_link(gpu.link).gb_s
    if crossings:
        rate = min(rate, find_link(gpu.network).gb_s)
    latency = (ranks - 1 - crossings) * _LINK_SECONDS + crossings * _NETWORK_SECONDS
    return nbytes * (ranks - 1) / ranks / (1e9 * _BUS_SHARE * rate) + calls * latency
