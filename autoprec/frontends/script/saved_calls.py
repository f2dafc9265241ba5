"""Replaying a step that the guard saved under `autoprec run`."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from autoprec.core.errors import AutoprecError
from autoprec.core.files import shown
from autoprec.frontends.script.replayed_pass import ScriptStep
from autoprec.step.saved_step import SavedStep, retyped
from autoprec.taping.graph import Constant, Node, Output, Source
from autoprec.tensors.batches import map_tensors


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
    for name, tensor in model.state_dict().items():
        if name in weights and weights[name].shape != tensor.shape:
            raise AutoprecError(f"{name} has another shape in {shown(path)} than in this script")
        if name in weights:
            tensor.copy_(weights[name])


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
