"""Which connections a trial makes for real. Any other goes through a gateway."""

import os
import socket
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

from autoprec.sandbox.cell_plan import CellPlan

Address = tuple[str, int] | str  # a Unix socket's is its path

CALLS = ("connect", "listen", "sendto")
_DNS = 53
# Name look-ups, the system's log, and NVIDIA's driver.
_SERVICES = ("/run/nscd", "/run/systemd", "/run/dbus", "/var/lib/sss", "/dev/log", "/run/nvidia")


def goes_direct(plan: CellPlan, address: Address) -> bool:
    if not isinstance(address, str):
        return address[1] == _DNS or is_allowed(plan, *address)
    # The trial's own sockets are in its copy of the files.
    path = os.path.realpath(address)
    is_others = plan.protects(path) and Path(path).is_socket()
    is_service = path.startswith((*_SERVICES, "/tmp/nvidia-"))
    return not is_others or is_service or path in map(os.path.realpath, plan.hosts)


def is_allowed(plan: CellPlan, host: str, port: int) -> bool:
    allowed = (urlsplit(f"//{text}") for text in plan.hosts if not text.startswith("/"))
    names = (one.hostname or "" for one in allowed if one.port in (None, port))
    return any(host.lower() in names_of(name) for name in names)


def names_of(host: str) -> set[object]:
    with suppress(OSError, ValueError):
        return {host, *(found[4][0] for found in socket.getaddrinfo(host, None))}
    return {host}


def is_local(host: str) -> bool:
    with suppress(OSError), socket.socket(family_of(host), socket.SOCK_DGRAM) as probe:
        probe.bind((host, 0))
        return True
    return False


def family_of(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET
