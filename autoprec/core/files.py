"""Writing files whole or not at all, and naming them portably."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from autoprec.core.errors import AutoprecError


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn a full disk or a read-only folder into an error that names the file."""
    try:
        yield
    except OSError as error:
        raise AutoprecError(f"cannot write {shown(path)}: {error.strerror or error}") from None


def write_atomically(path: Path, text: str | bytes) -> None:
    with drafted(path, text):
        pass


@contextmanager
def drafted(path: Path, text: str | bytes) -> Iterator[None]:
    """Put the text on disk now, and under its name only if the block succeeds."""
    content = text.encode() if isinstance(text, str) else text
    with writing(path):
        is_stream = path.exists() and not (path.is_file() or path.is_dir())
    if is_stream:  # such as a pipe, which must not be replaced by a file
        yield
        with writing(path):
            path.write_bytes(content)
        return
    real = Path(os.path.realpath(path))  # a link keeps pointing at the file
    draft = real.parent / f".{real.name}.{secrets.token_hex(4)}.tmp"
    try:
        with writing(path):
            real.parent.mkdir(parents=True, exist_ok=True)
            with draft.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
        yield
        with writing(path):
            draft.replace(real)
    finally:
        with suppress(OSError):
            draft.unlink()


def remove_drafts(folder: Path) -> None:
    """Those that a killed process left."""
    for draft in folder.glob(f".*.{'[0-9a-f]' * 8}.tmp"):
        draft.unlink(missing_ok=True)


def relative(path: Path, folder: Path) -> str:
    """`path` as a file in `folder` should spell it, on any system."""
    try:
        return Path(os.path.relpath(path.resolve(), folder.resolve())).as_posix()
    except ValueError:
        raise AutoprecError(f"{folder} must be on the same drive as {path}") from None


def located(spelling: str, folder: Path) -> Path:
    """The path that a file in `folder` spelt, with either kind of separator."""
    return (folder / Path(spelling.strip().replace("\\", "/")).expanduser()).resolve()


def shown(path: Path | str) -> str:
    """A path for a message: relative when it is under the working folder."""
    path = Path(path)
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)
