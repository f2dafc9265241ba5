"""Importing a model file as `python model.py` would, or receiving a notebook's workload."""

import inspect
import pickle
import sys
from difflib import get_close_matches
from pathlib import Path
from types import ModuleType

from autoprec.core.errors import AutoprecError
from autoprec.core.files import shown
from autoprec.core.user_code import calling, definition_of
from autoprec.jobs.workload import FUNCTIONS, MISSPELLING_SIMILARITY, REQUIRED, Workload


def import_workload(path: Path) -> Workload:
    """Its `__main__` block does not run. Changes `sys.path` and `sys.argv`: for a worker."""
    taken = path.stem in sys.modules or not path.stem.isidentifier()
    module = ModuleType("autoprec_model_file" if taken else path.stem)
    module.__file__ = str(path)
    sys.modules[module.__name__] = module  # dataclasses and pickle look it up there
    sys.path.insert(0, str(path.parent))
    sys.argv = [str(path)]
    with calling(f"importing {path.name}"):
        exec(compile(path.read_bytes(), str(path), "exec", dont_inherit=True), vars(module))

    functions = {name: getattr(module, name, None) for name in FUNCTIONS}
    if isinstance(functions["evaluate"], ModuleType):  # Hugging Face's library of that name
        functions["evaluate"] = None
    for name in (name for name, function in functions.items() if function is None):
        _refuse_misspelling(name, module)
        if name in REQUIRED:
            raise AutoprecError(f"{shown(path)} does not define {name}()")
    try:
        return Workload(name=path.stem, **functions)  # type: ignore[arg-type]
    except AutoprecError as error:
        raise AutoprecError(f"{shown(path)}: {error}") from None


def unpickle_workload(pickled: bytes) -> Workload:
    """Changes `__main__`, so it belongs in a worker process."""
    with calling("loading the workload in a worker"):
        workload: Workload = pickle.loads(pickled)
    # A DataLoader's workers send batches by pickle, which looks for a cell's class in `__main__`.
    for function in (getattr(workload, name) for name in FUNCTIONS):
        for name, value in getattr(function, "__globals__", {}).items():
            if isinstance(value, type) and value.__module__ == "__main__":
                vars(sys.modules["__main__"]).setdefault(name, value)
    return workload


def _refuse_misspelling(wanted: str, module: ModuleType) -> None:
    """Ignoring `build_optimiser` would give a verdict on an optimizer that the user never runs."""
    own = {
        name.lower(): name
        for name, value in vars(module).items()
        if callable(value)
        and not isinstance(value, type)
        and getattr(inspect.unwrap(value), "__globals__", None) is vars(module)
        and name not in FUNCTIONS
        and not name.startswith("_")
    }
    for name in get_close_matches(wanted, list(own), n=1, cutoff=MISSPELLING_SIMILARITY):
        found = own[name]
        raise AutoprecError(
            f"{definition_of(getattr(module, found))}found {found}() but no {wanted}(); "
            f"rename it to {wanted}, or to _{found} if it is something else"
        )
