"""Making room for replays in the middle of someone else's training step."""

import random
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import cache
from types import FunctionType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from autoprec.core.user_code import is_user_file
from autoprec.step import gathered
from autoprec.step.buffers import is_writable, put_back
from autoprec.step.half_base import Recast
from autoprec.taping.collectives import collectives
from autoprec.tensors.random_state import RandomState
from autoprec.torch_compat.internals import (
    OF_EVERY_MODULE,
    backward_hooks,
    buffer_slots,
    forward_hooks,
    forward_pre_hooks,
    storage_owner,
    swap_insides,
    version_of,
)

_DEPTH = 3
_LARGEST_ARRAY = 2**24  # bytes; a larger one is a table
_MOST_SEARCHED = 64  # items of a container; a longer one is a log or a data set
_SCALARS = (type(None), bool, int, float, str)


@contextmanager
def model_set_aside(model: nn.Module, device: torch.device) -> Iterator[None]:
    """Let replays do as they like, and hide it all after.

    Each weight keeps its identity and its memory, but gets a new self underneath. Its gradient,
    the graphs that use it and DDP's hooks all stay with the old one.
    """
    with ExitStack() as undo:
        undo.enter_context(torch.inference_mode(False))
        undo.enter_context(torch.enable_grad())
        undo.callback(RandomState.capture(device).restore, device)
        undo.enter_context(gathered.replaying())
        keeper = _Keeper(undo)
        for module in model.modules():
            if module is not model or type(model).forward is not nn.Module.forward:
                keeper.keep_module(module)
        weights = [(weight, weight.detach()) for weight in model.parameters()]
        buffers = [(buffer, buffer.detach().clone()) for buffer in model.buffers()]
        for tensor, other in (*weights, *buffers):
            if not tensor.is_inference():
                swap_insides(tensor, other.requires_grad_(tensor.requires_grad))
                undo.callback(swap_insides, tensor, other)
        undo.enter_context(collectives.alone())
        yield


def activations_on_host() -> AbstractContextManager[None]:
    """What the backward pass needs waits in host memory."""

    def pack(tensor: Tensor) -> tuple[Tensor, torch.device]:
        is_weight = isinstance(storage_owner(tensor), nn.Parameter | Recast | gathered.Gathered)
        return tensor.detach() if is_weight else tensor.detach().cpu(), tensor.device

    return torch.autograd.graph.saved_tensors_hooks(pack, lambda saved: saved[0].to(saved[1]))


class _Keeper:
    """Whatever else a forward pass may write to: a counter, a list that a hook fills, a global."""

    def __init__(self, undo: ExitStack) -> None:
        self._undo, self._seen = undo, set[int]()

    def keep_module(self, module: nn.Module) -> None:
        attributes, buffers = vars(module), buffer_slots(module)
        self._undo.callback(_refill, attributes, dict(attributes))
        for name, buffer in buffers.items():
            self._undo.callback(buffers.__setitem__, name, buffer)
        for name in attributes.keys() - OF_EVERY_MODULE:
            self._keep(attributes[name], _DEPTH)
        self._keep_reach_of(getattr(type(module), "forward", None))
        kinds = (forward_hooks, forward_pre_hooks, backward_hooks)
        for hook in (hook for hooks_of in kinds for hook in hooks_of(module).values()):
            self._keep(getattr(hook, "__self__", hook), _DEPTH)
            self._keep(getattr(hook, "args", None), _DEPTH)  # of a partial
            self._keep_reach_of(getattr(hook, "func", hook))

    def _keep_reach_of(self, function: Any) -> None:
        code = getattr(function, "__code__", None)
        if code is None or not is_user_file(code.co_filename) or not self._is_new(function):
            return
        for name in filter(function.__globals__.__contains__, code.co_names):
            self._undo.callback(function.__globals__.__setitem__, name, function.__globals__[name])
            self._keep(function.__globals__[name], _DEPTH)
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # it is empty
                self._undo.callback(setattr, cell, "cell_contents", cell.cell_contents)
                self._keep(cell.cell_contents, _DEPTH)

    def _keep(self, value: Any, depth: int) -> None:
        if type(value) in _SCALARS or isinstance(value, nn.Module | nn.Parameter):
            return
        if not depth or isinstance(value, FunctionType) or not self._is_new(value):
            return
        restore = self._undo.callback
        if isinstance(value, torch.Generator):
            restore(value.set_state, value.get_state())
        elif isinstance(value, np.random.Generator):
            restore(setattr, value.bit_generator, "state", value.bit_generator.state)
        elif isinstance(value, np.random.RandomState):
            restore(value.set_state, value.get_state())
        elif type(value) is random.Random:
            restore(value.setstate, value.getstate())
        elif type(value) is np.ndarray:
            if value.flags.writeable and value.nbytes <= _LARGEST_ARRAY:
                restore(np.copyto, value, value.copy())
        elif type(value) is Tensor:
            if is_writable(value) and not value.requires_grad and version_of(value):
                restore(put_back, value, value.to("cpu", copy=True))  # it is written to in place
        elif isinstance(value, dict | list | set | deque | tuple):
            items = list(value.values() if isinstance(value, dict) else value)
            if not isinstance(value, tuple):
                restore(_refill, value, dict(value) if isinstance(value, dict) else items)
            for item in items if len(items) <= _MOST_SEARCHED else ():
                self._keep(item, depth - 1)
        elif _is_users_module(type(value).__module__):
            self._keep(getattr(value, "__dict__", None), depth)

    def _is_new(self, value: object) -> bool:
        is_new = id(value) not in self._seen
        self._seen.add(id(value))
        return is_new


def _refill(container: Any, saved: Any) -> None:
    """Only if it has changed: compiled code watches a module's attributes."""
    now, then = (one.values() if isinstance(one, dict) else one for one in (container, saved))
    if list(map(id, now)) != list(map(id, then)):
        container.clear()
        container.extend(saved) if isinstance(container, list | deque) else container.update(saved)


@cache
def _is_users_module(name: str) -> bool:
    file = getattr(sys.modules.get(name), "__file__", None)
    return is_user_file(file) if file else name == "__main__"
