"""A precision auto-tuner and regression harness for PyTorch training."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from autoprec.core.version import __version__

if TYPE_CHECKING:
    from autoprec.api import check, diagnose, estimate, probe, tune
    from autoprec.core.errors import AutoprecError
    from autoprec.frontends.own_loop import apply
    from autoprec.frontends.script.enabled import enable
    from autoprec.jobs.baseline import load_recipe
    from autoprec.jobs.workload import Workload
    from autoprec.recipes.recipe import Recipe
    from autoprec.step.guard import Guard, GuardWarning

__all__ = [
    "AutoprecError",
    "Guard",
    "GuardWarning",
    "Recipe",
    "Workload",
    "__version__",
    "apply",
    "check",
    "diagnose",
    "enable",
    "estimate",
    "load_recipe",
    "probe",
    "tune",
]

# Resolved on first use, so that `--help` and the pytest plugin never wait for torch.
_HOMES = {
    "AutoprecError": "core.errors",
    "Guard": "step.guard",
    "GuardWarning": "step.guard",
    "Recipe": "recipes.recipe",
    "Workload": "jobs.workload",
    "apply": "frontends.own_loop",
    "check": "api",
    "diagnose": "api",
    "enable": "frontends.script.enabled",
    "estimate": "api",
    "load_recipe": "jobs.baseline",
    "probe": "api",
    "tune": "api",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'autoprec' has no attribute {name!r}")
    return getattr(import_module(f"autoprec.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
