"""Replacing a function with one that is handed the original."""

import functools
import os
import sys
from collections.abc import Callable
from pkgutil import resolve_name
from types import BuiltinFunctionType
from typing import Any

from autoprec.torch_compat.patching import Patches

Around = Callable[..., Any]  # called with the original, and then the caller's arguments

# Modules that may have copied a function, as in `from builtins import open`, before it is replaced.
_EARLY_COPIES = {
    "builtins:open": ("io:open", "tokenize:_builtin_open", "bz2:_builtin_open", "tarfile:bltn_open")
}
_CAPABILITIES = (
    os.supports_dir_fd,
    os.supports_effective_ids,
    os.supports_fd,
    os.supports_follow_symlinks,
)
_patches = Patches()


def replace(target: str, around: Around) -> None:
    """For the rest of the process. Systems and libraries differ, so only torch's must exist."""

    def make(original: Any) -> Any:
        if not isinstance(original, BuiltinFunctionType | type | _Builtin):
            return _function(original, around)
        _update_copies(target, original, new := _Builtin(original, around))
        return new

    _patches.replace(target, make, optional=not target.startswith("torch."))


def get_argument(args: tuple[Any, ...], kwargs: dict[str, Any], position: int, name: str) -> Any:
    return args[position] if position < len(args) else kwargs.get(name)


def with_argument(
    args: tuple[Any, ...], kwargs: dict[str, Any], position: int, name: str, value: Any
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if position < len(args):
        return (*args[:position], value, *args[position + 1 :]), kwargs
    return args, {**kwargs, name: value}


class _Builtin:
    """Like a builtin and unlike a function, it does not become a method when put in a class."""

    def __init__(self, original: Any, around: Around) -> None:
        functools.update_wrapper(self, original, updated=())
        self._original, self._around = original, around

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._around(self._original, *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        module = {"posix": "os", "_io": "io"}.get(self.__module__, self.__module__)
        return resolve_name, (f"{module}:{self._original.__name__}",)


def _function(original: Any, around: Around) -> Callable[..., Any]:
    @functools.wraps(original)
    def function(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    return function


def _update_copies(target: str, original: Any, new: Any) -> None:
    for capable in _CAPABILITIES:
        if original in capable:
            capable.add(new)
    for copy in _EARLY_COPIES.get(target, ()):
        module, _, name = copy.partition(":")
        if module in sys.modules:
            setattr(sys.modules[module], name, new)
    accessor = getattr(sys.modules.get("pathlib"), "_NormalAccessor", object)  # Python 3.10
    for name, value in list(vars(accessor).items()):
        if value is original:
            setattr(accessor, name, new)
