"""A stand-in for `python SCRIPT` that forks from a process which has imported torch.

It prints the path of the stand-in, and serves until stdin closes. The script's process joins the
stand-in's sandbox, takes over its streams and environment, and dies with it.
"""

import ctypes
import gc
import json
import os
import select
import signal
import socket
import sys
from pathlib import Path
from types import ModuleType

import torch._dynamo

import autoprec.frontends.script.real_run
import autoprec.frontends.script.start  # noqa: F401
from autoprec.jobs.environment import RUN, TRIAL

STAND_IN = """\
#!{python} -IS
import json, os, socket, sys
with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as server:
    server.connect({address!r})
    request = json.dumps([os.getpid(), os.getcwd(), sys.argv[1:], dict(os.environ)])
    socket.send_fds(server, [request.encode()], [0, 1, 2])
    if (status := int(server.recv(16))) < 0:
        os.kill(os.getpid(), -status)
sys.exit(status)
"""


def serve(folder):
    """Returns only in a fork, with a stand-in's connection."""
    address, program = f"\0{folder}", folder / "python"
    program.write_text(STAND_IN.format(python=sys.executable, address=address))
    program.chmod(0o700)
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    listener.bind(address)
    listener.listen()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    gc.freeze()
    print(program, flush=True)
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        connection, _ = listener.accept()
        if not os.fork():
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            listener.close()
            return connection
        connection.close()
    os._exit(0)


def watch(connection):
    """Returns only in a fork. This process passes on how that one ends."""
    if not (child := os.fork()):
        os.setsid()
        return
    if connection in select.select([connection, os.pidfd_open(child)], [], [])[0]:
        os.killpg(child, signal.SIGKILL)
    else:
        connection.send(str(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])).encode())
    os._exit(0)


def join_sandbox(process):
    own = Path("/proc/self/ns")
    spaces = (process / "ns" / kind for kind in ("user", "mnt"))
    others = [path for path in spaces if path.readlink() != (own / path.name).readlink()]
    root, *descriptors = (os.open(path, os.O_RDONLY) for path in (process / "root", *others))
    for descriptor in descriptors:
        assert ctypes.CDLL(None).setns(descriptor, 0) == 0
    if others:
        os.fchdir(root)
        os.chroot(".")


def take_over(connection):
    request, streams, _, _ = socket.recv_fds(connection, 1 << 20, 3)
    stand_in, folder, sys.argv, environment = json.loads(request)
    watch(connection)
    connection.close()
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
    join_sandbox(Path(f"/proc/{stand_in}"))
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    sys.stdout.reconfigure(write_through="PYTHONUNBUFFERED" in environment)
    sys.path[0] = str(Path(sys.argv[0]).resolve().parent)
    torch.set_num_threads(1)
    torch.seed()


take_over(serve(Path(sys.argv[1])))
if TRIAL in os.environ or RUN in os.environ:
    from autoprec.frontends.script.attach import enter

    enter()
path = Path(sys.argv[0]).resolve()
this, script = sys.modules["__main__"], ModuleType("__main__")  # runpy would free its variables
sys.modules["__main__"], script.__file__ = script, str(path)
exec(compile(path.read_bytes(), path, "exec"), vars(script))
