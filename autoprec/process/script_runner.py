"""Inside a worker: starting the user's script for a task, and waiting for its answer."""

import os
import pickle
import re
import secrets
import socket
import textwrap
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from functools import cached_property
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, NamedTuple

from autoprec.core.errors import AutoprecError
from autoprec.core.secrets import redacted
from autoprec.jobs.environment import TRIAL, hooked
from autoprec.process.containment import (
    Message,
    discarded_download,
    sandbox_for,
    stop_for,
    with_sandbox_news,
)
from autoprec.process.worker import cause_of_death
from autoprec.sandbox import denials, layers
from autoprec.sandbox.launch import Sandbox
from autoprec.sandbox.programs import is_python
from autoprec.trials.basic_tasks import Inspect, Trial
from autoprec.trials.setup import Setup
from autoprec.trials.task import Task
from autoprec.verdict.findings import Fault

_POLL_SECONDS = 0.1
_LAST_LINES = 12
_OWN_FRAME = re.compile(
    rf'^  File "{re.escape(str(Path(__file__).parents[1]) + os.sep)}.*\n(    .*\n)*', re.MULTILINE
)


class Request(NamedTuple):
    """What the script's processes find in a file as they start."""

    setup: Setup
    task: Task[Any]
    address: str


class ScriptRunner:
    """A trial starts the script anew. Its process then waits, to count and to time a step."""

    def __init__(self, setup: Setup, report: Callable[[int], None]) -> None:
        assert setup.script is not None
        assert setup.scratch is not None
        self._setup, self._report = setup, report
        self._folders = Path(setup.script.folder), Path(setup.scratch)
        self._waiting: _Start | None = None
        self._may_wait = False
        self._early: tuple[Trial, Message] | None = None

    @cached_property
    def _sandbox(self) -> Sandbox:
        sandbox, script = sandbox_for(self._setup, *self._folders), self._setup.script
        assert script is not None
        if sandbox.mechanism == "python" and not is_python(script.launch[0], script.folder):
            raise AutoprecError(
                f"the python sandbox cannot contain '{script.launch[0]}'; give the Python command "
                "that it ends up running"
            )
        return sandbox

    def run(self, task: Task[Any]) -> Message:
        try:
            return self._run(task)
        except AutoprecError as error:
            return "error", str(error)

    def _run(self, task: Task[Any]) -> Message:
        if isinstance(task, Inspect) and task.first_trial:
            trial = Trial(plan=task.first_trial, allowances=task.allowances)
            self._early = trial, self._train(trial)
            if self._early[1][0] == "error":
                return self._early[1]
        if not isinstance(task, Trial):
            return self._replay(task)
        (early, message), self._early = self._early or (None, None), None
        if (
            message
            and early
            and (early.plan, early.allowances.saving) == (task.plan, task.allowances.saving)
        ):
            return message
        return self._train(task)

    def _train(self, trial: Trial) -> Message:
        if not self._may_wait:
            self._let_go()
        start = _Start(self._sandbox, self._setup, trial)
        message = start.answer(self._report)
        serves = message[0] == "answer" and start.answer(self._report) == ("offer", True)
        message = with_sandbox_news(message, start.process.plan)
        if serves and not self._waiting:
            self._waiting = start
        else:
            start.close()
        return message

    def _replay(self, task: Task[Any]) -> Message:
        if start := self._waiting:
            start.send(task)
        else:
            start = self._waiting = _Start(self._sandbox, self._setup, task)
        is_first = isinstance(task, Inspect)
        message = start.answer(self._report)
        kind, content = with_sandbox_news(
            message, start.process.plan, (is_first and start.downloads) or ()
        )
        if kind != "answer":
            self._let_go()
        elif is_first:
            profile = pickle.loads(content[0])
            layers.spare_unchanged(start.process.plan)
            # It would hold a GPU's memory, or the port that the next start needs.
            self._may_wait = profile.hardware.kind == "cpu" and profile.ranks == 1
        return kind, content

    def _let_go(self) -> None:
        if self._waiting:
            self._waiting.close()
        self._waiting = None


class _Start(ExitStack):
    def __init__(self, sandbox: Sandbox, setup: Setup, task: Task[Any]) -> None:
        super().__init__()
        assert setup.script is not None
        self._script, self._is_trial = setup.script, isinstance(task, Trial)
        name = secrets.token_hex(4)
        address, file = sandbox.exchange / f"{name}.socket", sandbox.exchange / f"{name}.pickle"
        file.write_bytes(pickle.dumps(Request(setup, task, str(address))))
        self._listener = self.enter_context(socket.socket(socket.AF_UNIX))
        self._listener.bind(str(address))
        self._listener.listen()
        self._connections: list[Connection] = []
        self.downloads: list[str] | None = None
        """Notes on what it wrote before it began to train. Checkpoints come later."""
        environment = hooked(os.environ | _device_variables(setup), TRIAL, str(file))
        environment["PYTHONUNBUFFERED"] = "1"
        self.process = sandbox.start(self._script.launch, environment)
        self.callback(self.process.close)

    def send(self, task: Task[Any]) -> None:
        with suppress(OSError):  # `answer` will say how it died
            self._connections[0].send(task)

    def answer(self, report: Callable[[int], None]) -> Message:
        while True:
            if stop := stop_for(self.process.plan):
                return stop
            status = self.process.poll()
            ready = wait([self._listener, *self._connections], _POLL_SECONDS)
            if not ready and status is not None:
                return self._without_an_answer(status)
            if self._listener in ready:
                accepted = Connection(self._listener.accept()[0].detach())
                self._connections.append(self.enter_context(closing(accepted)))
            for connection in [c for c in self._connections if c in ready]:
                try:
                    kind, content = connection.recv()
                except (EOFError, OSError):
                    self._connections.remove(connection)
                    continue
                if kind == "claim":  # of several ranks, only this one is heard from now on
                    self._connections = [connection]
                    break
                if kind != "progress":
                    return kind, self._with_last_lines(content) if kind == "failure" else content
                if self.downloads is None:
                    self.downloads = discarded_download(self.process.plan)
                report(content)

    def _without_an_answer(self, status: int) -> Message:
        if status < 0 or (status and self._is_trial):
            fault: Fault = cause_of_death(status)
            return "accident", fault.replace(detail=self._with_last_lines(fault.detail or ""))
        alone = "" if denials.read(self.process.plan) else " by itself,"
        problem = f"fails{alone} with status {status}"
        if status == 0:
            problem = "ended without training: it never called backward() and an optimizer's step()"
        return "error", self._with_last_lines(f"`{self._script}` {problem}")

    def _with_last_lines(self, message: str) -> str:
        output = _OWN_FRAME.sub("", self.process.output())
        lines = [line.rpartition("\r")[2] for line in output.rstrip().split("\n")]
        last = textwrap.indent(
            redacted("\n".join(lines[-_LAST_LINES:]), self._script.command), "  | "
        )
        return f"{message}\nIts last lines:\n{last}" if last.strip() else message


def _device_variables(setup: Setup) -> dict[str, str]:
    """A script picks its own device, so it is shown only the one that it is to use."""
    kind, _, index = (setup.device or "").partition(":")
    if setup.emulated:  # huge pages make the fp32 copies that emulation takes much cheaper
        return {"CUDA_VISIBLE_DEVICES": "", "THP_MEM_ALLOC_ENABLE": "1"}
    if kind == "cpu":
        return {"CUDA_VISIBLE_DEVICES": ""}
    if kind != "cuda" or not index.isdigit():
        return {}
    visible = [name for name in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if name]
    return {"CUDA_VISIBLE_DEVICES": visible[int(index)] if int(index) < len(visible) else index}
