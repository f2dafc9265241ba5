"""Starting another program under the mirror. It starts inside, so its relative paths stay there."""

import errno
import os
import posix
import re
import shutil
import traceback
from contextlib import suppress
from functools import partial
from pathlib import Path, PurePath
from typing import Any

from autoprec.sandbox.cell_plan import is_within
from autoprec.sandbox.denials import Caller
from autoprec.sandbox.mirror import Mirror
from autoprec.sandbox.replacing import get_argument, replace, with_argument
from autoprec.torch_compat import targets
from autoprec.torch_compat.patching import Function

# These start compilers, or ask about the machine.
_TRUSTED = (targets.INDUCTOR, "triton", "platform", "ctypes")


def install(mirror: Mirror) -> None:
    replace("subprocess:Popen.__init__", partial(_popen, mirror))
    if mirror.plan.mechanism == "python":
        replace("os:system", partial(_if_trusted, mirror, "a shell"))


def is_python(program: str, folder: str) -> bool:
    """Python itself, or a script of it such as torchrun."""
    if PurePath(program).name.startswith("python"):
        return True
    with suppress(OSError):
        found = shutil.which(Path(folder, program) if os.sep in program else program)
        with Path(found or "").open("rb") as file:
            return re.match(rb"#!.*python", file.readline(512)) is not None
    return False


def placed(mirror: Mirror, words: list[str], folder: str, real: bool) -> tuple[list[str], str]:
    """The words and the folder to start a program with: the `real` folder, or else its mirror."""
    if real:
        return _in_real_folder(mirror, words, folder)
    arguments = (
        mirror.locate(word, "name", follow=False) if is_within(word, mirror.plan.folder) else word
        for word in words[1:]
    )
    return [words[0], *arguments], mirror.locate(folder, "update")


def _in_real_folder(mirror: Mirror, words: list[str], folder: str) -> tuple[list[str], str]:
    """For Python, which redirects itself, and takes `__file__` from the folder that it is in."""
    stored = mirror.locate(folder, "update")
    real = mirror.as_seen(stored)

    def located(word: str) -> str:
        found = mirror.locate(str(PurePath(real, word)), "read") if word.endswith(".py") else ""
        return found if is_within(found, mirror.root) and posix.access(found, os.F_OK) else word

    return list(map(located, words)), real if posix.access(real, os.F_OK) else stored


def _popen(mirror: Mirror, original: Function, /, *args: Any, **kwargs: Any) -> None:
    command = get_argument(args, kwargs, 1, "args")
    single = isinstance(command, str | bytes | os.PathLike)
    words = [os.fsdecode(word) for word in ([command] if single else command)]
    folder = os.fsdecode(get_argument(args, kwargs, 10, "cwd") or ".")
    program = "a shell" if get_argument(args, kwargs, 9, "shell") else PurePath(words[0]).name
    if mirror.plan.mechanism == "python" and not program.startswith("python"):
        original = partial(_if_trusted, mirror, program, original)
    # git would see each file as a link.
    words, folder = placed(mirror, words, folder, program.startswith("python") or program == "git")
    args, kwargs = with_argument(args, kwargs, 1, "args", words)
    args, kwargs = with_argument(args, kwargs, 10, "cwd", folder)
    original(*args, **kwargs)
    args[0].args = command


def _if_trusted(mirror: Mirror, program: str, start: Function, /, *args: Any, **kwargs: Any) -> Any:
    callers = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
    if not any(name.startswith(_TRUSTED) for name in callers):
        reason = f"{program} was not started, since the python sandbox cannot contain it."
        Caller(mirror.plan, None).deny(reason)
        raise PermissionError(errno.EACCES, f"autoprec: {reason}")
    return start(*args, **kwargs)
