"""A faulty step on disk: written by the guard, read by `diagnose --replay`."""

import copy
import itertools
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from autoprec.core.errors import AutoprecError
from autoprec.core.files import shown, writing
from autoprec.recipes.recipe import Recipe, as_recipe
from autoprec.tensors.batches import attribute_names
from autoprec.tensors.random_state import RandomState
from autoprec.tensors.tensor_files import read_tensors

_FORMAT = 1
_IGNORED = b"/step-*.pt"  # it holds the user's weights, and a batch of their data


@dataclass(frozen=True)
class SavedStep:
    step: int
    recipe: Recipe
    loss_scale: float
    weights: dict[str, Any]
    batch: Any
    random_state: RandomState

    def save(self, path: Path) -> Path:
        """Write beside any earlier file of that name, and return the path used."""
        names = (path.with_stem(f"{path.stem}-{number}") for number in itertools.count(2))
        path = next(name for name in itertools.chain([path], names) if not name.exists())
        content = {
            "autoprec_step": _FORMAT,
            "step": self.step,
            "recipe": self.recipe.to_dict(),
            "loss_scale": self.loss_scale,
            "model": self.weights,
            "batch": _plain(self.batch),
            "random_state": self.random_state.to_plain(),
        }
        with writing(path):
            path.parent.mkdir(0o700, parents=True, exist_ok=True)
            _keep_out_of_git(path.parent)
            try:
                with open(path, "wb", opener=partial(os.open, mode=0o600)) as file:
                    torch.save(content, file)
            except (OSError, RuntimeError) as error:
                with suppress(OSError):
                    path.unlink()
                raise OSError(str(error)) from None
        return path

    @classmethod
    def load(cls, path: Path) -> "SavedStep":
        content = read_tensors(path)
        if content.get("autoprec_step") != _FORMAT:
            raise AutoprecError(f"{shown(path)} is not a step saved by this version's guard")
        if content["batch"] is None:
            raise AutoprecError(
                f"{shown(path)} holds no batch: the guard sees only batches that pass through "
                "precision.cast(batch) and are made of tensors, containers or dataclasses"
            )
        return cls(
            step=content["step"],
            recipe=as_recipe(content["recipe"]),
            loss_scale=content["loss_scale"],
            weights=content["model"],
            batch=content["batch"],
            random_state=RandomState.from_plain(content["random_state"]),
        )


def _keep_out_of_git(folder: Path) -> None:
    """The folder may be one of the user's own, with rules of its own."""
    rules = folder / ".gitignore"
    if _IGNORED not in (rules.read_bytes().splitlines() if rules.exists() else ()):
        with rules.open("ab") as file:
            file.write(b"\n%s\n" % _IGNORED if file.tell() else b"%s\n/.gitignore\n" % _IGNORED)


def _plain(value: Any) -> Any:
    """Only what `weights_only` loading accepts."""
    if isinstance(value, Tensor):
        return value.detach().to("cpu", copy=True)  # a view would drag its whole data set along
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if names := attribute_names(value):
        return {name: _plain(getattr(value, name)) for name in names}
    return value if type(value) in (bool, int, float, str, bytes) else None


def retyped(plain: Any, example: Any) -> Any:
    if isinstance(plain, list) and isinstance(example, list | tuple):
        examples = itertools.chain(example, itertools.repeat(example[-1] if example else None))
        items = [retyped(item, like) for item, like in zip(plain, examples, strict=False)]
        return type(example)(*items) if hasattr(example, "_fields") else type(example)(items)
    if isinstance(plain, dict) and isinstance(example, Mapping):
        entries = {key: retyped(item, example.get(key)) for key, item in plain.items()}
        return entries if isinstance(example, dict) else type(example)(entries)  # type: ignore[call-arg]
    if isinstance(plain, dict) and attribute_names(example):
        holder = copy.copy(example)
        for name, item in plain.items():
            object.__setattr__(holder, name, retyped(item, getattr(example, name, None)))
        return holder
    return plain
