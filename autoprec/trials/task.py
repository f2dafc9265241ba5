"""Work for a worker: data in, data out, so that it can run in any process on any machine."""

import pickle
from collections.abc import Callable
from typing import TYPE_CHECKING, ClassVar, Generic, NamedTuple, TypeVar

from autoprec.core.devices import Hardware
from autoprec.core.options import Method
from autoprec.core.records import Record
from autoprec.core.runs import Fault

if TYPE_CHECKING:
    from autoprec.trials.bench import Bench

Answer = TypeVar("Answer", bound=Record)


class Setup(Record):
    """What a worker keeps for its whole life."""

    model_path: str | None = None
    pickled_workload: bytes | None = None
    method: Method = Method()
    device: str | None = None
    emulated: Hardware | None = None
    """The GPU whose arithmetic the CPU stands in for."""
    neighbours: int = 1
    """How many workers share this machine's cores."""


class Task(Record, Generic[Answer]):
    answer_type: ClassVar[type[Record]]

    def execute(self, bench: "Bench") -> Answer:
        raise NotImplementedError


class Outcome(NamedTuple):
    pickled: bytes
    """Left so until it is needed: a Dask worker passes it on without importing torch."""
    passes: int
    sources: dict[str, str]
    """A digest of each file that the worker has imported from the model's folder."""
    is_accident: bool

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
