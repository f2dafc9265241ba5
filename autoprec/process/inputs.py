"""The files and variables that a trial reads, so that a resumed run notices a change in one."""

import hashlib
import json
import os
import posix
import stat
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from autoprec.sandbox import file_calls
from autoprec.sandbox.cell_plan import SHARED_MEMORY, CellPlan, current, is_within
from autoprec.sandbox.replacing import get_argument, replace

VARIABLE = "$"  # starts the name of an input that is an environment variable
_MISSING = "unreadable"
_SYSTEM = ("/etc", "/usr", "/lib", "/run", "/proc", "/sys", sys.prefix, sys.base_prefix)
_READERS = {
    **dict.fromkeys(("os:open", "os:stat", "os:listdir", "os:scandir"), (0, "path")),
    **{name: path[:2] for name, path in file_calls.NATIVE.items() if path.use == "read"},
    "builtins:open": (0, "file"),
    file_calls.HDF5: (1, "name"),
    file_calls.ARROW: (0, "path"),
    file_calls.SQLITE: (0, "database"),
}


def digest(path: Path) -> str:
    """Data may be large, so it goes by its size and time."""
    try:
        if path.suffix == ".py":
            return hashlib.sha256(path.read_bytes()).hexdigest()[:16]
        status = path.stat()
    except OSError:
        return _MISSING
    return f"{status.st_size * stat.S_ISREG(status.st_mode)} {status.st_mtime_ns}"


def digest_of(name: str, folder: Path = Path()) -> str:
    if not name.startswith(VARIABLE):
        return digest(folder / name)
    # Too short to give a secret away.
    return hashlib.sha256(repr(os.environb.get(os.fsencode(name[1:]))).encode()).hexdigest()[:6]


def read_by(plan: CellPlan) -> dict[str, str]:
    """The digest of each, as it was when the trial first read it."""
    path = Path(plan.trial, "inputs")
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return dict(map(json.loads, reversed(lines)))


def watch() -> None:
    """Inside each Python process of a trial."""
    if plan := current():
        watcher = _Watcher(plan)
        for target, argument in _READERS.items():
            replace(target, partial(watcher.on_path, target, *argument))
        replace("os:_Environ.__getitem__", watcher.on_variable)


class _Watcher(threading.local):
    def __init__(self, plan: CellPlan) -> None:
        self._plan, self._seen, self._is_busy = plan, set[object](), False
        self._began = posix.stat(f"{plan.trial}/authority").st_mtime_ns

    def on_path(
        self,
        target: str,
        position: int,
        name: str,
        original: Callable[..., Any],
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        path = get_argument(args, kwargs, position, name)
        if isinstance(path, str | os.PathLike) and not (self._is_busy or kwargs.get("dir_fd")):
            self._is_busy = True
            try:
                if not _is_to_write(target, args, kwargs):
                    with suppress(OSError, ValueError):
                        self._note_path(os.path.abspath(os.fsdecode(path)), target)  # noqa: PTH100
            finally:
                self._is_busy = False
        return original(*args, **kwargs)

    def on_variable(self, original: Callable[..., Any], environment: Any, name: Any) -> Any:
        if not isinstance(name, str):
            return original(environment, name)
        frame: Any = sys._getframe()
        while frame and frame.f_globals.get("__name__") in _PLUMBING:
            frame = frame.f_back
        file = frame.f_code.co_filename if frame else ""
        if is_within(file, self._plan.folder) and "-packages/" not in file:
            self._note(VARIABLE + name, digest_of(VARIABLE + name))
        return original(environment, name)

    def _note_path(self, path: str, target: str) -> None:
        if path in self._seen or not self._is_an_input(path):
            return
        with suppress(FileNotFoundError):
            status = os.stat(path)  # noqa: PTH116
            is_listed = target in ("os:listdir", "os:scandir") and not self._is_for_imports(path)
            is_own = status.st_mtime_ns >= self._began
            if is_own or not (stat.S_ISREG(status.st_mode) or is_listed):
                return
        self._note(path, digest(Path(path)))

    def _is_an_input(self, path: str) -> bool:
        plan = self._plan
        is_system = any(is_within(path, p) and not is_within(plan.folder, p) for p in _SYSTEM)
        is_device = is_within(path, "/dev") and not is_within(path, SHARED_MEMORY)
        return not (is_system or is_device or is_within(path, plan.shared) or "-packages/" in path)

    def _is_for_imports(self, folder: str) -> bool:
        return folder == self._plan.folder or folder in sys.path

    def _note(self, name: str, value: str) -> None:
        if name not in self._seen:
            self._seen.add(name)
            flags = os.O_CREAT | os.O_WRONLY | os.O_APPEND
            file = posix.open(f"{self._plan.trial}/inputs", flags, 0o600)
            posix.write(file, json.dumps([name, value]).encode() + b"\n")
            posix.close(file)


_PLUMBING = (__name__, replace.__module__, "os", "collections.abc", "_collections_abc")


def _is_to_write(target: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    if target == "os:open":
        return bool(get_argument(args, kwargs, 1, "flags") & os.O_WRONLY)
    return target == "builtins:open" and "r" not in (get_argument(args, kwargs, 1, "mode") or "r")
