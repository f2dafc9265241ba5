"""`torch.cuda` as the user's own files see it: one GPU, the target.

torch and other libraries keep seeing none, since they would go on to call the driver.
"""

import sys
import time
from collections.abc import Callable
from contextlib import nullcontext
from functools import cache
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from autoprec.hardware.devices import Hardware
from autoprec.torch_compat.patching import Function, Patches

_DO_NOTHING = (
    *("init", "synchronize", "empty_cache", "set_device", "ipc_collect"),
    "reset_peak_memory_stats",
    *("reset_accumulated_memory_stats", "set_per_process_memory_fraction"),
)
_DEPRECATED = ("reset_max_memory_allocated", "reset_max_memory_cached")
_ZERO = (
    *("current_device", "memory_allocated", "max_memory_allocated"),
    *("memory_reserved", "max_memory_reserved"),
)


class _Event:
    """Work on the CPU is done when its call returns, so there is never anything to wait for."""

    def __init__(self, *_args: Any, **_kwargs: Any) -> None:
        self._recorded_at = time.perf_counter()

    def record(self, stream: Any = None) -> None:
        self._recorded_at = time.perf_counter()

    def elapsed_time(self, end: "_Event") -> float:
        return (end._recorded_at - self._recorded_at) * 1000

    def query(self) -> bool:
        return True

    def wait(self, other: Any = None) -> None:
        pass

    synchronize = wait


class _Stream(nullcontext[None]):
    def __init__(self, *_args: Any, **_kwargs: Any) -> None:
        super().__init__()

    def record_event(self, event: _Event | None = None) -> _Event:
        event = event or _Event()
        event.record()
        return event

    query = _Event.query
    wait_stream = wait_event = synchronize = _Event.wait


def show_gpu(patches: Patches, hardware: Hardware, is_user_file: Callable[[str], bool]) -> None:
    is_user = cache(is_user_file)

    def for_user(answer: Function, *, others: Function | None = None) -> Any:
        def wrap(original: Function) -> Function:
            def by_caller(*args: Any, **kwargs: Any) -> Any:
                caller = sys._getframe(1).f_code.co_filename
                return (answer if is_user(caller) else others or original)(*args, **kwargs)

            return by_caller

        return wrap

    for name, answer in _answers(hardware).items():
        patches.wrap(f"torch.cuda:{name}", for_user(answer), optional=name in _DEPRECATED)
    for module in ("torch.cuda", "torch.accelerator"):
        # Even where there is a real GPU: the model is not on it.
        patches.wrap(f"{module}:is_available", for_user(_always(True), others=_always(False)))
        patches.wrap(f"{module}:device_count", for_user(_always(1), others=_always(0)))
    patches.wrap("torch.accelerator:current_accelerator", for_user(_always(torch.device("cuda"))))
    patches.wrap("torch.accelerator:synchronize", for_user(_always(None)))
    for name in ("range_push", "range_pop", "mark"):
        patches.wrap(f"torch.cuda.nvtx:{name}", lambda _: _always(None))
    is_cuda = for_user(lambda tensor: tensor.is_cpu)(Tensor.is_cuda.__get__)  # type: ignore[attr-defined]
    patches.set("torch:Tensor.is_cuda", property(is_cuda))

    native_bf16 = hardware.capability >= (8, 0)

    def is_bf16_supported(including_emulation: bool = True) -> bool:
        return including_emulation or native_bf16

    # For every caller, since `autocast("cuda")` asks too.
    patches.wrap("torch.cuda:is_bf16_supported", lambda _: is_bf16_supported)


def _answers(hardware: Hardware) -> dict[str, Function]:
    major, minor = hardware.capability
    memory = int((hardware.memory_gib or 0) * 2**30)
    properties = SimpleNamespace(name=hardware.name, major=major, minor=minor, total_memory=memory)
    return {
        **dict.fromkeys((*_DO_NOTHING, *_DEPRECATED), _always(None)),
        **dict.fromkeys(_ZERO, _always(0)),
        **dict.fromkeys(("device", "stream"), _always(nullcontext())),
        **dict.fromkeys(("Stream", "current_stream", "default_stream"), _Stream),
        "Event": _Event,
        "is_initialized": _always(True),
        "is_current_stream_capturing": _always(False),
        "is_tf32_supported": _always(major >= 8),
        "get_device_name": _always(hardware.name),
        "get_device_capability": _always((major, minor)),
        "get_device_properties": _always(properties),
        "mem_get_info": _always((memory, memory)),
        "memory_summary": _always(""),
        "get_rng_state": lambda device=None: torch.get_rng_state(),
        "set_rng_state": lambda new_state, device=None: torch.set_rng_state(new_state),
    }


def _always(value: Any) -> Function:
    return lambda *_args, **_kwargs: value
