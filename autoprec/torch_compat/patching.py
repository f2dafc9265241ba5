"""Replacing parts of torch's Python API, and putting them back."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import update_wrapper
from types import ModuleType
from typing import Any

from torch.jit import _builtins

from autoprec.torch_compat import import_hooks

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
        if isinstance(owner, ModuleType):  # so that pickle finds it by name
            wrapper.__module__, wrapper.__qualname__ = owner.__name__, name
        # TorchScript knows torch's functions by identity, and would try to compile the wrapper.
        if builtin := _builtins._find_builtin(original):
            _builtins._register_builtin(wrapper, builtin)
            self.callback(_builtins._get_builtin_table().pop, id(wrapper), None)
        self.set(owner, name, wrapper)

    def once_imported(self, name: str, patch: import_hooks.Patch) -> None:
        """Patch a library's module without paying for its import."""
        import_hooks.once_imported(name, patch)
        self.callback(import_hooks.cancel, name, patch)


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
