"""Replaying a step that the guard saved under `autoprec run`."""

import re
from dataclasses import replace
from functools import partial
from itertools import count, takewhile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from autoprec.core.errors import AutoprecError
from autoprec.core.files import shown
from autoprec.frontends.script.replayed_pass import ScriptStep
from autoprec.step.rounds import rounds
from autoprec.step.saved_step import SavedStep, retyped
from autoprec.taping.graph import Constant, Node, Output, Source
from autoprec.tensors.batches import map_tensors
from autoprec.torch_compat.dtensors import is_sharded
from autoprec.trials.model_state import names_of_weights

_RANK = re.compile(r"-rank\d+")


def saved_calls(saved: SavedStep, path: Path, example: ScriptStep) -> list[ScriptStep]:
    """The guard keeps each call of a model, and not the loss that the script made of them."""
    model = example.precision.model
    modules = dict(model.named_modules())
    calls: list[Any] = saved.batch if isinstance(saved.batch, list) else [None]
    if not all(isinstance(call, dict) and call.get("module") in modules for call in calls):
        raise AutoprecError(
            f"{shown(path)} is not a step of the model that this script begins with, saved "
            "by `autoprec run`"
        )
    _load(model, saved.weights, path)
    nodes = (_node(modules[call["module"]], call, example, saved) for call in calls)
    return [
        replace(example, outputs=[Output(n, None)], is_loss=False, position=None) for n in nodes
    ]


def _load(model: nn.Module, weights: dict[str, Any], path: Path) -> None:
    shards = {w: name for w, name in names_of_weights(model).items() if is_sharded(w)}
    if shards:
        rounds.source = partial(_joined, shards, _weights_of_all_ranks(path), path)
        rounds.source(max(shards, key=lambda weight: weight.shape[0]))  # a missing file shows now
    for name, tensor in model.state_dict().items():
        if is_sharded(tensor):
            continue
        if name in weights and weights[name].shape != tensor.shape:
            raise AutoprecError(f"{name} has another shape in {shown(path)} than in this script")
        if name in weights:
            tensor.copy_(weights[name])


def _weights_of_all_ranks(path: Path) -> list[dict[str, Any]]:
    """Each rank has saved its own shards. The run may have had more ranks than the replay."""
    paths = (path.with_name(_RANK.sub(f"-rank{rank}", path.name)) for rank in count())
    found = takewhile(Path.exists, paths) if _RANK.search(path.name) else [path]
    return [SavedStep.load(one).weights for one in found]


def _joined(
    names: dict[Tensor, str], ranks: list[dict[str, Any]], path: Path, weight: Any
) -> Tensor:
    name, axis = names[weight], weight.placements[-1].dim
    whole = torch.cat([saved[name] for saved in ranks] or [torch.empty(0)], axis)
    if whole.ndim != weight.ndim or whole.shape[axis] < weight.shape[axis]:
        raise AutoprecError(
            f"{shown(path)} holds one rank's shards; put every rank's file of that step beside it"
        )
    return whole.narrow(axis, 0, weight.shape[axis]).to(weight.device)  # replicas come after


def _node(module: nn.Module, call: dict[str, Any], example: ScriptStep, saved: SavedStep) -> Node:
    """The file has plain containers. The script's own call of that module shows their types."""
    like = next((node for node in example.nodes if node.function is module), None)
    device, sources = example.precision.layout.device, dict[Tensor, Source]()

    def stand_in(tensor: Tensor) -> Tensor:
        sources[tensor] = Constant(tensor.to(device), is_derived=False, hides_weights=False)
        return tensor

    plain = [call["args"], call["kwargs"]]
    arguments = map_tensors(stand_in, retyped(plain, like.arguments) if like else plain)
    modes = like.modes if like else dict.fromkeys(module.modules(), True)
    line = like.line if like else None
    return Node(module, arguments, sources, [], line, 0, True, saved.random_state, modes)
