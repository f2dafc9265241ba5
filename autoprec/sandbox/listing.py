"""What `os.scandir` gives under the mirror: entries with the script's paths, and no stand-ins."""

# No pathlib: a path may be bytes, and its trailing slash matters.
# ruff: noqa: PTH112, PTH113, PTH114, PTH116, PTH118

import os
from contextlib import closing
from typing import Any


class Entry:
    """Like `os.DirEntry`. A link may be a stand-in, so the redirected functions judge it."""

    def __init__(self, stored: os.DirEntry[Any], prefix: Any) -> None:
        self._stored = stored
        self.name = stored.name
        self.path = os.path.join(prefix, stored.name)

    def __fspath__(self) -> Any:
        return self.path

    def is_symlink(self) -> bool:
        return self._stored.is_symlink() and os.path.islink(self._stored.path)

    def is_junction(self) -> bool:
        return False

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        if not self._stored.is_symlink():
            return self._stored.is_dir()
        return (follow_symlinks or not self.is_symlink()) and os.path.isdir(self._stored.path)

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        if not self._stored.is_symlink():
            return self._stored.is_file()
        return (follow_symlinks or not self.is_symlink()) and os.path.isfile(self._stored.path)

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self._stored.path, follow_symlinks=follow_symlinks)

    def inode(self) -> int:
        return self.stat(follow_symlinks=False).st_ino


class Listing(closing[Any]):
    def __init__(self, stored: Any, prefix: Any) -> None:
        super().__init__(self)
        self._stored, self._prefix, self.close = stored, prefix, stored.close

    def __iter__(self) -> "Listing":
        return self

    def __next__(self) -> Entry:
        return Entry(next(self._stored), self._prefix)
