"""Gathering sharded weights for replays, in step, though the ranks need not replay alike.

In each round every rank says which weight it wants, if any, and all gather the first of those.
Ranks that make the same replay are served together. One that has raised, or has finished, cannot
leave another waiting, as it would in FSDP's own passes.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, distributed

from autoprec.core.errors import AutoprecError
from autoprec.step import ranks
from autoprec.torch_compat.fsdp import units
from autoprec.torch_compat.internals import without_function_modes, without_instruments

# After the numbers of weights. The lowest that any rank says is what the round is for.
_ENDS, _WANTS_NOTHING = 2**30, 2**31 - 1
# For ranks that have raised at the same place as this one.
_PATIENCE = timedelta(seconds=30)


class EndedByAnother(Exception):
    """Another rank has ended the trial."""


class Rounds:
    def __init__(self) -> None:
        self.are_open = False
        """The other ranks will come to a meeting before any other collective."""
        self.source: Callable[[Tensor], Tensor] | None = None
        """Gives whole weights in the ranks' place."""
        self._group: Any = None
        self._numbers: dict[int, int] = {}
        self._served = 0

    def use_own_group(self) -> None:
        """For a trial, whose rounds may come at any moment, and whose ranks may wait for hours."""
        self._group = self._group or distributed.new_group(backend="gloo", timeout=timedelta(7))

    def whole(self, weight: Tensor) -> Tensor:
        if self.source:
            return self.source(weight)
        if not self.are_open:
            raise AutoprecError("a sharded model cannot be replayed where one rank works alone")
        if id(weight) not in self._numbers:
            self._numbers = {id(one.sharded_param): n for n, one in units.weights.items()}
        wanted = self._numbers[id(weight)]
        while True:
            gathered = self._gather(number := self._agree(wanted))
            if number == wanted:
                return gathered

    def meet(self) -> None:
        """Serve the others' replays until all are here."""
        if (code := self._serve(_WANTS_NOTHING)) != _WANTS_NOTHING:
            raise EndedByAnother(code - _ENDS)

    @contextmanager
    def meeting(self) -> Iterator[Callable[[], bool]]:
        """Any rank may replay in this block. After it, what it gives says whether one did."""
        before, self.are_open, served = self.are_open, True, self._served
        self._numbers.clear()
        try:
            yield lambda: self._served > served
        finally:
            self.are_open = before
        self.meet()

    def end(self, *, has_raised: bool) -> bool:
        """Whether this rank is the one to end the trial. The others then only serve it.

        If it `has_raised` by itself in the middle of a pass, they never come, and none is open.
        """
        own = _ENDS + ranks.rank()
        try:
            code = self._serve(own, _PATIENCE if has_raised else None)
        except RuntimeError:
            self.are_open = False
            return True
        self.are_open = True
        return code == own

    def share(self, value: Any) -> Any:
        """The first rank's."""
        values = [value]
        distributed.distributed_c10d.broadcast_object_list(values, 0, self._group)
        return values[0]

    def _serve(self, own: int, patience: timedelta | None = None) -> int:
        while (code := self._agree(own, patience)) < _ENDS:
            self._gather(code)
        return code

    def _agree(self, own: int, patience: timedelta | None = None) -> int:
        with without_function_modes(), without_instruments():
            device = "cpu" if self._group else next(iter(units.weights.values())).device
            code = torch.tensor(own, device=device)
            # By this name, since a replay's own collectives are only played back.
            work = distributed.distributed_c10d.all_reduce(
                code, distributed.ReduceOp.MIN, self._group, async_op=True
            )
            work.wait(patience) if patience else work.wait()
            return int(code)

    def _gather(self, number: int) -> Tensor:
        self._served += 1
        with torch.no_grad(), without_function_modes(), without_instruments():
            whole = units.weights[number].sharded_param.detach().full_tensor()
            found: Tensor = whole.wait() if hasattr(whole, "wait") else whole
            return found


rounds = Rounds()


def have_all_raised() -> bool:
    """In a real run. A rank that has not is waiting in one of FSDP's collectives."""
    try:
        group = distributed.new_group(backend="gloo", timeout=_PATIENCE)
    except RuntimeError:
        return False
    distributed.destroy_process_group(group)
    return True
