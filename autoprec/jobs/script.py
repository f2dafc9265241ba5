"""A training script: the command that starts it, and the folder that it is started in."""

import os
import re
import shlex
import shutil
import sys
from collections.abc import Sequence
from itertools import pairwise, takewhile
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from autoprec.core import secrets
from autoprec.core.errors import AutoprecError
from autoprec.core.files import located, relative, shown
from autoprec.core.records import Record
from autoprec.jobs import notebook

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
        words = [
            part
            for before, word in pairwise(("", *self.command))
            for part in (word.split() if before in ("-c", "-lc") else [word])  # a shell's line
        ]
        for before, word in pairwise(("", *words)):
            is_module = before in ("-m", "--module") and not word.startswith(_LAUNCHER_MODULES)
            if is_module or (word.endswith(".py") and not word.startswith("-")):
                return word
        return next((word for word in words if word.endswith(".sh")), self.command[0])

    @property
    def is_notebook(self) -> bool:
        return self.command[0].endswith(notebook.SUFFIX)

    @property
    def launch(self) -> tuple[str, ...]:
        """The words that start it."""
        runner = sys.executable, "-m", "autoprec.frontends.script.run_cells"
        return (*runner, *self.command) if self.is_notebook else self.command

    @property
    def name(self) -> str:
        """For its folder under `reports/`."""
        return re.sub(r"\.(py|sh|ipynb)$", "", Path(self.entry).name).rpartition(".")[2]

    def relative_to(self, folder: Path) -> "Script":
        return self.replace(folder=relative(Path(self.folder), folder))

    def located_from(self, folder: Path) -> "Script":
        return self.replace(folder=str(located(self.folder, folder)))

    def require_runnable(self) -> None:
        program, *arguments = self.command
        if not Path(self.folder).is_dir():
            raise AutoprecError(f"the script's folder, {shown(self.folder)}, does not exist")
        if self.is_notebook:
            if arguments:
                raise AutoprecError(f"a notebook takes no arguments, but {program} was given some")
            notebook.code_cells(Path(self.folder, program))
            return
        found = shutil.which(Path(self.folder, program) if os.sep in program else program)
        if found is None:
            advice = f"; start it as `python {self}`" if program.endswith(".py") else ""
            if program.endswith(".sh"):
                advice = f"; start it as `bash {self}`"
            elif not arguments and " " in program:
                advice = "; give its words without quotes around them all"
            elif "=" in program:
                advice = "; put `env` before the variables, or set them before `autoprec`"
            program = self.hidden().command[0]
            raise AutoprecError(f"the command '{program}' was not found, or cannot be run{advice}")
        if program.rpartition(os.sep)[2].startswith("python"):
            switches = takewhile(lambda word: word.startswith("-") and word != "-m", arguments)
            if deaf := next((s for s in switches if re.fullmatch(r"-[A-Za-z]*[EIS]\w*", s)), None):
                raise AutoprecError(f"`python {deaf}` would keep autoprec out; leave {deaf} out")


def program_of(source: Path | Script | None) -> Path | None:
    """The file that a baseline belongs to, whatever arguments a script is given."""
    path = Path(source.folder, source.entry) if isinstance(source, Script) else source
    return path and path.resolve()
