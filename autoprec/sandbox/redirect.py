"""Sends the file functions of Python, and of a few native libraries, to the mirror."""

# No pathlib: a path may be bytes, and its trailing slash matters.
# ruff: noqa: PTH112

import errno
import fcntl
import os
import posix
import sys
from functools import partial
from typing import Any
from urllib.parse import quote, unquote, urlsplit

from autoprec.sandbox import file_calls, listing
from autoprec.sandbox.file_calls import PathArgument
from autoprec.sandbox.mirror import Mirror, Use
from autoprec.sandbox.replacing import get_argument, replace, with_argument
from autoprec.torch_compat.patching import Function


def install(mirror: Mirror) -> None:
    for target, argument in (file_calls.OS | file_calls.NATIVE).items():
        replace(target, partial(_redirect, mirror, argument))
    special: dict[str, Function] = {
        "builtins:open": _open,
        "os:open": _os_open,
        **dict.fromkeys(("os:unlink", "os:remove", "os:rmdir"), _remove),
        **dict.fromkeys(("os:rename", "os:replace"), _rename),
        "os:link": _link,
        "os:listdir": _listdir,
        "os:scandir": _scandir,
        "os:chdir": _chdir,
        **dict.fromkeys(("os:getcwd", "os:getcwdb", "os:readlink"), _as_seen),
        file_calls.SQLITE: _connect,
    }
    for target, function in special.items():
        replace(target, partial(function, mirror))
    replace(file_calls.HDF5, partial(_open_natively, mirror, 1, "name"))
    replace(file_calls.ARROW, partial(_open_natively, mirror, 0, "path"))
    for name in ("open", "unlink") if sys.platform == "linux" else ():
        replace(f"_posixshmem:shm_{name}", partial(_in_shared_memory, getattr(os, name)))
    sys.path_hooks.insert(0, partial(_find_modules, mirror, list(sys.path_hooks)))
    # From inside the mirror, native code that makes a file by a relative name makes it there.
    os.chdir(".")


def _in_shared_memory(function: Function, _: Function, name: str, *args: Any, **kwargs: Any) -> Any:
    return function(f"/dev/shm/{name}", *args, **kwargs)


def _is_path(value: object) -> bool:
    return isinstance(value, str | bytes | os.PathLike) and len(os.fspath(value)) > 0


def _locate(mirror: Mirror, path: Any, use: Use, follow: bool, folder: int | None = None) -> Any:
    if not _is_path(path):
        return path
    name = os.fsdecode(path)
    if folder is not None and not name.startswith("/"):
        name = f"{_path_of(folder)}/{name}"
    stored = mirror.locate(name, use, follow=follow)
    return os.fsencode(stored) if isinstance(os.fspath(path), bytes) else stored


def _path_of(descriptor: int) -> str:
    if sys.platform == "darwin":
        return os.fsdecode(fcntl.fcntl(descriptor, fcntl.F_GETPATH, bytes(1024)).rstrip(b"\0"))
    return posix.readlink(f"/proc/self/fd/{descriptor}")


def _redirect(
    mirror: Mirror, argument: PathArgument, original: Function, /, *args: Any, **kwargs: Any
) -> Any:
    position, name, use, follow = argument
    path = get_argument(args, kwargs, position, name)
    if not _is_path(path):
        return original(*args, **kwargs)
    follow = follow and kwargs.get("follow_symlinks", True)
    stored = _locate(mirror, path, use, follow, kwargs.get("dir_fd"))
    args, kwargs = with_argument(args, kwargs, position, name, stored)
    try:
        return original(*args, **kwargs)
    except OSError as error:
        if error.filename == stored:
            error.filename = os.fspath(path)
        raise


def _open(mirror: Mirror, original: Function, file: Any, *args: Any, **kwargs: Any) -> Any:
    # As an opener, it leaves the file's `name` as the script gave it.
    if len(args) < 7 and kwargs.get("opener") is None and _is_path(file):
        kwargs["opener"] = partial(_os_open, mirror, posix.open, mode=0o666)
    return original(file, *args, **kwargs)


def _os_open(
    mirror: Mirror, original: Function, path: Any, flags: int, *args: Any, **kwargs: Any
) -> Any:
    use: Use = "read"
    if flags & os.O_CREAT and flags & os.O_EXCL:
        use = "name"
    elif flags & (os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC):
        use = "rewrite" if flags & os.O_TRUNC else "update"
    argument = PathArgument(0, "path", use, follow=use != "name" and not flags & os.O_NOFOLLOW)
    return _redirect(mirror, argument, original, path, flags, *args, **kwargs)


def _entry(mirror: Mirror, path: Any, folder: int | None) -> Any:
    """An entry to remove or replace. A folder must be one there, for the kernel to judge it."""
    stored = _locate(mirror, path, "name", False, folder)
    if _is_path(stored) and mirror.source(os.fsdecode(stored)) and os.path.isdir(stored):
        _locate(mirror, stored, "update", False)
    return stored


def _remove(mirror: Mirror, original: Function, path: Any, *, dir_fd: int | None = None) -> None:
    try:
        original(_entry(mirror, path, dir_fd))
    except OSError as error:
        error.filename = os.fspath(path)
        raise


def _rename(mirror: Mirror, original: Function, src: Any, dst: Any, **folders: int | None) -> None:
    source = _entry(mirror, src, folders.get("src_dir_fd"))
    target = _entry(mirror, dst, folders.get("dst_dir_fd"))
    inside = [os.fsdecode(path).startswith(mirror.root) for path in (source, target)]
    if inside == [True, False]:  # no stand-in may leave the mirror
        raise OSError(errno.EXDEV, os.strerror(errno.EXDEV), src, None, dst)
    original(source, target)


def _link(mirror: Mirror, original: Function, src: Any, dst: Any, **kwargs: Any) -> None:
    follow = kwargs.get("follow_symlinks", True)
    source = _locate(mirror, src, "update", follow, kwargs.get("src_dir_fd"))
    original(source, _locate(mirror, dst, "name", False, kwargs.get("dst_dir_fd")), **kwargs)


def _listdir(mirror: Mirror, original: Function, path: Any = None) -> Any:
    folder = _path_of(path) if isinstance(path, int) else "." if path is None else path
    return _redirect(mirror, PathArgument(0, "path", "read"), original, folder)


def _scandir(mirror: Mirror, original: Function, path: Any = None) -> Any:
    path = "." if path is None else path
    prefix = "" if isinstance(path, int) else os.fspath(path)
    return listing.Listing(_listdir(mirror, original, path), prefix)


def _chdir(mirror: Mirror, original: Function, path: Any) -> None:
    folder = _path_of(path) if isinstance(path, int) else path
    _redirect(mirror, PathArgument(0, "path", "update"), original, folder)


def _as_seen(mirror: Mirror, original: Function, /, *args: Any, **kwargs: Any) -> str | bytes:
    seen = mirror.as_seen(os.fsdecode(stored := original(*args, **kwargs)))
    return os.fsencode(seen) if isinstance(stored, bytes) else seen


def _open_natively(
    mirror: Mirror, position: int, name: str, original: Function, /, *args: Any, **kwargs: Any
) -> Any:
    mode = get_argument(args, kwargs, position + 1, "mode") or "r"
    uses: dict[str, Use] = {"r": "read", "rb": "read", "w": "rewrite", "x": "name", "w-": "name"}
    argument = PathArgument(position, name, uses.get(mode, "update"))
    return _redirect(mirror, argument, original, *args, **kwargs)


def _connect(mirror: Mirror, original: Function, database: Any, *args: Any, **kwargs: Any) -> Any:
    name = os.fsdecode(database)
    address = urlsplit(name) if name.startswith("file:") else None
    path = unquote(address.path) if address else name
    if path in ("", ":memory:") or (address and "mode=memory" in address.query):
        return original(database, *args, **kwargs)
    stored = mirror.locate(path, "update")
    for suffix in ("-journal", "-wal", "-shm"):
        mirror.locate(stored + suffix, "update")
    return original(f"file:{quote(stored)}?{address.query}" if address else stored, *args, **kwargs)


def _find_modules(mirror: Mirror, hooks: list[Function], entry: str) -> Any:
    """Import from the real folder, so that `__file__` is as usual, unless the trial made it."""
    seen = mirror.as_seen(entry)
    folder = seen if posix.access(seen, os.F_OK) else mirror.locate(entry or ".", "read")
    if folder == entry or not os.path.isdir(folder):
        raise ImportError("left to the usual hooks")
    return hooks[-1](folder)
