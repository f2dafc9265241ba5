"""What glibc's allocator does with the memory of large tensors once they are freed."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4
_LARGE_BYTES = 2**21
_NEVER = -1


def return_large_blocks() -> None:
    """Or small tensors settle in the holes that casts of weights leave, and the heap grows."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, _LARGE_BYTES)


@contextmanager
def reusing_freed_memory() -> Iterator[None]:
    """Keep it until the context closes, as CUDA's allocator does. The settings stay changed.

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
