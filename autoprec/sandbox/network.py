"""Which connections a trial makes for real. Any other goes through a gateway."""

import os
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from autoprec.sandbox.cell_plan import Plan
from autoprec.sandbox.denials import Caller
from autoprec.sandbox.replacing import replace

Address = tuple[str, int] | str  # a Unix socket's is its path

CALLS = ("connect", "listen", "sendto")
_DNS = 53
# Name look-ups, the system's log, and NVIDIA's driver.
_SERVICES = ("/run/nscd", "/run/systemd", "/run/dbus", "/var/lib/sss", "/dev/log", "/run/nvidia")
_SECONDS_TO_CONNECT = 10


def is_open(plan: Plan, address: Address) -> bool:
    if not isinstance(address, str):
        return address[1] == _DNS or is_allowed(plan, *address)
    # The trial's own sockets are in its copy of the files.
    path = os.path.realpath(address)
    is_others = plan.protects(path) and Path(path).is_socket()
    is_service = path.startswith((*_SERVICES, "/tmp/nvidia-"))
    return not is_others or is_service or path in map(os.path.realpath, plan.hosts)


def is_allowed(plan: Plan, host: str, port: int) -> bool:
    allowed = (urlsplit(f"//{text}") for text in plan.hosts if not text.startswith("/"))
    names = (one.hostname or "" for one in allowed if one.port in (None, port))
    return any(host.lower() in names_of(name) for name in names)


def names_of(host: str) -> set[object]:
    with suppress(OSError, ValueError):
        return {host, *(found[4][0] for found in socket.getaddrinfo(host, None))}
    return {host}


def is_local(host: str) -> bool:
    with suppress(OSError), socket.socket(_family(host), socket.SOCK_DGRAM) as probe:
        probe.bind((host, 0))
        return True
    return False


def stand_in(caller: Caller, address: Address, *, is_stream: bool) -> socket.socket:
    """A connected socket for the trial to use. Connecting to a server changes nothing there."""
    from autoprec.sandbox.gateway import Gateway

    family = socket.AF_UNIX if isinstance(address, str) else _family(address[0])
    server = socket.socket(family, socket.SOCK_STREAM if is_stream else socket.SOCK_DGRAM)
    server.settimeout(_SECONDS_TO_CONNECT)
    server.connect(address)
    server.settimeout(None)
    if not is_stream:  # it still tells its own address, which is what most are made for
        server.shutdown(socket.SHUT_WR)
        return server
    if isinstance(address, str):
        theirs, client = socket.socketpair()
    else:
        with socket.create_server(("127.0.0.1", 0)) as door:
            theirs, client = socket.create_connection(door.getsockname()), door.accept()[0]
    gateway = Gateway(caller, address)
    threading.Thread(target=gateway.serve, args=(client, server), daemon=True).start()
    return theirs


def supervise_from_inside(plan: Plan) -> None:
    """Where the kernel cannot hold system calls. It sees only Python's own sockets."""
    inside = threading.local()

    def connect(original: Callable[..., Any], own: socket.socket, address: Any) -> Any:
        if vars(inside).get("busy") or own.family not in (socket.AF_INET, socket.AF_INET6):
            return original(own, address)
        inside.busy = True
        try:
            found: Any = socket.getaddrinfo(address[0], address[1], own.family)[0][4][:2]
            if is_open(plan, found):
                return original(own, address)
            is_stream = own.type == socket.SOCK_STREAM
            with stand_in(Caller(plan, None), found, is_stream=is_stream) as replacement:
                replacement.settimeout(own.gettimeout())
                os.dup2(replacement.fileno(), own.fileno(), inheritable=False)
            return 0
        finally:
            inside.busy = False

    for name in ("connect", "connect_ex"):
        replace(f"socket:socket.{name}", connect)


def _family(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET
