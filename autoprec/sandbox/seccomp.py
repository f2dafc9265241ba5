"""Has Linux hold some system calls of a process and its children until a supervisor answers.

See seccomp_unotify(2). It needs no privilege, and works in a container.
"""

import ctypes
import errno
import fcntl
import os
import re
import struct
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from autoprec.sandbox import libc

_NUMBERS = {
    "x86_64": "open 2 connect 42 sendto 44 listen 50 truncate 76 rename 82 mkdir 83 rmdir 84 "
    "creat 85 link 86 unlink 87 symlink 88 chmod 90 fchmod 91 chown 92 fchown 93 lchown 94 "
    "utime 132 mknod 133 setxattr 188 utimes 235 openat 257 mkdirat 258 mknodat 259 fchownat 260 "
    "unlinkat 263 renameat 264 linkat 265 symlinkat 266 fchmodat 268 utimensat 280 renameat2 316 "
    "seccomp 317",
    "aarch64": "setxattr 5 mknodat 33 mkdirat 34 unlinkat 35 symlinkat 36 linkat 37 renameat 38 "
    "truncate 45 fchmod 52 fchmodat 53 fchownat 54 fchown 55 openat 56 utimensat 88 listen 201 "
    "connect 203 sendto 206 renameat2 276 seccomp 277",
}.get(os.uname().machine, "")
_NAMES = {int(number): name for name, number in re.findall(r"(\w+) (\d+)", _NUMBERS)}
# io_uring_setup, openat2 and fchmodat2. Told that they are missing, programs use the older calls.
_MISSING = (425, 437, 452)
_WRITES = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
# Held only if this argument has one of these bits.
_ONLY_WITH = {"open": (1, _WRITES), "openat": (2, _WRITES), "sendto": (4, 2**32 - 1)}
_LOAD, _IF_EQUAL, _IF_ANY, _RETURN = 0x20, 0x15, 0x45, 0x06
_ALLOW, _HOLD, _FAIL = 0x7FFF0000, 0x7FC00000, 0x50000
_RECEIVE, _SEND, _ADD_DESCRIPTOR = 0xC0502100, 0xC0182101, 0x40182103
_SET_NO_NEW_PRIVILEGES, _SET_FILTER = 38, 1
_FLAGS = 4 | 8  # leave speculative execution as fast as it is; return a listener


def hold(names: Iterable[str]) -> int:
    """From now on. Returns the descriptor for the supervisor."""
    release = [int(part) for part in re.findall(r"\d+", os.uname().release)[:2]]
    if sys.platform != "linux" or release < [5, 9] or not _NAMES:
        raise OSError("it takes Linux 5.9 or later, on x86-64 or Arm64")
    numbers, program = {name: number for number, name in _NAMES.items()}, [(_LOAD, 0, 0, 0)]
    for number in _MISSING:
        program += [(_IF_EQUAL, 0, 1, number), (_RETURN, 0, 0, _FAIL | errno.ENOSYS)]
    for name in numbers.keys() & names:
        body = [(_RETURN, 0, 0, _HOLD)]
        if name in _ONLY_WITH:
            argument, bits = _ONLY_WITH[name]
            test = [(_LOAD, 0, 0, 16 + 8 * argument), (_IF_ANY, 0, 1, bits)]
            body = [*test, *body, (_RETURN, 0, 0, _ALLOW)]
        program += [(_IF_EQUAL, 0, len(body), numbers[name]), *body]
    program.append((_RETURN, 0, 0, _ALLOW))
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *one) for one in program))
    libc.call("prctl", _SET_NO_NEW_PRIVILEGES, 1, 0, 0, 0)
    header = struct.pack("HP", len(program), ctypes.addressof(code))
    return libc.call("syscall", numbers["seccomp"], _SET_FILTER, _FLAGS, header)


class HeldCall(NamedTuple):
    listener: int
    id: int
    process: Path
    name: str
    arguments: list[int]

    @classmethod
    def receive(cls, listener: int) -> "HeldCall":
        fcntl.ioctl(listener, _RECEIVE, found := bytearray(80))
        id_, thread, _, number, _, _, *arguments = struct.unpack("=QIIiIQ6Q", found)
        return cls(listener, id_, Path(f"/proc/{thread}"), _NAMES[number], arguments)

    def read(self, argument: int, size: int) -> bytes:
        """What the argument points to."""
        with (self.process / "mem").open("rb", buffering=0) as memory:
            return os.pread(memory.fileno(), size, self.arguments[argument])

    def replace_descriptor(self, number: int, own: int) -> None:
        flags = int((self.process / f"fdinfo/{number}").read_text().split()[3], 8)
        os.set_blocking(own, not flags & os.O_NONBLOCK)
        request = struct.pack("=QIIII", self.id, 1, own, number, flags & os.O_CLOEXEC)
        fcntl.ioctl(self.listener, _ADD_DESCRIPTOR, request)

    def answer(self, result: int | None) -> None:
        """None lets the call run. An error's number is negative."""
        value, error = max(result or 0, 0), min(result or 0, 0)
        with suppress(OSError):  # a signal has ended the call
            reply = struct.pack("=QqiI", self.id, value, error, result is None)
            fcntl.ioctl(self.listener, _SEND, reply)
