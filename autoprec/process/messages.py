"""What passes between a worker and its caller while a task runs, and when it ends."""

import pickle
from collections.abc import Callable
from typing import NamedTuple

from autoprec.core.records import Record
from autoprec.verdict.findings import Fault


class Outcome(NamedTuple):
    pickled: bytes
    """Left so until it is needed: a Dask worker passes it on without importing torch."""
    passes: int
    sources: dict[str, str]
    """A digest of each file imported from the model's folder, and of each input by its path."""
    is_accident: bool
    notes: tuple[str, ...] = ()
    """What the sandbox denied or threw away."""

    @property
    def answer(self) -> Record:
        """The task's answer, or the Fault that an accident left in its place."""
        answer: Record = pickle.loads(self.pickled)
        return answer


class Watch(NamedTuple):
    """The caller's part while it waits for a task."""

    check: Callable[[], None] = lambda: None
    """Called often. It raises to abandon the task."""
    advance: Callable[[int], None] = lambda passes: None


UNWATCHED = Watch()


class AccidentError(Exception):
    """A task ran out of memory, crashed, hung or exited."""

    def __init__(self, fault: Fault) -> None:
        super().__init__(fault)
        self.fault = fault

    def __str__(self) -> str:
        return self.fault.detail or self.fault.summary


class WorkerBug(Exception):
    """autoprec's own code failed in a worker. The message is its traceback."""
