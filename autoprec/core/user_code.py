"""Calling the user's code, and pointing at their line when it fails."""

import inspect
import io
import linecache
import logging
import re
import sys
import sysconfig
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from functools import cache
from pathlib import Path
from types import FrameType
from typing import Any, Literal

from autoprec.core.errors import AutoprecError
from autoprec.core.files import shown
from autoprec.core.secrets import redacted
from autoprec.core.wording import encodable

_PACKAGE = Path(__file__).parents[1]
_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib"))
_INSTALL_FOLDERS = ("site-packages", "dist-packages")
# Code that reaches a worker by value, as a notebook's does. Newer cloudpickle drops the name.
_WITHOUT_A_FILE = re.compile(
    r"<dynamic-code>|<timed e\w+>|<ipython-input-.*"
    r"|.*[/\\](ipykernel_\d+[/\\]|ipython-input-)\d+\.py"
)
_QUOTED_FRAME = re.compile(r'^  File "(.+)", line (\d+), in (.+)$', re.MULTILINE)


class UserCodeError(AutoprecError):
    """The user's code raised an exception, which is this one's `__cause__`."""


@cache
def origin_of(filename: str) -> Literal["user", "library", "machinery"]:
    """Whose code a file is. Machinery is Python, torch and autoprec: never the line to show."""
    path = Path(filename)
    if filename.startswith("<"):
        return "user" if _WITHOUT_A_FILE.fullmatch(filename) else "machinery"
    if path.is_relative_to(_PACKAGE):
        return "machinery"
    if installed := _installed_part(path):
        return "machinery" if installed.parts[0] == "torch" else "library"
    return "machinery" if path.is_relative_to(_STANDARD_LIBRARY) else "user"


@cache
def is_user_file(filename: str) -> bool:
    return origin_of(filename) == "user"


def origin_of_function(function: Any) -> Literal["user", "library", "machinery"]:
    """Also of a partial, a method or a callable object. A built-in counts as the user's."""
    function = getattr(function, "func", function)
    code = getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)
    return origin_of(code.co_filename) if code else "user"


def _installed_part(path: Path) -> Path | None:
    return next((path.relative_to(p) for p in path.parents if p.name in _INSTALL_FOLDERS), None)


@cache
def source_line(filename: str, line: int) -> str:
    if _WITHOUT_A_FILE.fullmatch(filename):
        return f"<your code>:{line}"
    return encodable(f"{_installed_part(Path(filename)) or shown(filename)}:{line}")


def calling_line() -> str | None:
    """The innermost line on the stack that is the user's or a library's."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and origin_of(frame.f_code.co_filename) == "machinery":
        frame = frame.f_back
    return None if frame is None else source_line(frame.f_code.co_filename, frame.f_lineno)


def definition_of(function: Any) -> str:
    """`file:line: ` for a function, to start a message with."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    if code is None or not is_user_file(code.co_filename):
        return ""
    return f"{source_line(code.co_filename, code.co_firstlineno)}: "


def innermost_frame(error: BaseException, *origins: str) -> tuple[str, int] | None:
    frames = reversed(_frames(error))
    return next((frame[:2] for frame in frames if origin_of(frame[0]) in origins), None)


def _frames(error: BaseException) -> list[tuple[str, int, str]]:
    """File, line and function, the outermost first."""
    walked = traceback.walk_tb(error.__traceback__)
    frames = [(frame.f_code.co_filename, line, frame.f_code.co_name) for frame, line in walked]
    quoted = _QUOTED_FRAME.findall(_traceback_in_worker(error))
    return frames + [(filename, int(line), function) for filename, line, function in quoted]


def _traceback_in_worker(error: BaseException) -> str:
    """A DataLoader raises its worker's exception anew, with the traceback as the message."""
    return str(error).partition("\nOriginal Traceback")[2]


def one_line(error: BaseException) -> str:
    text = str(error)
    if quoted := _traceback_in_worker(error):
        message = re.search(r"^\S*?: (.*)", quoted.rpartition('  File "')[2], re.M | re.S)
        text = message[1] if message else ""
    text = redacted(encodable(" ".join(text.split()[:400])))
    return f"{type(error).__name__}: {text:.400}" if text else type(error).__name__


def is_out_of_memory(error: BaseException | None) -> bool:
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        return True
    phrases = ("out of memory", "can't allocate memory", "not enough memory", "_alloc_failed")
    return isinstance(error, RuntimeError) and any(p in str(error).lower() for p in phrases)


def is_device_error(error: BaseException) -> bool:
    """After one of these, the process can no longer use its GPU."""
    return type(error).__name__ == "AcceleratorError" or "CUDA error" in str(error)


@contextmanager
def quietly() -> Iterator[None]:
    """Without progress bars and logged warnings, for a call that has shown them once already."""
    level = logging.root.manager.disable
    logging.disable(max(level, logging.WARNING))
    try:
        with redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(level)


@contextmanager
def calling(what: str, function: Any = None) -> Iterator[None]:
    """Turn an exception from the user's code into an error that names it and their line."""
    try:
        yield
    except AutoprecError:
        raise
    except (Exception, SystemExit) as error:
        frame = innermost_frame(error, "user")
        if not (frame or definition_of(function)):
            frame = innermost_frame(error, "library")
        problem = f"raised {one_line(error)}"
        if isinstance(error, SystemExit):
            problem = f"called sys.exit({error.code!r})"
        elif (
            isinstance(error, SyntaxError) and error.lineno and is_user_file(error.filename or "<>")
        ):
            frame, problem = (str(error.filename), error.lineno), f"hit a syntax error: {error.msg}"
        place = f"{source_line(*frame)}: " if frame else definition_of(function)
        code = linecache.getline(*frame).strip() if frame else ""
        if frame and not code:  # as in a notebook, whose cells a worker cannot read
            code = next((f"in {at[2]}()" for at in _frames(error) if at[:2] == frame), "")
        message = f"{place}{what} {problem}" + (f"\n    {code}" if code else "")
        raise UserCodeError(redacted(message)) from error
