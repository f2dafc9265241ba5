"""Knowing which module is running."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook


class ModuleStack:
    def __init__(self, model: nn.Module) -> None:
        self._names = {id(module): name for name, module in model.named_modules()}
        self._stack: list[str] = []

    @property
    def current(self) -> str | None:
        """The innermost running module: empty for the model itself, None outside it."""
        return self._stack[-1] if self._stack else None

    @contextmanager
    def following(self) -> Iterator[None]:
        # Global hooks cost nothing to attach however large the model, and leave no trace on it.
        with (
            register_module_forward_pre_hook(self._enter),
            register_module_forward_hook(self._leave, always_call=True),
        ):
            yield

    def _enter(self, module: nn.Module, *_: Any) -> None:
        if (name := self._names.get(id(module))) is not None:
            self._stack.append(name)

    def _leave(self, module: nn.Module, *_: Any) -> None:
        if self._stack and id(module) in self._names:
            self._stack.pop()
