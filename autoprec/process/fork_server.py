"""A process that imports torch once, forks workers from itself, and sees that they end.

multiprocessing's own fork server belongs to the whole program and re-runs the caller's script. Like
loky and pebble, it leaves a stuck worker behind if the caller is killed.
benchmarks/worker_processes.py measures them.
"""

import gc
import os
import select
import signal
import socket
import sys
import traceback
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from multiprocessing.connection import Connection, wait
from typing import NoReturn

from autoprec.torch_compat import targets

_SERVE = "autoprec.frontends.serve"  # by name, since it stands above this package
_PRELOADED = (targets.DYNAMO, _SERVE, "autoprec.cost.timing")


@dataclass
class _Child:
    control: socket.socket
    """Our parent shuts it to have the child killed, and reads the exit code from it."""
    lifeline: int
    """Closes if this process is killed."""
    killed: bool = False


def main(descriptor: int) -> NoReturn:
    """`descriptor` is a socket that brings requests. stdin closes when the parent ends."""
    _die_when_closed(0)
    for name in _PRELOADED:
        with suppress(Exception):  # a worker meets it again, and has someone to tell
            import_module(name)
    gc.freeze()  # torch's own objects would make every collection take a tenth of a second

    requests, children = socket.socket(fileno=descriptor), dict[int, _Child]()
    woken, waker = socket.socketpair()
    waker.setblocking(False)
    signal.set_wakeup_fd(waker.fileno(), warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    while True:
        ready = wait([requests, woken, *(c.control for c in children.values() if not c.killed)])
        for pid, child in children.items():
            if child.control in ready:
                child.killed = True
                _kill_group(pid)
        if woken in ready:
            woken.recv(4096)
            _reap(children)
        if requests in ready:
            _, descriptors, _, _ = socket.recv_fds(requests, 1, 3)
            if not descriptors:
                break
            _fork(descriptors, children, [requests, woken, waker])
    for pid in children:
        _kill_group(pid)
    os._exit(0)


def _fork(descriptors: list[int], children: dict[int, _Child], own: list[socket.socket]) -> None:
    connection, control, stderr = descriptors
    their_lifeline, lifeline = os.pipe()
    child = _Child(socket.socket(fileno=control), lifeline)
    pid = os.fork()
    # A group of its own, which its DataLoader workers join. Either side may get here first.
    with suppress(OSError):
        os.setpgid(pid, pid)
    if pid:
        children[pid] = child
        for descriptor in (connection, stderr, their_lifeline):
            os.close(descriptor)
        return
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    for other in (child, *children.values()):
        other.control.close()
        os.close(other.lifeline)
    for inherited in own:
        inherited.close()
    _work(connection, stderr, their_lifeline)


def _work(connection: int, stderr: int, lifeline: int) -> NoReturn:
    code = 1
    try:
        _die_when_closed(lifeline)
        for source, target in ((os.open(os.devnull, os.O_RDONLY), 0), (stderr, 2)):
            os.dup2(source, target)
            os.close(source)
        os.set_inheritable(connection, False)
        import_module(_SERVE).serve(Connection(connection))
        code = 0
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(code)


def _reap(children: dict[int, _Child]) -> None:
    for pid in list(children):
        ended, status = os.waitpid(pid, os.WNOHANG)
        if ended:
            _kill_group(pid)
            child = children.pop(pid)
            os.close(child.lifeline)
            with child.control, suppress(OSError):
                child.control.send(str(os.waitstatus_to_exitcode(status)).encode())


def _kill_group(pid: int) -> None:
    with suppress(OSError):
        os.killpg(pid, signal.SIGKILL)


def _die_when_closed(pipe: int) -> None:
    """Have the kernel kill this process group, which works even while native code runs."""
    if sys.platform != "linux":
        return
    import fcntl

    fcntl.fcntl(pipe, fcntl.F_SETOWN, -os.getpid())
    fcntl.fcntl(pipe, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(pipe, fcntl.F_SETFL, fcntl.fcntl(pipe, fcntl.F_GETFL) | os.O_ASYNC)
    watch = select.poll()
    watch.register(pipe)
    if watch.poll(0):  # it closed before the kernel was asked
        os._exit(1)
