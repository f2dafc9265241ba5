"""Under the mirror: the writes that its redirection has missed, as by native code or a program."""

import errno
import os
import shlex
from pathlib import Path

from autoprec.sandbox.cell_plan import MADE_ELSEWHERE, SHARED_MEMORY, CellPlan, is_within
from autoprec.sandbox.denials import Caller
from autoprec.sandbox.mirror import Mirror, Use
from autoprec.sandbox.seccomp import HeldCall

# For each path that a call changes: the arguments with its folder's descriptor and with its name.
_PATHS: dict[str, list[tuple[int | None, int | None, Use]]] = {
    "open creat truncate chmod chown utime utimes setxattr": [(None, 0, "update")],
    "openat fchmodat fchownat utimensat": [(0, 1, "update")],
    "fchmod fchown": [(0, None, "update")],
    "mkdir mknod rmdir unlink lchown": [(None, 0, "name")],
    "mkdirat mknodat unlinkat": [(0, 1, "name")],
    "rename": [(None, 0, "name"), (None, 1, "name")],
    "renameat renameat2": [(0, 1, "name"), (2, 3, "name")],
    "link": [(None, 0, "update"), (None, 1, "name")],
    "linkat": [(0, 1, "update"), (2, 3, "name")],
    "symlink": [(None, 1, "name")],
    "symlinkat": [(1, 2, "name")],
}
CALLS = {name: paths for names, paths in _PATHS.items() for name in names.split()}
_WORKING_FOLDER = 2**32 - 100


class Writes:
    """A path that starts inside the mirror gets its copy. Any other write is denied."""

    def __init__(self, plan: CellPlan) -> None:
        self._plan, self._mirror = plan, Mirror(plan)

    def is_harmless(self, call: HeldCall) -> bool:
        return call.name in CALLS and not any(self._harms(call, *one) for one in _paths(call))

    def answer(self, call: HeldCall) -> int | None:
        for path, use in _paths(call):
            if is_within(path, self._mirror.root):
                self._mirror.locate(self._mirror.as_seen(path), use, follow=use != "name")
            if real := self._harms(call, path, use):
                option = shlex.join(["--keep", str(real.parent)])
                Caller(self._plan, call.process).deny(
                    f"a program or native code could not write in {real.parent}, since the "
                    f"{self._plan.mechanism} sandbox cannot redirect that path. "
                    f"`{option}` lets trials write there for real."
                )
                return -errno.EACCES
        return None

    def _harms(self, call: HeldCall, path: str, use: Use) -> Path | None:
        if path.startswith(("/proc/", "/dev/std", "/dev/fd/")):  # they mean the caller's own
            return None
        folder, name = os.path.split(path.rstrip("/") if use == "name" else f"{path}/")
        real = Path(os.path.realpath(folder), name)
        if not self._plan.protects(str(real)) or (call.name.startswith("mk") and real.exists()):
            return None
        if real.parent.is_relative_to(SHARED_MEMORY):  # semaphores and the like must be there
            note = Path(self._plan.trial, MADE_ELSEWHERE + real.parts[3])
            if not (os.path.lexists(entry := Path(*real.parts[:4])) or note.is_symlink()):
                note.symlink_to(entry)
            return None if note.is_symlink() else real
        return real


def _paths(call: HeldCall) -> list[tuple[str, Use]]:
    found = []
    for folder, name, use in CALLS[call.name]:
        descriptor = _WORKING_FOLDER if folder is None else call.arguments[folder] % 2**32
        text = call.read(name, 4096) if name is not None and call.arguments[name] else b""
        if not (path := os.fsdecode(text.partition(b"\0")[0])).startswith("/"):
            base = call.process / ("cwd" if descriptor == _WORKING_FOLDER else f"fd/{descriptor}")
            path = f"{base.readlink()}/{path}" if path else str(base.readlink())
        if path.startswith("/") and not path.endswith(" (deleted)"):  # not a pipe, or memory
            found.append((path, use))
    return found
