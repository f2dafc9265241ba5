"""Reusing the CPU's freed memory, as CUDA's caching allocator does a GPU's."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
_NEVER = -1


@contextmanager
def reusing_freed_memory() -> Iterator[None]:
    """Keep freed memory until the context closes. The allocator's settings stay changed.

    glibc returns each large tensor to the kernel, so every step faults its pages in afresh. That
    is a third of MiniLM's step. A timed step must pay it, since the user's own training does.
    """
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, _NEVER)
    try:
        yield
    finally:
        libc.malloc_trim(0)
