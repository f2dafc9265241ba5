"""Starting and ending a worker's process, which is forked from a server."""

import atexit
import multiprocessing
import os
import socket
import subprocess
import sys
import threading
from contextlib import suppress

_SECONDS_TO_DIE = 10
_SERVER = (
    "import sys; sys.path[:] = sys.argv[2:]; "
    "from autoprec.process.fork_server import main; main(int(sys.argv[1]))"
)


def warm_up() -> None:
    """Start importing torch in the background, once for all workers to come."""
    _running_server()


def environment() -> dict[str, str]:
    # A vocabulary built from a set must be the same in every process, and after a resume.
    defaults = {"PYTHONHASHSEED": "0"}
    if "OMP_WAIT_POLICY" not in os.environ:
        # Threads that spin as long as usual make a step 30 times slower on a busy machine, and
        # threads that sleep at once make it 1.5 times slower on an idle one.
        defaults |= {"OMP_WAIT_POLICY": "PASSIVE", "GOMP_SPINCOUNT": "3000"}
    return {**defaults, **os.environ}


class _Server:
    def __init__(self) -> None:
        self.requests, theirs = socket.socketpair()
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-c", _SERVER, str(theirs.fileno()), *map(str, sys.path)],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                env=environment(),
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # keeps the terminal's Ctrl-C for this process
            )
        atexit.register(self.end)

    def let_go(self) -> None:
        atexit.unregister(self.end)
        self.requests.close()
        if self.process.stdin:
            self.process.stdin.close()

    def end(self) -> None:
        self.process.kill()
        self.process.wait()
        self.let_go()


_server: _Server | None = None
_starting = threading.Lock()


def _running_server() -> _Server:
    global _server
    with _starting:
        if _server is not None and _server.process.poll() is not None:
            _server.let_go()
            _server = None
        _server = _server or _Server()
        return _server


def _forget_server() -> None:
    """A fork of the caller must neither keep the caller's server alive, nor end it."""
    global _server, _starting
    if _server is not None:
        _server.let_go()
        _server.process.poll()
    _server, _starting = None, threading.Lock()


os.register_at_fork(after_in_child=_forget_server)


class Process:
    """It starts at once, and speaks first when it is ready."""

    def __init__(self) -> None:
        self._server = _running_server()
        self.connection, theirs = multiprocessing.Pipe()
        self._control, their_control = socket.socketpair()
        self._control.settimeout(_SECONDS_TO_DIE)
        # If the server has just died, the connection reads as closed.
        with theirs, their_control, suppress(OSError):
            descriptors = [theirs.fileno(), their_control.fileno(), 2]
            socket.send_fds(self._server.requests, [b"!"], descriptors)

    def exit_code(self) -> int | None:
        """Once the connection has closed. None if the process did not end by itself."""
        with suppress(OSError):
            if code := self._control.recv(16):
                return int(code)
            self._server.end()
        return None

    def stop(self, *, wait: bool) -> None:
        """Kill it and its children. Only with `wait` is its memory free on return."""
        with self.connection, self._control, suppress(OSError):
            self._control.shutdown(socket.SHUT_WR)
            if wait:
                self._control.recv(16)
