"""A worker process, from outside. A crash or a hang in it costs one task."""

import multiprocessing
import os
import pickle
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from types import ModuleType
from typing import TYPE_CHECKING, Any

from autoprec.core.errors import AutoprecError, OutOfTime
from autoprec.core.runs import Fault
from autoprec.trials.task import Outcome, Setup, WorkerBug

if TYPE_CHECKING:
    from autoprec.trials.task import Task

_HAS_FORKSERVER = "forkserver" in multiprocessing.get_all_start_methods()
_CONTEXT: Any = multiprocessing.get_context("forkserver" if _HAS_FORKSERVER else "spawn")
_POLL_SECONDS = 0.1
_starting = threading.RLock()


def warm_up() -> None:
    """Start importing torch in the background, once for all workers to come."""
    if not _HAS_FORKSERVER:
        return
    from multiprocessing import forkserver, resource_tracker

    _CONTEXT.set_forkserver_preload(["torch", "torch._dynamo", "autoprec.trials.serve"])
    resource_tracker.ensure_running()
    # The server inherits the mask, and so prints no traceback for a Ctrl-C while it imports.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        with _as_if_no_script():
            forkserver.ensure_running()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


@contextmanager
def _as_if_no_script() -> Iterator[None]:
    """Let any process start a child, and keep the child from re-running the caller's script."""
    with _starting:
        this = multiprocessing.current_process()
        main, daemon = sys.modules["__main__"], this.daemon
        sys.modules["__main__"], this.daemon = ModuleType("__main__"), False
        try:
            yield
        finally:
            sys.modules["__main__"], this.daemon = main, daemon


class Worker:
    """Starts on its first task, and again after an accident."""

    def __init__(self, setup: Setup, hang_timeout: float) -> None:
        self.setup, self._hang_timeout = setup, hang_timeout
        self._process: Any = None
        self._closed = False

    def run(
        self,
        task: "Task[Any]",
        deadline: float | None = None,
        advance: Callable[[int], None] = lambda passes: None,
    ) -> Outcome:
        passes = 0
        try:
            if self._process is None:
                self._start()
            self._connection.send_bytes(pickle.dumps(task))
            while (message := self._receive(deadline))[0] == "progress":
                passes += message[1]
                advance(message[1])
        except (EOFError, ConnectionError):
            message = "last answer", self._cause_of_death()
        except BaseException:
            self._stop()
            raise
        kind, content = message
        if kind != "answer":
            self._stop()
        if kind in ("error", "bug"):
            raise AutoprecError(content) if kind == "error" else WorkerBug(content)
        return Outcome(content, passes)

    def interrupt(self) -> None:
        """From any thread: make the task in progress, and any later one, raise OutOfTime."""
        self._closed = True

    def close(self) -> None:
        self._stop()

    def _start(self) -> None:
        warm_up()
        self._connection, theirs = _CONTEXT.Pipe()
        lifeline, self._lifeline = _CONTEXT.Pipe(duplex=False)
        process = _CONTEXT.Process(
            target=_main, args=(theirs, lifeline, self.setup, dict(os.environ))
        )
        with _as_if_no_script(), theirs, lifeline:
            process.start()
        self._process = process

    def _receive(self, deadline: float | None) -> tuple[str, Any]:
        # Counting polls, not seconds, so that a suspended laptop does not look like a hang.
        for _ in range(max(1, round(self._hang_timeout / _POLL_SECONDS))):
            if self._closed or (deadline is not None and time.monotonic() > deadline):
                raise OutOfTime
            if self._connection.poll(_POLL_SECONDS):
                message: tuple[str, Any] = self._connection.recv()
                return message
            if not self._process.is_alive():  # its own children may hold the pipe open
                raise EOFError
        detail = f"made no progress for {self._hang_timeout:g} s (see --hang-timeout)"
        return "last answer", Fault(kind="hang", summary="hung", detail=detail)

    def _cause_of_death(self) -> Fault:
        code = None
        if self._process is not None:
            self._process.join(5)
            code = self._process.exitcode
        if code is None or code >= 0:
            return Fault(kind="exit", summary="exited", detail=f"exited with status {code}")
        name = signal.Signals(-code).name
        if name == "SIGKILL":
            detail = "was killed, as the system does when memory runs out"
            return Fault(kind="out-of-memory", summary="killed (out of memory?)", detail=detail)
        return Fault(kind="crash", summary=f"crashed ({name})", detail=f"crashed with {name}")

    def _stop(self) -> None:
        process, self._process = self._process, None
        if process is None:
            return
        self._connection.close()
        self._lifeline.close()
        process.kill()
        process.join()


def _main(
    connection: Connection, lifeline: Connection, setup: Setup, environment: dict[str, str]
) -> None:
    _die_with_parent(lifeline)
    os.environ.clear()  # the fork server's dates from when it started
    os.environ.update(environment)
    from autoprec.trials.serve import serve

    serve(connection, setup)


def _die_with_parent(lifeline: Connection) -> None:
    """End this process and its DataLoader workers when the parent's end of the pipe closes."""
    if sys.platform != "win32":
        os.setsid()  # also keeps the terminal's Ctrl-C for the parent
    if sys.platform == "linux":
        import fcntl

        # The kernel sends the signal, so this works even while native code holds the GIL.
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, fcntl.fcntl(lifeline, fcntl.F_GETFL) | os.O_ASYNC)

    def wait_for_parent() -> None:
        with suppress(EOFError, OSError):
            lifeline.recv_bytes()
        if sys.platform != "win32":
            os.killpg(0, signal.SIGKILL)
        os._exit(1)

    threading.Thread(target=wait_for_parent, daemon=True).start()
