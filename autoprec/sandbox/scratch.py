"""The folder that holds everything that the trials of one command write."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from autoprec.core.errors import AutoprecError
from autoprec.sandbox.keeper import Keeper, remove

_PREFIX = "autoprec-"
_IN_USE = "trials.lock"
_LONGEST_BASE = 40  # the path of a Unix socket below it must fit in about 100 bytes


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """Makes the folder, and removes it however this process ends."""
    base = _base()
    _sweep(base)
    folder = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=base))
    with ExitStack() as stack:
        stack.callback(Keeper(folder).close)
        # The lock gets its name only once held, so that no sweep takes a new folder for stale.
        stack.enter_context(FileLock(folder / "new.lock"))
        (folder / "new.lock").rename(folder / _IN_USE)
        yield folder


def _base() -> Path:
    # /var/tmp comes before /tmp, which is often held in memory.
    names = filter(None, (os.environ.get("TMPDIR"), "/var/tmp", "/tmp"))
    paths = [Path(name).resolve() for name in names if os.access(name, os.W_OK | os.X_OK)]
    usable = [path for path in paths if len(os.fsencode(path)) <= _LONGEST_BASE]
    if not usable:
        raise AutoprecError(
            f"no folder for the trials' files: set TMPDIR to a writable folder whose path has "
            f"at most {_LONGEST_BASE} characters"
        )
    return min(usable, key=lambda path: path.is_relative_to(Path.cwd()))


def _sweep(base: Path) -> None:
    """Remove what a power cut left, or a kill that took the keeper too."""
    for lock in base.glob(f"{_PREFIX}*/{_IN_USE}"):
        with suppress(OSError):  # includes the lock's timeout
            if lock.parent.lstat().st_uid == os.geteuid():
                with FileLock(lock, timeout=0):
                    remove(lock.parent)
