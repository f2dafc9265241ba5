"""The bytes of live tensors through a step, followed by the lifetimes of their storages."""

import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import accumulate

from torch import Tensor

from autoprec.cost.op_counts import Size


@dataclass(eq=False)
class Block:
    """One storage."""

    nbytes: int
    batched: bool
    """Whether it would grow with the batch."""
    born: int
    """How many moments had been marked when it appeared."""
    watcher: object = None


class LiveMemory:
    def __init__(self) -> None:
        self._blocks: dict[int, Block] = {}
        self._bytes = {False: 0, True: 0}
        self._moments: list[Size] = []
        # CUDA's backward pass frees tensors on its own thread, so the callback only takes a note.
        self._freed: list[Block] = []

    def find(self, tensor: Tensor) -> Block | None:
        return self._blocks.get(id(tensor.untyped_storage()))

    def add(self, tensor: Tensor, *, batched: bool, nbytes: int | None = None) -> Block:
        """Count a tensor's storage until it is freed. Views of a known storage add nothing."""
        if known := self.find(tensor):
            return known
        storage = tensor.untyped_storage()
        key = id(storage)
        block = Block(storage.nbytes() if nbytes is None else nbytes, batched, len(self._moments))
        # torch keeps a storage's Python object alive exactly as long as its memory.
        block.watcher = weakref.ref(storage, lambda _: self._freed.append(self._blocks.pop(key)))
        self._blocks[key] = block
        self._bytes[batched] += block.nbytes
        return block

    def mark(self) -> None:
        """Note what is alive now."""
        while self._freed:
            block = self._freed.pop()
            self._bytes[block.batched] -= block.nbytes
        self._moments.append(Size(self._bytes[False], self._bytes[True]))

    def peaks(self, lasting: Iterable[Block]) -> tuple[Size, ...]:
        """The moments that no other exceeds in both parts, had `lasting` been there throughout."""
        missing = [0] * (len(self._moments) + 1)
        for block in lasting:
            missing[0] += block.nbytes
            missing[block.born] -= block.nbytes
        moments = (
            Size(size.fixed + extra, size.batched)
            for size, extra in zip(self._moments, accumulate(missing), strict=False)
        )
        peaks: list[Size] = []
        for size in sorted(moments, reverse=True):
            if not peaks or size.batched > peaks[-1].batched:
                peaks.append(size)
        return tuple(peaks)
