"""Runs a notebook's cells from top to bottom, as one script. The notebook's file is not changed."""

import linecache
import os
import sys
from pathlib import Path
from typing import Any

from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

from autoprec.jobs.notebook import code_cells


class _Shell(InteractiveShell):
    def enable_gui(self, gui: str | None = None) -> None:
        """So that `%matplotlib inline` is harmless."""


def main(path: Path) -> None:
    os.chdir(path.parent)
    sys.path[0], sys.argv[:] = str(path.parent), [str(path)]
    os.environ.setdefault("MPLBACKEND", "agg")  # or `show()` might wait for a window to close
    shell: Any = _Shell.instance(config=Config(HistoryManager={"enabled": False}))
    for number, cell in enumerate(code_cells(path), 1):
        # Not `run_cell`, which gives a cell no lasting name, and goes on after an exception.
        name, code = f"{path} cell {number}", shell.transform_cell(cell)
        linecache.cache[name] = len(code), None, code.splitlines(keepends=True), name
        with shell.builtin_trap:
            exec(compile(code, name, "exec"), shell.user_ns)


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
