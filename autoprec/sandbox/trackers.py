"""Turns experiment trackers off, even where the script asks for them by an argument."""

import os
from collections.abc import Callable
from functools import partial
from inspect import signature
from types import ModuleType
from typing import Any

from autoprec.sandbox.cell_plan import CellPlan
from autoprec.sandbox.replacing import replace
from autoprec.torch_compat.import_hooks import once_imported

_TRACKIO_REMOTES = ("space_id", "server_url", "dataset_id", "bucket_id", "webhook_url")
_FORCED_ARGUMENTS: dict[str, dict[str, Any]] = {
    "wandb:init": {"mode": "disabled"},
    "swanlab:init": {"mode": "disabled"},
    "neptune.metadata_containers.run:Run.__init__": {"mode": "debug"},
    "neptune_scale:Run.__init__": {"mode": "disabled"},
    "comet_ml._online:Experiment.__init__": {"disabled": True},
    "comet_ml:start": {"online": False, "mode": "create"},
    "trackio:init": dict.fromkeys(_TRACKIO_REMOTES),
}


def switches(plan: CellPlan) -> dict[str, str]:
    """A trial's variables. A tracker with no off switch logs to the trial's scratch."""
    return {
        "WANDB_MODE": "disabled",
        "SWANLAB_MODE": "disabled",
        "NEPTUNE_MODE": "debug",
        "COMET_AUTO_LOG_DISABLE": "1",
        "COMET_START_ONLINE": "0",
        "CLEARML_OFFLINE_MODE": "1",
        "DVCLIVE_TEST": "1",
        "DVC_STUDIO_OFFLINE": "1",
        "TRACKIO_DIR": f"{plan.trial}/trackio",
        "MLFLOW_TRACKING_URI": _mlflow_store(plan),
        "MLFLOW_ALLOW_FILE_STORE": "true",
        "MLFLOW_DISABLE_TELEMETRY": "true",
    }


def install(plan: CellPlan) -> None:
    for target, forced in _FORCED_ARGUMENTS.items():
        replace(target, partial(_force, forced))
    # A script may have set these trackers' variables itself before importing them.
    once_imported("clearml", lambda clearml: clearml.Task.set_offline(True))
    once_imported("trackio", _forget_trackio_remotes)
    replace("wandb:login", lambda *_, **__: True)
    for package, store in (("_tracking_service", "tracking"), ("_model_registry", "registry")):
        target = f"mlflow.tracking.{package}.utils:_resolve_{store}_uri"
        replace(target, lambda *_, **__: _mlflow_store(plan))
    for name in ("MLFLOW_RUN_ID", "MLFLOW_EXPERIMENT_ID"):  # they name what that store lacks
        os.environ.pop(name, None)


def _mlflow_store(plan: CellPlan) -> str:
    return f"file://{plan.trial}/mlflow"


def _forget_trackio_remotes(_: ModuleType) -> None:
    for name in _TRACKIO_REMOTES:
        os.environ.pop(f"TRACKIO_{name.upper()}", None)


def _force(
    forced: dict[str, Any], original: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    known = signature(original)
    call = known.bind_partial(*args, **kwargs)
    call.arguments.update({name: forced[name] for name in forced if name in known.parameters})
    return original(*call.args, **call.kwargs)
