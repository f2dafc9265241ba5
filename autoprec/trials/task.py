"""Work for a worker: data in, data out, so that it can run in any process on any machine."""

from typing import TYPE_CHECKING, ClassVar, Generic, TypeVar

from autoprec.core.errors import AutoprecError
from autoprec.core.records import Record
from autoprec.trials.allowances import Allowances

if TYPE_CHECKING:
    from autoprec.trials.context import WorkerContext

Answer = TypeVar("Answer", bound=Record)


class NeedsValues(AutoprecError):
    """The code cannot run on placeholders, and its weights are few enough to be allocated."""


class Task(Record, Generic[Answer]):
    answer_type: ClassVar[type[Record]]

    allowances: Allowances = Allowances()
    """The executor sets them."""

    def execute(self, context: "WorkerContext") -> Answer:
        raise NotImplementedError
