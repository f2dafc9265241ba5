"""Python runs this at start-up in every process of a script, since its folder is on PYTHONPATH."""

import os
import sys
import traceback
from importlib.machinery import PathFinder
from importlib.util import module_from_spec
from pathlib import Path


def _load(name: str, folders: list[str]) -> None:
    if (spec := PathFinder.find_spec(name, folders)) and spec.loader:
        sys.modules[name] = module = module_from_spec(spec)
        spec.loader.exec_module(module)


_here = Path(__file__).parent
sys.path[:] = [folder for folder in sys.path if Path(folder) != _here]
try:
    _load("autoprec", [str(_here.parents[3])])  # this very copy, whichever Python is running
    from autoprec.frontends.script.attach import enter

    enter()
except BaseException:  # Python would go on, and the script would run unprotected
    traceback.print_exc()
    os._exit(2)
_load("sitecustomize", sys.path)  # the one that this one hides
