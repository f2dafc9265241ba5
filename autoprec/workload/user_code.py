"""Calling the user's code, and pointing at their line when it fails."""

import linecache
import sysconfig
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, Literal

from autoprec.core.errors import AutoprecError
from autoprec.core.files import shown

_PACKAGE = Path(__file__).parents[1]
_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib"))
_INSTALL_FOLDERS = ("site-packages", "dist-packages")


class UserCodeError(AutoprecError):
    """The user's code raised an exception, which is this one's `__cause__`."""


@cache
def origin_of(filename: str) -> Literal["user", "library", "machinery"]:
    """Whose code a file is. Machinery is Python, torch and autoprec: never the line to show."""
    path = Path(filename)
    if filename.startswith("<"):
        return "user" if filename.startswith("<ipython") else "machinery"
    if path.is_relative_to(_PACKAGE):
        return "machinery"
    if installed := _installed_part(path):
        return "machinery" if installed.parts[0] == "torch" else "library"
    return "machinery" if path.is_relative_to(_STANDARD_LIBRARY) else "user"


def is_user_file(filename: str) -> bool:
    return origin_of(filename) == "user"


def _installed_part(path: Path) -> Path | None:
    return next((path.relative_to(p) for p in path.parents if p.name in _INSTALL_FOLDERS), None)


@cache
def source_line(filename: str, line: int) -> str:
    return f"{_installed_part(Path(filename)) or shown(filename)}:{line}"


def definition_of(function: Any) -> str:
    """`file:line: ` for a function, to start a message with."""
    code = getattr(function, "__code__", None)
    if code is None or not is_user_file(code.co_filename):
        return ""
    return f"{source_line(code.co_filename, code.co_firstlineno)}: "


def innermost_frame(error: BaseException, *origins: str) -> tuple[str, int] | None:
    frames = [(f.f_code.co_filename, line) for f, line in traceback.walk_tb(error.__traceback__)]
    return next((frame for frame in reversed(frames) if origin_of(frame[0]) in origins), None)


def one_line(error: BaseException) -> str:
    text = " ".join(str(error).split())
    return f"{type(error).__name__}: {text:.400}" if text else type(error).__name__


def is_out_of_memory(error: BaseException | None) -> bool:
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        return True
    phrases = ("out of memory", "can't allocate memory", "not enough memory", "_alloc_failed")
    return isinstance(error, RuntimeError) and any(p in str(error).lower() for p in phrases)


@contextmanager
def calling(what: str, function: Any = None) -> Iterator[None]:
    """Turn an exception from the user's code into an error that names it and their line."""
    try:
        yield
    except AutoprecError:
        raise
    except (Exception, SystemExit) as error:
        frame = innermost_frame(error, "user") or innermost_frame(error, "library")
        problem = f"raised {one_line(error)}"
        if isinstance(error, SystemExit):
            problem = f"called sys.exit({error.code!r})"
        elif isinstance(error, SyntaxError) and error.filename and error.lineno:
            frame, problem = (error.filename, error.lineno), f"hit a syntax error: {error.msg}"
        place = f"{source_line(*frame)}: " if frame else definition_of(function)
        code = linecache.getline(*frame).strip() if frame else ""
        message = f"{place}{what} {problem}" + (f"\n    {code}" if code else "")
        raise UserCodeError(message) from error
