"""The one way in which autoprec replaces a function of torch, or of any other library.

A target is named as `module:function` or `module:Class.method`. It is replaced as soon as its
module is imported, so this imports no torch.
"""

import inspect
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial, reduce, update_wrapper
from importlib import import_module
from types import ModuleType
from typing import Any

from autoprec.core.errors import AutoprecError
from autoprec.torch_compat import import_hooks

Function = Callable[..., Any]
Arguments = dict[str, Any]


class MissingName(AutoprecError):
    """Going on without the patch would give a wrong answer in silence."""


class Patches(ExitStack):
    """Replacements that last until the stack closes. Only an `optional` target may be missing."""

    def set(self, target: str, value: Any) -> None:
        self.replace(target, lambda _: value)

    def replace(self, target: str, make: Callable[[Any], Any], *, optional: bool = False) -> None:
        """With `make(original)`."""
        module_name, _, path = target.partition(":")
        *owners, name = path.split(".")

        def patch(module: ModuleType) -> None:
            try:
                original = getattr(owner := reduce(getattr, owners, module), name)
            except AttributeError:
                if optional:
                    return
                raise MissingName(
                    f"autoprec needs {module_name}.{path}, which this version of "
                    f"{module_name.partition('.')[0]} lacks; upgrade autoprec, or change that"
                ) from None
            self.set_attribute(owner, name, make(original))

        self.once_imported(module_name, patch)

    def wrap(
        self, target: str, wrap: Callable[[Function], Function], *, optional: bool = False
    ) -> None:
        """Replace a function, or a class's constructor call, with `wrap(original)`."""
        self.replace(target, lambda old: self._like(old, wrap(old), target), optional=optional)

    def before(
        self, target: str, adjust: Callable[[Arguments], None], *, optional: bool = False
    ) -> None:
        """Let `adjust` see and change the arguments of each call."""
        self.wrap(target, partial(_adjusted, adjust), optional=optional)

    def set_attribute(self, owner: Any, name: str, value: Any) -> None:
        """For an object that has no importable name."""
        if name in vars(owner):
            self.callback(setattr, owner, name, vars(owner)[name])
        else:  # inherited
            self.callback(delattr, owner, name)
        setattr(owner, name, value)

    def once_imported(self, name: str, patch: import_hooks.Patch) -> None:
        import_hooks.once_imported(name, patch)
        self.callback(import_hooks.cancel, name, patch)

    def _like(self, original: Any, wrapper: Function, target: str) -> Any:
        if isinstance(original, type):
            return _class_calling(wrapper, original)
        update_wrapper(wrapper, original, updated=())
        wrapper.__module__, _, wrapper.__qualname__ = target.partition(":")  # for pickle to find it
        # TorchScript knows torch's functions by identity, and would try to compile the wrapper.
        scripted = import_module("torch.jit._builtins")
        if builtin := scripted._find_builtin(original):
            scripted._register_builtin(wrapper, builtin)
            self.callback(scripted._get_builtin_table().pop, id(wrapper), None)
        return wrapper


def _adjusted(adjust: Callable[[Arguments], None], original: Function) -> Function:
    signature = inspect.signature(original)

    def adjusted(*args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        adjust(bound.arguments)
        return original(*bound.args, **bound.kwargs)

    return adjusted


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
