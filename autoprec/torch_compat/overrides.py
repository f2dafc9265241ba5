"""Python kernels laid over torch's own, for as long as a context is open.

The dispatcher holds one Python kernel per op and key. Contexts that want the same op therefore
share one registration, which calls their kernels from the newest to the oldest.
"""

import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch

Kernel = Callable[..., Any]
"""Takes the kernel that it covers, then the op's arguments."""

COMPOSITE = "CompositeImplicitAutograd"
"""The key of ops written in terms of other ops. A kernel there runs above autograd and tracers."""


class Override(NamedTuple):
    op: str
    """An ATen op with its overload, such as `sum.dim_IntList`."""
    key: str
    kernel: Kernel | None
    """None makes the dispatcher skip the key."""


class _Slot:
    """One op's registration on one key."""

    def __init__(self, first: Override) -> None:
        self.kernels: list[Kernel | None] = []
        # What torch.library.Library wraps. Its bookkeeping would be most of a context's cost.
        library: Any = torch._C._dispatch_library("IMPL", "aten", "")
        self.close = library.reset
        if first.kernel is None:
            library.impl(first.op, first.key, torch.library.fallthrough_kernel, False)
            return
        self._native = _kernel_of(first.op, first.key).call_boxed
        library.impl(first.op, first.key, self._run, True)

    def _run(self, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        call = partial(self._native, keys)
        for kernel in self.kernels:
            if kernel:
                call = partial(kernel, call)
        return call(*args, **kwargs)


KERNEL_ENTRY = _Slot._run
"""Where torch's dispatcher comes back into Python."""

_slots: dict[tuple[str, str], _Slot] = {}


@contextmanager
def overriding(overrides: Iterable[Override]) -> Iterator[None]:
    """Install the kernels for every thread. Contexts may overlap, and close in any order."""
    with ExitStack() as undo:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            for override in overrides:
                _add(override)
                undo.callback(_remove, override)
        yield


def aten_op(name: str) -> Any:
    base, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.aten, base), overload or "default")


def _kernel_of(name: str, key: str) -> Any:
    # An alias key cannot be looked up, but a composite kernel is what every backend runs.
    backend = getattr(torch._C.DispatchKey, "CPU" if key == COMPOSITE else key)
    return torch._C._dispatch_get_computed_kernel_for_dispatch_key(f"aten::{name}", backend)


def _add(override: Override) -> None:
    place = override.op, override.key
    if place not in _slots:
        _slots[place] = _Slot(override)
    _slots[place].kernels.append(override.kernel)


def _remove(override: Override) -> None:
    place = override.op, override.key
    _slots[place].kernels.remove(override.kernel)
    if not _slots[place].kernels:
        _slots.pop(place).close()


def registered_ops(key: str) -> set[str]:
    names = torch._C._dispatch_get_registrations_for_dispatch_key(key)
    return {name.removeprefix("aten::") for name in names if name.startswith("aten::")}


def key_of(device_type: str) -> str:
    return str(torch._C._dispatch_key_for_device(device_type))


def has_kernel(name: str, key: str) -> bool:
    return bool(torch._C._dispatch_has_computed_kernel_for_dispatch_key(f"aten::{name}", key))
