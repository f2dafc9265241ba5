"""Calls that no plugin gets to see, such as a callback's samples or `generate` after training."""

from contextlib import ExitStack
from typing import Any

import torch
from torch import nn
from torch.utils.module_tracker import ModuleTracker

from autoprec.recipes.recipe import Recipe
from autoprec.step.forwards import widened
from autoprec.step.own_form import is_rounded, left_alone, scope
from autoprec.torch_compat.internals import forward_pre_hooks

_calls: list[tuple[nn.Module, ExitStack]] = []
_tracker = ModuleTracker()


def leave_other_calls_alone(recipe: Recipe, model: nn.Module) -> None:
    """Outside a training step, a call of the model or any part of it runs as it was written."""
    if not (recipe.precision.half_weights or recipe.channels_last or recipe.fp8):
        return  # without autocast, it already does
    for module in model.modules():
        has_weights = next(module.parameters(), None) is not None
        if has_weights and _enter not in forward_pre_hooks(module).values():
            module.register_forward_pre_hook(_enter, prepend=True, with_kwargs=True)
            module.register_forward_hook(_exit, always_call=True)


def _enter(module: nn.Module, args: Any, kwargs: Any) -> Any:
    if scope.is_training or scope.left_alone:
        return None
    return torch.compiler.disable(_leave_alone)(module, args, kwargs)


def _exit(module: nn.Module, args: Any, output: Any) -> None:
    if _calls and _calls[-1][0] is module:
        torch.compiler.disable(_calls.pop()[1].close)()


def _leave_alone(module: nn.Module, args: Any, kwargs: Any) -> Any:
    if _tracker.is_bw:  # checkpointing repeats a call of the step
        return None
    was_rounded = any(map(is_rounded, (*module.parameters(), *module.buffers())))
    stack = ExitStack()
    stack.enter_context(left_alone(module))
    _calls.append((module, stack))
    return widened((args, kwargs)) if was_rounded else None
