"""Starting from a checkpoint, without running any code in it."""

import pickle
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from autoprec.core.errors import AutoprecError
from autoprec.core.files import shown

_MODEL_KEYS = ("model", "state_dict", "model_state_dict", "model_state", "net")
_OPTIMIZER_KEYS = ("optimizer", "optimizer_state_dict", "optimizer_states", "optim", "opt")
_SCHEDULER_KEYS = ("scheduler", "scheduler_state_dict", "lr_scheduler", "lr_schedulers")
_WRAPPER_PREFIXES = ("module.", "_orig_mod.")


def read_tensors(path: Path) -> dict[str, Any]:
    try:
        if path.suffix.lower() == ".safetensors":
            return dict(load_file(path))
        content = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise AutoprecError(
            f"{shown(path)} does not load with weights_only=True: it is damaged, or holds objects "
            "other than tensors and plain values. Save a state_dict instead"
        ) from None
    except Exception as error:  # each format has its own errors for a damaged file
        raise AutoprecError(f"cannot read {shown(path)}: {error}") from None
    if not isinstance(content, Mapping):
        raise AutoprecError(f"{shown(path)} holds a {type(content).__name__}, not a state_dict")
    return dict(content)


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    weights: dict[str, Any]
    optimizer: dict[str, Any] | None = None
    scheduler: dict[str, Any] | None = None

    @classmethod
    def read(cls, path: Path) -> "Checkpoint":
        content = read_tensors(path)
        weights = _part(content, _MODEL_KEYS)
        if weights is not None:
            return cls(
                path, weights, _part(content, _OPTIMIZER_KEYS), _part(content, _SCHEDULER_KEYS)
            )
        if not any(isinstance(value, Tensor) for value in content.values()):
            raise AutoprecError(
                f"{shown(path)} has no weights under any of {', '.join(_MODEL_KEYS)}; "
                f"its keys are {', '.join(map(str, content))}"
            )
        return cls(path, content)

    def load_weights(self, model: nn.Module) -> None:
        own, weights = model.state_dict(keep_vars=True), self.weights
        for prefix in _WRAPPER_PREFIXES * 2:
            if own.keys().isdisjoint(weights):
                weights = {key.removeprefix(prefix): value for key, value in weights.items()}
        # safetensors stores a tied weight under one of its names only.
        loaded = {id(own[key]) for key in weights if key in own}
        missing = [key for key, tensor in own.items() if id(tensor) not in loaded]
        unexpected = [key for key in weights if key not in own]
        if missing or unexpected:
            problems = [
                f"{len(keys)} {label} (first: {keys[0]})"
                for label, keys in [("missing", missing), ("unexpected", unexpected)]
                if keys
            ]
            raise self._mismatch("model", " and ".join(problems))
        try:
            model.load_state_dict(weights, strict=False)
        except RuntimeError as error:
            raise self._mismatch("model", str(error).splitlines()[-1].strip()) from None

    def load_training_state(self, optimizer: Any, scheduler: Any) -> None:
        parts = [("optimizer", optimizer, self.optimizer), ("scheduler", scheduler, self.scheduler)]
        for name, target, state in parts:
            if target is not None and state is not None:
                try:
                    target.load_state_dict(state)
                except (KeyError, ValueError, TypeError) as error:
                    raise self._mismatch(name, str(error)) from None

    def _mismatch(self, what: str, detail: str) -> AutoprecError:
        return AutoprecError(f"{shown(self.path)} does not fit the {what}: {detail}")


def _part(content: dict[str, Any], keys: tuple[str, ...]) -> dict[str, Any] | None:
    for key in keys:
        value = content.get(key)
        if isinstance(value, list) and len(value) == 1:  # Lightning keeps lists
            value = value[0]
        if isinstance(value, Mapping):
            return dict(value)
    return None
