"""Diagnosing a step that the guard saved under `autoprec run`."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from autoprec.core.errors import AutoprecError
from autoprec.core.files import shown
from autoprec.diagnosis.lone_step import Replayed, diagnose_alone
from autoprec.diagnosis.replay import replay
from autoprec.frontends.script.graph import Constant, Node, Output, Source
from autoprec.frontends.script.replayed_pass import ScriptStep
from autoprec.frontends.script.script_context import ScriptContext
from autoprec.step.saved_step import SavedStep, retyped
from autoprec.tensors.batches import map_tensors
from autoprec.verdict.findings import Diagnosis


def replay_saved(path: Path, context: ScriptContext, example: ScriptStep) -> Replayed:
    """The guard keeps each call of a model, and not the loss that the script made of them."""
    saved = SavedStep.load(path)
    with context.numerics(saved.recipe):
        precision = context.sample_steps(saved.recipe, 1)[0].precision
        modules = dict(precision.model.named_modules())
        calls: list[Any] = saved.batch if isinstance(saved.batch, list) else [None]
        if not all(isinstance(call, dict) and call.get("module") in modules for call in calls):
            raise AutoprecError(
                f"{shown(path)} is not a step of the model that this script begins with, saved "
                "by `autoprec run`"
            )
        _load(precision.model, saved.weights, path)
        steps = []
        for call in calls:
            node = _node(modules[call["module"]], call, example, saved)
            step = replace(example, precision=precision, is_loss=False, position=None)
            step.outputs = [Output(node, None)]
            steps.append(step)
        diagnoses = (diagnose_alone(step, saved.step) for step in steps)
        return Replayed(
            recipe=saved.recipe,
            step=saved.step,
            loss=math.fsum(replay(step, saved.recipe).loss for step in steps),
            fp32_loss=math.fsum(replay(step, None).loss for step in steps),
            diagnosis=next((found for found in diagnoses if found.findings), Diagnosis()),
            of="mean output",
        )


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
