"""A copy-on-write view of the files, for a machine that allows no overlay.

The path /a/b is kept at ROOT/a/b. What the trial has not touched is a *stand-in* there: a symbolic
link to the real entry. Before a folder is changed, its stand-in becomes a folder of stand-ins. So
deleting or renaming a file only deletes or renames a link.

It calls `posix`, because the functions of `os` are redirected to it.
"""

import errno
import fcntl
import io
import os
import posix
import shutil
import stat
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Literal

from autoprec.sandbox.cell_plan import STAND_IN, CellPlan, is_within

# "name" changes a folder's entry; "rewrite" and "update" change a file, and "update" reads it too.
Use = Literal["read", "name", "rewrite", "update"]

_MOST_LINKS = 40
_KERNEL_LINKS = ("/proc/", "/dev/fd/")  # their targets are not paths


class Mirror:
    def __init__(self, plan: CellPlan) -> None:
        self.plan = plan
        self.root = f"{plan.layers}/0/files"
        self._thread = threading.local()

    def create(self) -> None:
        for folder in (self.plan.layers, f"{self.plan.layers}/0"):
            posix.mkdir(folder)
        posix.symlink("/", f"{self.plan.layers}/0/place")
        self._fill(self.root, "/")
        self.locate(self.plan.folder, "update")

    def locate(self, path: str, use: Use, *, follow: bool = True) -> str:
        """Where the trial's `path` is stored, made ready for the use."""
        with self._locked(fcntl.LOCK_SH if use == "read" else fcntl.LOCK_EX):
            path, stored = self._resolve(path, follow or path.endswith("/"))
            if use == "read" or not self.plan.protects(path):
                return stored
            self._open_folders(path.rpartition("/")[0])
            mine = self.root + path.rstrip("/")
            return mine if use == "name" else self._take_over(mine, keep_data=use == "update")

    def as_seen(self, stored: str) -> str:
        """The trial's name for a stored path."""
        return (stored[len(self.root) :] or "/") if is_within(stored, self.root) else stored

    def source(self, stored: str) -> str | None:
        """The real entry behind a stand-in, or None for anything else."""
        try:
            target = posix.readlink(stored)
        except OSError:
            return None
        return target[len(STAND_IN) :] if target.startswith(STAND_IN) else None

    def _resolve(self, path: str, follow: bool) -> tuple[str, str]:
        """Follow links as the kernel would. Gives the trial's path, and where that is stored."""
        left = (path if path.startswith("/") else f"{posix.getcwd()}/{path}").split("/")[::-1]
        trail = [("", self.root)]
        links = 0
        while left:
            name = left.pop()
            if name == ".." and len(trail) > 1:
                trail.pop()
            if name in ("", ".", ".."):
                continue
            here = f"{trail[-1][0]}/{name}"
            if here == self.root:
                del trail[1:]
                continue
            if here.startswith(_KERNEL_LINKS):
                return ("/".join([here, *reversed(left)]),) * 2
            stored, target = self._step(here, f"{trail[-1][1]}/{name}")
            if target is None or not (follow or left):
                trail.append((here, stored))
                continue
            if (links := links + 1) > _MOST_LINKS:
                raise OSError(errno.ELOOP, os.strerror(errno.ELOOP), path)
            left.extend(target.split("/")[::-1])
            if target.startswith("/"):
                del trail[1:]
        return trail[-1][0] or "/", trail[-1][1]

    def _step(self, here: str, stored: str) -> tuple[str, str | None]:
        """Where an entry is stored, and its target if it is a link."""
        if here in self.plan.unprotected and here != "/dev":  # /dev holds /dev/shm
            stored = here
        try:
            target = posix.readlink(stored)
        except FileNotFoundError:
            return (here if self._is_unlisted(here, stored) else stored), None
        except OSError:
            return stored, None
        if target.startswith(STAND_IN):
            return target[len(STAND_IN) :], None
        return stored, target

    def _is_unlisted(self, here: str, stored: str) -> bool:
        """A folder that may be entered but not listed, as /home often is, has no stand-ins."""
        return (
            stored == self.root + here
            and not posix.access(here.rpartition("/")[0] or "/", os.R_OK)
            and posix.access(here, os.F_OK)
        )

    def _open_folders(self, folder: str) -> None:
        here = ""
        for name in folder.split("/")[1:]:
            here += f"/{name}"
            if self._is_unlisted(here, self.root + here):
                with suppress(FileExistsError):
                    posix.symlink(STAND_IN + here, self.root + here)
            source = self.source(self.root + here)
            if source and stat.S_ISDIR(posix.stat(source).st_mode):
                self._take_over(self.root + here, keep_data=True)

    def _take_over(self, mine: str, *, keep_data: bool) -> str:
        """Put the trial's own file or folder in the place of a stand-in."""
        if (source := self.source(mine)) is None:
            return mine
        status = posix.stat(source)
        # Beside it, since Landlock before Linux 5.19 lets nothing move between folders.
        new = f"{mine.rpartition('/')[0]}/.new-{os.urandom(4).hex()}"
        if stat.S_ISDIR(status.st_mode):
            self._fill(new, source)
            posix.chmod(new, stat.S_IMODE(status.st_mode) | stat.S_IRWXU)
            posix.unlink(mine)
        elif stat.S_ISREG(status.st_mode):
            original = io.FileIO(source if keep_data else os.devnull)
            with original, io.BufferedWriter(io.FileIO(new, "w")) as copy:
                shutil.copyfileobj(original, copy)
            posix.chmod(new, stat.S_IMODE(status.st_mode))
        else:  # a pipe or a device holds no data
            return source
        posix.utime(new, ns=(status.st_atime_ns, status.st_mtime_ns))
        posix.rename(new, mine)
        return mine

    def _fill(self, new: str, source: str) -> None:
        posix.mkdir(new)
        with suppress(PermissionError), posix.scandir(source) as entries:
            for entry in entries:
                with suppress(FileNotFoundError):
                    link = posix.readlink(entry) if entry.is_symlink() else STAND_IN + entry.path
                    posix.symlink(link, f"{new}/{entry.name}")

    @contextmanager
    def _locked(self, kind: int) -> Iterator[None]:
        """A trial's processes share the mirror, and a folder is missing while it is opened."""
        if getattr(self._thread, "locked", False):  # a signal handler or a finaliser broke in
            yield
            return
        lock = posix.open(self.plan.layers, os.O_RDONLY)
        try:
            self._thread.locked = True
            fcntl.flock(lock, kind)
            yield
        finally:
            fcntl.flock(lock, fcntl.LOCK_UN)  # closing is not enough after another thread's fork
            posix.close(lock)
            self._thread.locked = False
