"""What NVIDIA's driver says about its cards.

Any query can fail by itself (WSL, Jetson, MIG, containers), so each one is guarded and a failure
only means that less is known.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pynvml

from autoprec.hardware.support import Capability

# Bit 0x1 (idle) and the bits for clocks that a user set on purpose are left out.
_SLOWDOWNS = {
    0x4: "its power cap",
    0x8: "a hardware slowdown",
    0x20 | 0x40: "heat",
    0x80: "the power brake",
}
# A desktop alone keeps a card a few percent busy.
_SAMPLE_SECONDS = 1.2  # the driver averages over up to a second
_BUSY_PERCENT = 10


def installed_cards() -> list[tuple[str, Capability | None]]:
    """Every card's name and compute capability, whatever torch or CUDA_VISIBLE_DEVICES allow."""
    with _driver():
        count = _ask("nvmlDeviceGetCount") or 0
        handles = [_ask("nvmlDeviceGetHandleByIndex", index) for index in range(count)]
        return [
            (_name(handle), _ask("nvmlDeviceGetCudaComputeCapability", handle))
            for handle in handles
            if handle is not None
        ]


def load_warnings(uuid: str) -> list[str]:
    """Whether the card is working or slowed down. Ask while this process is idle."""
    with _card(uuid) as handle:
        if handle is None:
            return []
        found = []
        rates = _ask("nvmlDeviceGetUtilizationRates", handle)
        if rates is not None and rates.gpu >= _BUSY_PERCENT:
            time.sleep(_SAMPLE_SECONDS)  # the work may have been this process's own
            rates = _ask("nvmlDeviceGetUtilizationRates", handle)
        if rates is not None and rates.gpu >= _BUSY_PERCENT:
            found.append(f"The GPU is already {rates.gpu}% busy, so timings will be unreliable.")
        bits = _ask("nvmlDeviceGetCurrentClocksEventReasons", handle)
        if bits is None:  # the name in drivers before 535
            bits = _ask("nvmlDeviceGetCurrentClocksThrottleReasons", handle) or 0
        if causes := [cause for mask, cause in _SLOWDOWNS.items() if bits & mask]:
            found.append(
                f"The GPU is throttled by {' and '.join(causes)}, so timings will be unreliable."
            )
        return found


def sharing_warnings(uuid: str) -> list[str]:
    """Whether other processes compute on the card. Ask once this one has a CUDA context there."""
    with _card(uuid) as handle:
        if handle is None:
            return []
        # A container sees the host's process ids, so this process is discounted, not identified.
        others = len(_ask("nvmlDeviceGetComputeRunningProcesses", handle) or ()) - 1
    if others < 1:
        return []
    who = "another process" if others == 1 else f"{others} other processes"
    return [f"The GPU is shared with {who}, which can disturb timings and take memory."]


@contextmanager
def _card(uuid: str) -> Iterator[Any]:
    # By UUID, since NVML ignores CUDA_VISIBLE_DEVICES and orders cards differently from CUDA.
    with _driver():
        handles = (_ask("nvmlDeviceGetHandleByUUID", kind + uuid) for kind in ("GPU-", "MIG-"))
        yield next((handle for handle in handles if handle is not None), None)


@contextmanager
def _driver() -> Iterator[None]:
    _ask("nvmlInit")
    try:
        yield
    finally:
        _ask("nvmlShutdown")


def _name(handle: Any) -> str:
    name = _ask("nvmlDeviceGetName", handle) or "NVIDIA GPU"
    return name.decode(errors="replace") if isinstance(name, bytes) else str(name)


def _ask(query: str, *args: Any) -> Any:
    function = getattr(pynvml, query, None)
    try:
        return function(*args) if function else None
    except (pynvml.NVMLError, UnicodeDecodeError):
        return None
