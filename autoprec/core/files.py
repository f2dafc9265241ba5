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


def write_atomically(path: Path, text: str) -> None:
    draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}.tmp")
    with writing(path):
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with draft.open("w", encoding="utf-8", newline="\n") as file:
                file.write(text)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
        finally:
            with suppress(OSError):
                draft.unlink()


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
