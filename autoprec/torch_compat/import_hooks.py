"""Patching a module as soon as it is imported, without importing it."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Patch = Callable[[ModuleType], None]

_waiting: dict[str, list[Patch]] = {}


def once_imported(name: str, patch: Patch) -> None:
    """Run `patch` right after the module is first imported, or now if it already is."""
    module = sys.modules.get(name)
    spec = getattr(module, "__spec__", None)
    if spec is not None and getattr(spec, "_initializing", False):
        spec.__class__ = _HalfImported
    elif module is not None:
        patch(module)
        return
    _waiting.setdefault(name, []).append(patch)
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)


def cancel(name: str, patch: Patch) -> None:
    if patch in _waiting.get(name, ()):
        _waiting[name].remove(patch)


def _run_patches(name: str) -> None:
    # By name: a lazy package, such as transformers, puts another object in its own place.
    if (module := sys.modules.get(name)) is not None:
        for patch in _waiting.pop(name, []):
            patch(module)


class _HalfImported(ModuleSpec):
    """For a module that is still running, such as a framework that has got to `import torch`."""

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "_initializing" and not value:  # importlib's last act
            self.__class__ = ModuleSpec  # type: ignore[assignment]
            _run_patches(self.name)


class _Finder:
    def __init__(self) -> None:
        self._asking: set[str] = set()  # another finder may ask all the others, as this one does

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in _waiting or name in self._asking:
            return None
        self._asking.add(name)
        try:
            finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
            spec = next(filter(None, (f.find_spec(name, path, target) for f in finders)), None)
        finally:
            self._asking.discard(name)
        if spec is not None and hasattr(spec.loader, "exec_module"):
            loader: Any = _Loader(spec)
            spec.loader = loader
        return spec


class _Loader:
    """Stands in for a module's own loader until the module runs."""

    def __init__(self, spec: ModuleSpec) -> None:
        self._spec = spec
        self._loader: Any = spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._spec.loader = module.__loader__ = self._loader
        self._loader.exec_module(module)
        _run_patches(self._spec.name)


_finder = _Finder()
