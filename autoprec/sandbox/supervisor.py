"""A thread of the trial's owner that answers the trial's held system calls."""

import errno
import os
import select
import socket
import struct
import threading
from contextlib import suppress
from pathlib import Path

from autoprec.sandbox import gateway, network
from autoprec.sandbox.cell_plan import CellPlan
from autoprec.sandbox.denials import Caller
from autoprec.sandbox.seccomp import HeldCall
from autoprec.sandbox.writes import Writes


class Supervisor:
    def __init__(self, plan: CellPlan) -> None:
        self._plan, self._writes = plan, Writes(plan)
        self._own_listeners: set[str] = set()
        self._door = socket.create_server(f"{plan.trial}/supervisor", family=socket.AF_UNIX)
        threading.Thread(target=self._serve, daemon=True).start()

    def close(self) -> None:
        """Once the trial's processes have ended."""
        with self._door, suppress(OSError):
            self._door.shutdown(socket.SHUT_RDWR)

    def _serve(self) -> None:
        with suppress(OSError, ValueError), self._door.accept()[0] as trial:
            process, [listener], _, _ = socket.recv_fds(trial, 16, 1)
            with os.fdopen(listener, "rb"):  # once it is closed, every held call fails
                Path(f"/proc/{int(process)}/mem").open("rb").close()
                trial.sendall(b"!")
                (waiting := select.poll()).register(listener)
                while not waiting.poll()[0][1] & select.POLLHUP:
                    with suppress(OSError):  # a signal has ended the call, or the process
                        self._dispatch(HeldCall.receive(listener))

    def _dispatch(self, call: HeldCall) -> None:
        with suppress(OSError):
            if call.name == "listen":
                listener = call.process / f"fd/{call.arguments[0]}"
                self._own_listeners.add(str(listener.stat().st_ino))
            if call.name == "listen" or self._writes.is_harmless(call):
                return call.answer(None)
        # It may wait for a server, or for a process that holds the mirror's lock.
        return threading.Thread(target=self._answer, args=(call,), daemon=True).start()

    def _answer(self, call: HeldCall) -> None:
        result: int | None = -errno.EPERM
        try:
            result = (self._route if call.name in network.CALLS else self._writes.answer)(call)
        except OSError as error:
            result = -(error.errno or errno.ETIMEDOUT)
        finally:
            call.answer(result)

    def _route(self, call: HeldCall) -> int | None:
        pointer = 1 if call.name == "connect" else 4
        address = _address(call, call.read(pointer, min(call.arguments[pointer + 1], 128)))
        protocol = os.getxattr(call.process / f"fd/{call.arguments[0]}", "system.sockprotoname")
        is_stream = protocol.startswith((b"TCP", b"UNIX-STREAM")) or protocol == b"UNIX\0"
        if address is None or network.goes_direct(self._plan, address) or self._is_own(address):
            return None
        if call.name == "sendto":
            return call.arguments[2]  # lost on the way, as a datagram may be
        caller = Caller(self._plan, call.process)
        with gateway.stand_in(caller, address, is_stream=is_stream) as replacement:
            if self._is_own(address):  # a rank has only just begun to listen
                return None
            call.replace_descriptor(call.arguments[0], replacement.fileno())
        return 0

    def _is_own(self, address: network.Address) -> bool:
        if isinstance(address, str) or not self._own_listeners:
            return False
        tables = (table.read_text() for table in Path("/proc/net").glob("tcp*"))
        rows = (line.split() for table in tables for line in table.splitlines()[1:])
        ports = {int(row[1][-4:], 16) for row in rows if row[9] in self._own_listeners}
        return address[1] in ports and network.is_local(address[0])


def _address(call: HeldCall, packed: bytes) -> network.Address | None:
    """None for one that leads to no other program's data, such as the kernel's own."""
    [family], [port] = struct.unpack_from("H", packed), struct.unpack("!H", packed[2:4].ljust(2))
    if family in (socket.AF_INET, socket.AF_INET6):
        host = socket.inet_ntop(family, packed[4:8] if family == socket.AF_INET else packed[8:24])
        return host.removeprefix("::ffff:"), port
    if family == socket.AF_UNIX and (path := os.fsdecode(packed[2:].partition(b"\0")[0])):
        root, folder = ((call.process / name).readlink() for name in ("root", "cwd"))
        return str("/" / folder.relative_to(root) / path)
    return None
