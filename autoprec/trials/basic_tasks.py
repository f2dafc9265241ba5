"""The tasks that only ask a context for what it knows."""

from typing import ClassVar

from autoprec.core.records import Record
from autoprec.hardware.devices import Hardware
from autoprec.hardware.probe import gpu_count, probe_device
from autoprec.trials.context import WorkerContext
from autoprec.trials.plan import Plan
from autoprec.trials.profile import Profile
from autoprec.trials.task import Task
from autoprec.verdict.runs import Run


class Probe(Task[Hardware]):
    """Runs in a worker, so that the caller's process never starts CUDA."""

    answer_type: ClassVar = Hardware

    def execute(self, context: WorkerContext) -> Hardware:
        return context.hardware


class Twins(Record):
    devices: tuple[str, ...]


class FindTwins(Task[Twins]):
    """The GPUs of the same model as the worker's own, that one first."""

    answer_type: ClassVar = Twins

    def execute(self, context: WorkerContext) -> Twins:
        gpus = (probe_device(f"cuda:{index}") for index in range(gpu_count()))
        twins = [gpu.device for gpu in gpus if gpu.name == context.hardware.name]
        return Twins(devices=tuple(filter(None, dict.fromkeys([context.hardware.device, *twins]))))


class Inspect(Task[Profile]):
    answer_type: ClassVar = Profile

    first_trial: Plan | None = None
    """One start of a script can make this too, and keep its result until it is asked for."""

    def execute(self, context: WorkerContext) -> Profile:
        return context.profile()


class Trial(Task[Run]):
    """A training run that, if it fails, also says why."""

    answer_type: ClassVar = Run

    plan: Plan

    def execute(self, context: WorkerContext) -> Run:
        return context.train(self.plan)
