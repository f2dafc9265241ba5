"""A worker process, from outside. A crash or a hang in it costs one task."""

import pickle
import signal
import sys
from contextlib import ExitStack, suppress
from itertools import count
from pathlib import Path
from typing import Any

from autoprec.core.errors import AutoprecError
from autoprec.process.containment import (
    discarded_download,
    sandbox_for,
    stop_for,
    with_sandbox_news,
)
from autoprec.process.forking import Process, environment
from autoprec.process.messages import UNWATCHED, Outcome, Watch, WorkerBug
from autoprec.sandbox.cell_plan import CellPlan
from autoprec.sandbox.scratch import scratch_folder
from autoprec.trials.setup import Setup
from autoprec.trials.task import NeedsValues, Task
from autoprec.verdict.findings import Fault

_POLL_SECONDS = 0.1
# A job scheduler or a person sends these, so they say nothing about the task.
_FROM_OUTSIDE = (None, -signal.SIGTERM, -signal.SIGINT)


class Worker:
    """Starts on its first task, and again after an accident."""

    def __init__(self, setup: Setup, hang_timeout: float, folder: Path | None = None) -> None:
        """It works in `folder`, or else where this process does."""
        self.setup, self._hang_timeout = setup, hang_timeout
        self._folder = folder or Path.cwd()
        self._process: Process | None = None
        self._ready = False
        self._passes = 0
        self._sandbox = ExitStack()
        self._plan: CellPlan | None = None
        """A model file's code runs in the worker itself, so the worker is in a sandbox."""

    def run(self, task: Task[Any] | bytes, watch: Watch = UNWATCHED) -> Outcome:
        """The task may come pickled."""
        request = task if isinstance(task, bytes) else pickle.dumps(task)
        self._passes, is_first = 0, not self._ready
        try:
            kind, content = self._attempt(request, watch)
            if kind == "died" and content in _FROM_OUTSIDE:
                self.close()
                kind, content = self._attempt(request, watch)
            if self._plan:
                more = discarded_download(self._plan) if is_first else ()
                kind, content = with_sandbox_news((kind, content), self._plan, more)
        except BaseException:
            self.close()
            raise
        was_ready = self._ready
        if kind != "answer":
            self.close()
        if kind == "needs-values":
            raise NeedsValues(content)
        if kind in ("error", "failure"):
            raise AutoprecError(content)
        if kind == "bug":
            raise WorkerBug(content)
        if kind == "died":
            kind, content = "accident", cause_of_death(content)
            if not was_ready:
                raise AutoprecError(f"a worker process could not start: it {content.detail}")
        if kind == "accident":
            return Outcome(pickle.dumps(content), self._passes, {}, is_accident=True)
        pickled, sources, notes = content
        return Outcome(pickled, self._passes, sources, is_accident=False, notes=notes)

    def close(self) -> None:
        process, ready, self._process, self._ready = self._process, self._ready, None, False
        if process is not None:
            process.stop(wait=ready)
        self._sandbox.close()
        self._plan = None

    def _environment(self) -> dict[str, str]:
        if not (self.setup.model_path or self.setup.pickled_workload):
            return environment()
        scratch = self._sandbox.enter_context(scratch_folder())
        cell = sandbox_for(self.setup, self._folder, scratch).cell(environment())
        self._sandbox.callback(cell.close)
        self._plan = cell.plan
        return cell.environment

    def _attempt(self, request: bytes, watch: Watch) -> tuple[str, Any]:
        watch.check()
        if self._process is not None and self._process.connection.poll():
            self.close()  # it died while idle, which is not this task's doing
        process = self._process = self._process or Process()
        variables = {} if self._ready else self._environment()
        try:
            if not self._ready:
                self._receive(process, watch)
                self._ready = True
                process.connection.send((self.setup, variables, self._folder, sys.path))
            process.connection.send_bytes(request)
        except (EOFError, OSError):
            return "died", process.exit_code()
        while True:
            try:
                kind, content = self._receive(process, watch)
            except (EOFError, OSError):
                return "died", process.exit_code()
            if kind != "progress":
                return kind, content
            self._passes += content
            watch.advance(content)

    def _receive(self, process: Process, watch: Watch) -> tuple[str, Any]:
        # Counting polls, not seconds, so that a suspended laptop does not look like a hang.
        polls = range(max(1, round(self._hang_timeout / _POLL_SECONDS)))
        for _ in polls if self._ready else count():  # importing torch is no hang either
            watch.check()
            if self._plan and (stop := stop_for(self._plan)):
                return stop
            if process.connection.poll(_POLL_SECONDS):
                message: tuple[str, Any] = process.connection.recv()
                return message
        detail = f"made no progress for {self._hang_timeout:g} s (see --hang-timeout)"
        return "accident", Fault(kind="hang", summary="hung", detail=detail)


def cause_of_death(code: int | None) -> Fault:
    if code is None:
        return Fault(kind="crash", summary="killed", detail="was killed from outside, twice")
    if code >= 0:
        return Fault(kind="exit", summary="exited", detail=f"exited with status {code}")
    name = f"signal {-code}"
    with suppress(ValueError):
        name = signal.Signals(-code).name
    if name == "SIGKILL":
        detail = "was killed, as the system does when memory runs out"
        return Fault(kind="out-of-memory", summary="killed (out of memory?)", detail=detail)
    return Fault(kind="crash", summary=f"crashed ({name})", detail=f"crashed with {name}")
