"""The first mechanism: a mount namespace in which overlayfs lies over every folder."""

import os
import re
import stat
from collections.abc import Iterable
from contextlib import suppress
from itertools import count, islice
from pathlib import Path

from autoprec.sandbox import layers, libc
from autoprec.sandbox.cell_plan import SHARED_MEMORY, CellPlan, is_within

_NEW_MOUNTS, _NEW_USERS = 0x20000, 0x10000000
_READ_ONLY, _REMOUNT, _BIND, _RECURSIVE, _SLAVE = 0x1, 0x20, 0x1000, 0x4000, 0x80000
# redirect_dir lets an existing folder be renamed, and only root may have it. Without volatile,
# the end of a trial waits until the whole disk is synced.
_OPTIONS = ("redirect_dir=on,volatile", "userxattr,volatile", "redirect_dir=on")
_ENTRIES_TO_CHECK = 2000


def enter(plan: CellPlan, words: Iterable[str]) -> None:
    """Move this process into the trial's view, or raise OSError. `words` may name outputs."""
    try:
        libc.call("unshare", _NEW_MOUNTS)
        likely_outputs = []
    except PermissionError:
        _require_own_files(Path(plan.folder))
        likely_outputs = _named_folders(Path(plan.folder), words)
        _enter_user_namespace()
    _mount(None, "/", _RECURSIVE | _SLAVE)  # no mount made here reaches the rest of the machine
    view = _View(plan, likely_outputs)
    view.cover("/")
    for folder in (plan.folder, SHARED_MEMORY):
        if plan.protects(folder) and Path(folder).is_dir() and not view.is_overlaid(folder):
            raise OSError(f"overlayfs cannot lie over {folder}")
    os.chroot(view.root)
    os.chdir(plan.folder)


def _enter_user_namespace() -> None:
    user, group = os.geteuid(), os.getegid()
    libc.call("unshare", _NEW_USERS | _NEW_MOUNTS)
    Path("/proc/self/setgroups").write_text("deny")
    Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
    Path("/proc/self/gid_map").write_text(f"{group} {group} 1")


def _require_own_files(folder: Path) -> None:
    """In a user namespace, overlayfs cannot change what has another owner or group."""
    entries = (path for depth in ("*", "*/*", "*/*/*") for path in folder.glob(depth))
    for path in (folder, *islice(entries, _ENTRIES_TO_CHECK)):
        status = path.lstat()
        foreign = (status.st_uid, status.st_gid) != (os.geteuid(), os.getegid())
        if foreign and os.access(path, os.W_OK):
            raise OSError(f"{path} has another owner or group")


def _named_folders(folder: Path, words: Iterable[str]) -> list[Path]:
    """Making these in the top layer beforehand lets a trial write below others' folders."""
    names = [word.rpartition("=")[2] for word in words]
    paths = [folder, *islice(folder.iterdir(), _ENTRIES_TO_CHECK), *(folder / n for n in names)]
    real = {Path(os.path.realpath(path)) for path in paths}
    folders = {above for path in real for above in (path, *path.parents)}
    return sorted(filter(os.path.isdir, folders))


class _View:
    """A copy of the tree of mounts, built under `root`."""

    def __init__(self, plan: CellPlan, likely_outputs: list[Path]) -> None:
        self.root = f"{plan.shared}/root"
        Path(self.root).mkdir(exist_ok=True)
        self._plan = plan
        self._likely_outputs = likely_outputs
        self._mounts = _mount_points()
        self._sockets = _socket_paths()  # one seen through an overlay takes no connections
        self._numbers = count()
        self._overlaid: dict[str, bool] = {}

    def cover(self, place: str) -> None:
        self._overlaid[place] = False
        stops = {*self._mounts, *self._sockets, *self._plan.unprotected}
        if not self._plan.protects(place):
            _mount(place, self.root + place, _BIND | _RECURSIVE)
            stops = set(filter(self._plan.protects, [SHARED_MEMORY]))
        elif not os.path.isdir(place):  # noqa: PTH112 (Path.is_dir raises on a broken mount)
            self._bind_read_only(place)
        elif self._overlay(place):
            self._overlaid[place] = True
        elif _below(place, self._mounts) and os.access(place, os.R_OK | os.X_OK):
            self._rebuild(place)
            return
        else:
            self._bind_read_only(place)
        for inner in _below(place, stops):
            self._cover_if_reachable(inner)

    def is_overlaid(self, path: str) -> bool:
        return self._overlaid[max((p for p in self._overlaid if is_within(path, p)), key=len)]

    def _cover_if_reachable(self, place: str) -> None:
        if os.access(place, os.F_OK) and os.access(self.root + place, os.F_OK):
            with suppress(FileNotFoundError):  # another program has just deleted it
                self.cover(place)

    def _new_layer(self, place: str) -> Path:
        layer = Path(self._plan.layers, str(next(self._numbers)))
        layer.mkdir(parents=True)
        if place == SHARED_MEMORY:  # a DataLoader's batches must not go to disk
            libc.call("mount", "tmpfs", str(layer), "tmpfs", 0, None)
        (layer / "work").mkdir()
        (layer / "place").symlink_to(place)
        _make_like(layer / "files", Path(place))
        return layer

    def _overlay(self, place: str) -> bool:
        layer = self._new_layer(place)

        def make_room(path: Path) -> Path:
            inner = path.relative_to(place)
            for folder in inner.parents[::-1]:
                if not (layer / "files" / folder).exists():
                    _make_like(layer / "files" / folder, place / folder)
            return layer / "files" / inner

        for folder in self._likely_outputs:
            if Path(place) in folder.parents:
                _make_like(make_room(folder), folder)
        layers.take_spares(self._plan, place, make_room)
        os.chdir(layer)  # relative names need no escaping among the options
        for options in _OPTIONS:
            with suppress(OSError):
                options = f"lowerdir=place,upperdir=files,workdir=work,{options}"
                libc.call("mount", "overlay", self.root + place, "overlay", 0, options)
                return True
        return False

    def _rebuild(self, place: str) -> None:
        """Only root may overlay a folder with mounts below it, so cover each entry by itself."""
        files = self._new_layer(place) / "files"
        _mount(str(files), self.root + place, _BIND)
        for entry in list(os.scandir(place)):
            if entry.is_symlink():
                (files / entry.name).symlink_to(Path(entry).readlink())
                continue
            (Path.mkdir if entry.is_dir() else Path.touch)(files / entry.name)
            self._cover_if_reachable(entry.path)

    def _bind_read_only(self, place: str) -> None:
        _mount(place, self.root + place, _BIND | _RECURSIVE)
        # A user namespace may not drop these three flags.
        locked = os.statvfs(place).f_flag & (os.ST_NOSUID | os.ST_NODEV | os.ST_NOEXEC)
        _mount(None, self.root + place, _REMOUNT | _BIND | _READ_ONLY | locked)


def _mount(source: str | None, target: str, flags: int) -> None:
    libc.call("mount", source, target, None, flags, None)


def _mount_points() -> set[str]:
    lines = Path("/proc/self/mountinfo").read_bytes().splitlines()
    octal = re.compile(rb"\\([0-7]{3})")
    return {os.fsdecode(octal.sub(lambda m: bytes([int(m[1], 8)]), x.split()[4])) for x in lines}


def _socket_paths() -> set[str]:
    with suppress(OSError):
        names = re.findall(rb" (/.*)", Path("/proc/net/unix").read_bytes())
        paths = {os.path.realpath(os.fsdecode(name)) for name in set(names)}
        return {p for p in paths if os.access(p, os.W_OK) and Path(p).is_socket()}
    return set()


def _below(place: str, paths: Iterable[str]) -> list[str]:
    """The outermost of the paths that lie below the place."""
    inner = sorted(path for path in paths if path != place and is_within(path, place))
    return [p for p in inner if not any(p != other and is_within(p, other) for other in inner)]


def _make_like(new: Path, model: Path) -> None:
    status = model.stat()
    new.mkdir()
    new.chmod(stat.S_IMODE(status.st_mode) | stat.S_IRWXU)
    with suppress(OSError):
        os.chown(new, status.st_uid, status.st_gid)
