"""Importing a model file as `python model.py` would, except for its `__main__` block."""

import sys
from difflib import get_close_matches
from pathlib import Path
from types import ModuleType

from autoprec.core.errors import AutoprecError
from autoprec.core.files import shown
from autoprec.workload.definition import FUNCTIONS, REQUIRED, Workload
from autoprec.workload.user_code import calling, definition_of

_MISSPELLING_SIMILARITY = 0.85


def import_workload(path: Path) -> Workload:
    """Changes `sys.path` and `sys.argv`, so it belongs in a worker process."""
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


def _refuse_misspelling(wanted: str, module: ModuleType) -> None:
    """Ignoring `build_optimiser` would give a verdict on an optimizer that the user never runs."""
    own = {
        name.lower(): value
        for name, value in vars(module).items()
        if getattr(value, "__globals__", None) is vars(module)
        and name not in FUNCTIONS
        and not name.startswith("_")
    }
    for name in get_close_matches(wanted, list(own), n=1, cutoff=_MISSPELLING_SIMILARITY):
        found = own[name].__name__
        raise AutoprecError(
            f"{definition_of(own[name])}found {found}() but no {wanted}(); rename it to "
            f"{wanted}, or to _{found} if it is something else"
        )
