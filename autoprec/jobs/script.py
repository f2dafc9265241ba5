"""A training script: the command that starts it, and the folder that it is started in."""

import os
import re
import shlex
import shutil
from collections.abc import Sequence
from itertools import pairwise, takewhile
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from autoprec.core import secrets
from autoprec.core.errors import AutoprecError
from autoprec.core.files import located, relative, shown
from autoprec.core.records import Record
from autoprec.hardware.devices import Hardware
from autoprec.recipes.calls import Call
from autoprec.recipes.recipe import Recipe

_PYTHON = re.compile(r"python[\d.]*t?(\.exe)?", re.IGNORECASE)
_LAUNCHERS = ("torchrun", "accelerate")
_LAUNCHER_MODULES = ("torch.distributed", "accelerate")


def _words(value: Any) -> Any:
    if isinstance(value, list) and None in value:
        raise ValueError("a word such as none or null reads as no value; put it in quotes")
    return shlex.split(value) if isinstance(value, str) else value


Command = Annotated[tuple[str, ...], BeforeValidator(_words), Field(min_length=1)]


class Script(Record):
    command: Command
    folder: str = "."
    """Absolute at run time. In a file, relative to that file."""

    @classmethod
    def here(cls, words: Sequence[str | os.PathLike[str]]) -> "Script":
        if not words or not all(isinstance(word, str | os.PathLike) for word in words):
            raise AutoprecError("a command is a list of words, such as ['python', 'train.py']")
        return cls(command=tuple(map(os.fspath, words)), folder=str(Path.cwd()))

    def __str__(self) -> str:
        return shlex.join(self.hidden().command)

    def hidden(self) -> "Script":
        """To store or to print: with a variable in place of each secret."""
        return self.replace(command=secrets.hidden(self.command)[0])

    def revealed(self) -> "Script":
        return self.replace(command=secrets.revealed(self.command))

    @property
    def entry(self) -> str:
        """The file, module or program that trains, whatever launches it."""
        for before, word in pairwise(("", *self.command)):
            is_module = before in ("-m", "--module") and not word.startswith(_LAUNCHER_MODULES)
            if is_module or (word.endswith(".py") and not word.startswith("-")):
                return word
        return self.command[0]

    @property
    def name(self) -> str:
        """For its folder under `reports/`."""
        return Path(self.entry).name.removesuffix(".py").rpartition(".")[2]

    def relative_to(self, folder: Path) -> "Script":
        return self.replace(folder=relative(Path(self.folder), folder))

    def located_from(self, folder: Path) -> "Script":
        return self.replace(folder=str(located(self.folder, folder)))

    def require_python(self) -> None:
        """autoprec gets into the command through Python's start-up, so it must have one."""
        program, *arguments = self.command
        if not Path(self.folder).is_dir():
            raise AutoprecError(f"the script's folder, {shown(self.folder)}, does not exist")
        found = shutil.which(Path(self.folder, program) if os.sep in program else program)
        if found is None:
            advice = f"; start it as `python {self}`" if program.endswith(".py") else ""
            if not arguments and " " in program:
                advice = "; give its words without quotes around them all"
            elif "=" in program:
                advice = "; set variables before `autoprec`, and the script inherits them"
            program = self.hidden().command[0]
            raise AutoprecError(f"the command '{program}' was not found, or cannot be run{advice}")
        if _PYTHON.fullmatch(Path(found).name):
            switches = takewhile(lambda word: word.startswith("-") and word != "-m", arguments)
            if deaf := next((s for s in switches if re.fullmatch(r"-[A-Za-z]*[EIS]\w*", s)), None):
                raise AutoprecError(f"`python {deaf}` would keep autoprec out; leave {deaf} out")
        elif Path(found).stem not in _LAUNCHERS and not _has_python_shebang(Path(found)):
            raise AutoprecError(
                f"'{program}' is not Python. Give the command that it ends up running, which "
                "starts with python, torchrun or accelerate launch"
            )


def program_of(source: Path | Script | None) -> Path | None:
    """The file that a baseline belongs to, whatever arguments a script is given."""
    path = Path(source.folder, source.entry) if isinstance(source, Script) else source
    return path and path.resolve()


def _has_python_shebang(path: Path) -> bool:
    with path.open("rb") as file:
        return re.match(rb"#!.*python[\d.]*\s*$", file.readline(512)) is not None


class RunSettings(Record):
    """What `autoprec run` tells the script's processes."""

    script: Script
    recipe: Recipe
    hardware: Hardware
    guard: bool
    calls: tuple[Call, ...] | None
    trial_steps: int
