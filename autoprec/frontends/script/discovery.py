"""Finding a script's models among its objects, and what it calls them."""

import gc
import sys
from collections.abc import Iterator
from functools import lru_cache
from types import FrameType
from typing import Any, TypeVar

from torch import nn

from autoprec.core.user_code import is_user_file
from autoprec.torch_compat.internals import child_slots, is_built

Found = TypeVar("Found")

# They hold a model, and are no part of it.
_WRAPPERS = ("OptimizedModule", "DistributedDataParallel", "DataParallel", "_FabricModule")
_LONGEST_LIST = 64


def live_instances(kind: type[Found]) -> list[Found]:
    # `isinstance` would wake up every lazy proxy in the process.
    return [found for found in gc.get_objects() if issubclass(type(found), kind)]


def is_wrapper(module: nn.Module) -> bool:
    kind: type = type(module)
    return _is_a_wrapper_class(kind)


@lru_cache
def _is_a_wrapper_class(kind: type) -> bool:
    return any(base.__name__ in _WRAPPERS for base in kind.__mro__)


def unwrapped(module: nn.Module) -> nn.Module:
    while is_wrapper(module):
        module = next(module.children())
    return module


def live_models() -> list[nn.Module]:
    """The modules that have weights and are no part of another, the largest first."""
    gc.collect()  # a discarded model must not count in one run and be gone in the next
    built = (m for m in live_instances(nn.Module) if is_built(m))
    modules = [module for module in built if not is_wrapper(module)]
    # Not `children()`, by which autoprec's own view of the models would make parts of them all.
    children = (child for module in modules for child in child_slots(module).values())
    parts = {id(unwrapped(child)) for child in children if child is not None}
    sizes = {m: len(list(m.parameters())) for m in modules if id(m) not in parts}
    return sorted(filter(sizes.__getitem__, sizes), key=lambda model: -sizes[model])


def copy_in(model: nn.Module, original: nn.Module) -> nn.Module | None:
    """The model if it is built like the original, or its child that is, as in AveragedModel."""

    def outline(module: nn.Module) -> list[Any]:
        weights = module.named_parameters()
        return [type(module), *((n, nn.parameter.is_lazy(w) or w.shape) for n, w in weights)]

    wanted = outline(original)
    copies = (module for module in (model, *model.children()) if module is not original)
    return next((module for module in copies if outline(module) == wanted), None)


def is_built_like(model: nn.Module, other: nn.Module) -> bool:
    """Its sizes may differ, as in a sweep."""
    names = ([name for name, _ in one.named_parameters()] for one in (model, other))
    return type(model) is type(other) and next(names) == next(names)


def kind_of(model: nn.Module) -> object:
    """torch's own classes, such as Sequential, say nothing by themselves."""
    if not type(model).__module__.startswith("torch."):
        return type(model)
    return type(model), tuple(name for name, _ in model.named_parameters())


def variable_names() -> dict[int, str]:
    """By id, each object's name in the script: a variable's, or else an attribute's or a key's."""
    frames: list[FrameType] = []
    frame: FrameType | None = sys._getframe()
    while frame:
        frames += [frame] if is_user_file(frame.f_code.co_filename) else []
        frame = frame.f_back
    # The outermost first: there it is `generator`, and in a helper function only `model`.
    variables = [item for frame in reversed(frames) for item in list(frame.f_locals.items())]
    names: dict[int, str] = {}
    for name, value in (*variables, *(inner for item in variables for inner in _contents(*item))):
        if name != "self":
            is_module = issubclass(type(value), nn.Module) and is_built(value)
            names.setdefault(id(unwrapped(value) if is_module else value), name)
    return names


def _contents(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if type(value) in (list, tuple):
        yield from ((f"{name}_{i}", item) for i, item in enumerate(value[:_LONGEST_LIST]))
        return
    try:
        entries = value if type(value) is dict else object.__getattribute__(value, "__dict__")
    except AttributeError:
        return
    yield from ((k, item) for k, item in entries.items() if type(k) is str and k.isidentifier())
