"""The script's own autocast, outside its models. It applies only to calls that are left alone."""

import ast
import linecache
import sys
import threading
from collections.abc import Callable
from functools import cache
from types import FrameType
from typing import Any, NamedTuple

import torch

from autoprec.core.user_code import origin_of
from autoprec.torch_compat import targets
from autoprec.torch_compat.autocast_blocks import enter_disabled, wanted_dtype
from autoprec.torch_compat.patching import Function, Patches

_HALF = (torch.float16, torch.bfloat16)


class _Block(NamedTuple):
    context: object
    dtype: torch.dtype | None
    protects: bool


class _Open(threading.local):
    def __init__(self) -> None:
        self.blocks: list[_Block] = []


class OwnAutocast:
    """`enabled=False` protects what is inside it. `enabled=args.amp` is a switch that is off.

    So a block protects if False is written out, or if it stands within an autocast that is on.
    """

    def __init__(self, note: Callable[[torch.dtype], None]) -> None:
        """`note` is told of a dtype that the script trains in."""
        self.of_framework: torch.dtype | None = None
        """What a framework was asked to put around the model."""
        self._note, self._open = note, _Open()

    @property
    def protects(self) -> bool:
        return bool(self._open.blocks) and self._open.blocks[-1].protects

    @property
    def dtype(self) -> torch.dtype | None:
        return self._open.blocks[-1].dtype if self._open.blocks else None

    def install(
        self, patches: Patches, is_in_a_model: Callable[[], bool], device: Callable[[], str]
    ) -> None:
        """One inside a model is part of the model, and stays."""

        def wrap_init(init: Function) -> Function:
            def __init__(
                context: Any,
                device_type: str,
                dtype: Any = None,
                enabled: bool = True,
                *args: Any,
                **kwargs: Any,
            ) -> None:
                init(context, device_type, dtype, enabled, *args, **kwargs)
                context.wanted = wanted_dtype(context)  # a reference turns it off as it is entered
                context.is_off = not enabled or dtype == torch.float32
                context.is_written_off = not enabled and _says_false(sys._getframe(1))

            return __init__

        def wrap_enter(enter: Function) -> Function:
            def __enter__(context: Any) -> Any:
                if is_in_a_model():
                    if getattr(context, "is_written_off", False):  # it may name another device
                        context.device = device()
                    return enter(context)
                self._push(context)
                return enter_disabled(enter, context)

            return __enter__

        def wrap_exit(exit_: Function) -> Function:
            def __exit__(context: Any, *error: Any) -> Any:
                blocks = self._open.blocks
                if blocks and blocks[-1].context is context and not is_in_a_model():
                    blocks.pop()
                return exit_(context, *error)

            return __exit__

        patches.wrap(targets.AUTOCAST_INIT, wrap_init)
        patches.wrap(targets.AUTOCAST_ENTER, wrap_enter)
        patches.wrap(targets.AUTOCAST_EXIT, wrap_exit)

    def _push(self, context: Any) -> None:
        dtype = wanted if (wanted := getattr(context, "wanted", None)) in _HALF else None
        if dtype and torch.is_grad_enabled():
            self._note(dtype)
        is_nested = bool(self.dtype or self.of_framework) and getattr(context, "is_off", False)
        protects = is_nested or self.protects or getattr(context, "is_written_off", False)
        self._open.blocks.append(_Block(context, dtype, protects and dtype is None))


def protecting(device_type: str) -> torch.autocast:
    """As if the script had written `enabled=False`."""
    context = torch.autocast(device_type, enabled=False)
    vars(context)["is_written_off"] = True
    return context


def _says_false(frame: FrameType | None) -> bool:
    while frame is not None and origin_of(frame.f_code.co_filename) == "machinery":
        frame = frame.f_back
    return frame is not None and frame.f_lineno in _lines_turning_off(frame.f_code.co_filename)


@cache
def _lines_turning_off(file: str) -> set[int]:
    """Those of each call that has `enabled=False`, or False by position."""
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except SyntaxError:  # the file has been edited since it was imported
        return set()
    return {
        line
        for call in ast.walk(tree)
        if isinstance(call, ast.Call)
        for value in (*call.args, *(word.value for word in call.keywords if word.arg == "enabled"))
        if isinstance(value, ast.Constant) and value.value is False
        for line in range(call.lineno, (call.end_lineno or call.lineno) + 1)
    }
