"""The file in which a run keeps its healed recipe, beside it and never in the baseline."""

from pathlib import Path

from autoprec.core.files import write_atomically
from autoprec.jobs.baseline import as_yaml
from autoprec.jobs.script import Script
from autoprec.recipes.modes import Mode
from autoprec.recipes.recipe import Recipe

FAULTS = "autoprec-faults"
_HEADER = "# Written by `autoprec run`: its recipe with the repairs. The next run starts from it.\n"


def repairs_path(script: Script, mode: Mode) -> Path:
    """The same whatever the script's arguments are, since a resumed run has others."""
    return Path(script.folder, FAULTS, f"{script.name}-{mode}.yaml")


def save_repairs(recipe: Recipe, path: Path) -> None:
    write_atomically(path, _HEADER + as_yaml(recipe.to_dict()))
