"""Has the Linux kernel refuse every write outside a few folders. Needs no privilege."""

import os
import struct
import sys
from collections.abc import Iterable
from contextlib import suppress

from autoprec.sandbox import libc

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_ASK_VERSION, _PATH_BENEATH, _SET_NO_NEW_PRIVILEGES = 1, 1, 38
# By the version that brought them: write, remove and make; move between folders; truncate.
_RIGHTS = {1: 0x1FF2, 2: 0x2000, 3: 0x4000}


def version() -> int:
    """0 where there is no Landlock."""
    if sys.platform == "linux":
        with suppress(OSError):
            return libc.call("syscall", _CREATE_RULESET, None, 0, _ASK_VERSION)
    return 0


def allow_writes_only_in(folders: Iterable[str]) -> None:
    """For this process and all that it starts."""
    if not (rights := sum(bits for since, bits in _RIGHTS.items() if since <= version())):
        raise OSError("this system has no Landlock")
    rules = libc.call("syscall", _CREATE_RULESET, struct.pack("=Q", rights), 8, 0)
    for folder in folders:
        with suppress(FileNotFoundError):
            handle = os.open(folder, os.O_PATH)
            rule = struct.pack("=Qi", rights, handle)
            libc.call("syscall", _ADD_RULE, rules, _PATH_BENEATH, rule, 0)
    libc.call("prctl", _SET_NO_NEW_PRIVILEGES, 1, 0, 0, 0)
    libc.call("syscall", _RESTRICT_SELF, rules, 0)
