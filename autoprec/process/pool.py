"""Workers on this machine, one per device."""

from contextlib import closing
from queue import LifoQueue
from typing import Any, Protocol, cast

from autoprec.core.errors import AutoprecError
from autoprec.hardware.devices import Hardware
from autoprec.process.messages import UNWATCHED, Outcome, Watch
from autoprec.process.worker import Worker
from autoprec.trials.basic_tasks import FindTwins, Probe
from autoprec.trials.setup import Setup
from autoprec.trials.task import Answer, Task
from autoprec.verdict.findings import Fault

_PROBE_TIMEOUT = 300.0


class Pool(Protocol):
    """Somewhere to run tasks. `run` may be called from `size` threads at once."""

    @property
    def size(self) -> int: ...

    def run(self, task: Task[Any], watch: Watch) -> Outcome: ...

    def close(self) -> None: ...


def ask_machine(task: Task[Answer], device: str | None, watch: Watch = UNWATCHED) -> Answer:
    """Run a task that needs no workload, in a process of its own."""
    with closing(Worker(Setup(device=device), _PROBE_TIMEOUT)) as worker:
        answer = worker.run(task, watch).answer
    if isinstance(answer, Fault):
        raise AutoprecError(f"probing the hardware {answer.detail}")
    return cast(Answer, answer)


def probe_machine(device: str | None) -> Hardware:
    return ask_machine(Probe(), device)


class LocalPool:
    def __init__(
        self, setup: Setup, size: int, hang_timeout: float, watch: Watch = UNWATCHED
    ) -> None:
        self.size = size
        devices = [setup.device] * size
        if size > 1 and not setup.emulated:
            devices = _one_device_each(setup.device, size, watch)
        self._workers = [
            Worker(setup.replace(device=device, neighbours=size), hang_timeout)
            for device in devices
        ]
        # Last in, first out: tasks that come one at a time keep to one warm worker.
        self._idle: LifoQueue[Worker] = LifoQueue()
        for worker in reversed(self._workers):
            self._idle.put(worker)

    def run(self, task: Task[Any], watch: Watch) -> Outcome:
        worker = self._idle.get()
        try:
            return worker.run(task, watch)
        finally:
            self._idle.put(worker)

    def close(self) -> None:
        for worker in self._workers:
            worker.close()


def _one_device_each(device: str | None, size: int, watch: Watch) -> list[str | None]:
    twins = ask_machine(FindTwins(), device, watch).devices
    if twins[0] == "cpu":
        return ["cpu"] * size
    if len(twins) < size:
        raise AutoprecError(
            f"--workers {size} needs {size} GPUs of one model, and this machine shows {len(twins)}"
        )
    return list(twins[:size])
