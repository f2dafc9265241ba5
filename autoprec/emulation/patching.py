"""Replacing parts of torch's Python API, and putting them back."""

import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import update_wrapper
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from torch.jit import _builtins

Function = Callable[..., Any]


class Patches(ExitStack):
    """Replacements that last until the stack closes."""

    def set(self, owner: Any, name: str, value: Any) -> None:
        if name in vars(owner):
            self.callback(setattr, owner, name, vars(owner)[name])
        else:  # inherited
            self.callback(delattr, owner, name)
        setattr(owner, name, value)

    def wrap(self, owner: Any, name: str, wrap: Callable[[Function], Function]) -> None:
        """Replace a function, or a class's constructor call, with `wrap(original)`.

        A name that this release of torch lacks is skipped.
        """
        original = getattr(owner, name, None)
        if original is None:
            return
        wrapper = wrap(original)
        if isinstance(original, type):
            self.set(owner, name, _class_calling(wrapper, original))
            return
        update_wrapper(wrapper, original, updated=())
        if not isinstance(owner, type):  # so that pickle finds it by name
            wrapper.__module__, wrapper.__qualname__ = owner.__name__, name
        # TorchScript knows torch's functions by identity, and would try to compile the wrapper.
        if builtin := _builtins._find_builtin(original):
            _builtins._register_builtin(wrapper, builtin)
            self.callback(_builtins._get_builtin_table().pop, id(wrapper), None)
        self.set(owner, name, wrapper)

    def once_imported(self, name: str, patch: Callable[[ModuleType], None]) -> None:
        """Patch a library's module without paying for its import."""
        if name in sys.modules:
            patch(sys.modules[name])
            return
        finder = _PatchingFinder(name, patch)
        sys.meta_path.insert(0, finder)
        self.callback(sys.meta_path.remove, finder)


class _PatchingFinder:
    def __init__(self, name: str, patch: Callable[[ModuleType], None]) -> None:
        self._name, self._patch = name, patch

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target) if name == self._name else None
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_patch(module: ModuleType) -> None:
                execute(module)
                self._patch(module)

            spec.loader.exec_module = execute_and_patch  # type: ignore[method-assign]
        return spec


def _class_calling(construct: Function, original: type) -> type:
    """A class that is built by `construct`, and is `original` to isinstance and to subclasses."""

    def metaclass_new(_: type, name: str, bases: tuple[type, ...], body: dict[str, Any]) -> type:
        return type(original)(name, tuple(original if b is proxy else b for b in bases), body)

    metaclass = type(
        "Proxy",
        (type,),
        {
            "__new__": metaclass_new,
            "__call__": staticmethod(construct),
            "__getattr__": lambda _, name: getattr(original, name),
            "__instancecheck__": lambda _, value: isinstance(value, original),
            "__subclasscheck__": lambda _, kind: issubclass(kind, original),
        },
    )
    proxy: type = type.__new__(
        metaclass, original.__name__, (), {"__module__": original.__module__}
    )
    return proxy
