"""Starting from a checkpoint, without running any code in it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from autoprec.core.errors import AutoprecError
from autoprec.core.files import shown
from autoprec.step.wrappers import HALF
from autoprec.tensors.tensor_files import read_tensors

_MODEL_KEYS = ("model", "state_dict", "model_state_dict", "model_state", "net")
_OPTIMIZER_KEYS = ("optimizer", "optimizer_state_dict", "optimizer_states", "optim", "opt")
_SCHEDULER_KEYS = ("scheduler", "scheduler_state_dict", "lr_scheduler", "lr_schedulers")
_WRAPPER_PREFIXES = ("module.", "_orig_mod.", "model.")


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    weights: dict[str, Any]
    optimizer: dict[str, Any] | None = None
    schedulers: tuple[dict[str, Any], ...] = ()

    @classmethod
    def read(cls, path: Path) -> "Checkpoint":
        content = read_tensors(path)
        if weights := _parts(content, _MODEL_KEYS):
            optimizers = _parts(content, _OPTIMIZER_KEYS)
            optimizer = optimizers[0] if len(optimizers) == 1 else None
            return cls(path, weights[0], optimizer, _parts(content, _SCHEDULER_KEYS))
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

    def load_training_state(self, optimizer: Any, schedulers: Sequence[Any]) -> str:
        """Carry on where the checkpoint stopped, as far as it says. Returns a note on how far."""
        resumes = len(self.schedulers) == len(schedulers) and self.optimizer is not None
        if self.optimizer is not None:
            fresh = [dict(group) for group in optimizer.param_groups]
            self._load("optimizer", optimizer, self.optimizer)
            for group, own in zip(optimizer.param_groups, fresh, strict=True):
                if lacking := sorted(optimizer.defaults.keys() & own.keys() - group.keys()):
                    detail = f"it has no '{lacking[0]}', so it is not {type(optimizer).__name__}'s"
                    raise self._mismatch("optimizer", detail)
                if schedulers and not resumes:
                    # A warm-up that multiplies the rate would start from the peak.
                    group.update({key: own[key] for key in own if key != "params"})
        if resumes:
            for scheduler, state in zip(schedulers, self.schedulers, strict=True):
                self._load("scheduler", scheduler, state)

        if self.optimizer is None:
            note = "its weights, with a fresh optimizer" + " and schedule" * bool(schedulers)
        elif not schedulers:
            note = "its weights and its optimizer's state, learning rate included"
        elif resumes:
            note = "its weights, its optimizer's state and its place in the schedule"
        else:
            note = "its weights and its optimizer's state; the schedule starts over"
        note = f"Trials start from {self.path.name}: {note}."
        if any(getattr(value, "dtype", None) in HALF for value in self.weights.values()):
            note += " It holds half-precision weights, which the fp32 reference casts to true fp32."
        return note

    def _load(self, what: str, target: Any, state: dict[str, Any]) -> None:
        try:
            target.load_state_dict(state)
        except (KeyError, ValueError, TypeError, IndexError, AttributeError) as error:
            raise self._mismatch(what, str(error)) from None

    def _mismatch(self, what: str, detail: str) -> AutoprecError:
        return AutoprecError(f"{shown(self.path)} does not fit the {what}: {detail}")


def _parts(content: dict[str, Any], keys: tuple[str, ...]) -> tuple[dict[str, Any], ...]:
    for key in keys:
        value: Any = content.get(key)
        values = value if isinstance(value, list) else [value]  # Lightning keeps lists
        if values and all(isinstance(one, Mapping) for one in values):
            return tuple(dict(one) for one in values)
    return ()
