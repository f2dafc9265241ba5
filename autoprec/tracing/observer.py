"""The base of instruments that see every op, and know which module ran it."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import cache
from typing import Any, TypeVar

from torch import nn

from autoprec.tensors.ops import computes_values, op_name
from autoprec.torch_compat.internals import OpOverload, TorchDispatchMode
from autoprec.tracing.module_stack import ModuleStack

_Self = TypeVar("_Self", bound="Observer")


@cache
def _name_if_it_computes(op: Any) -> str | None:
    # A collective's result is garbage until it has been waited for.
    computes = isinstance(op, OpOverload) and op.namespace not in ("c10d", "fsdp")
    return op_name(op) if computes and computes_values(op) else None


class Observer(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, model: nn.Module) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.modules = ModuleStack(model)
        self._exit = ExitStack()

    def observe(self, name: str | None, run: Callable[[], Any], args: Any, kwargs: Any) -> Any:
        """Call `run` and return its result. `name` is None for an op that computes no values."""
        raise NotImplementedError

    def __enter__(self: _Self) -> _Self:
        self._exit.enter_context(self.modules.following())
        super().__enter__()  # type: ignore[no-untyped-call]
        return self

    def __exit__(self, *exception: Any) -> None:
        super().__exit__(*exception)  # type: ignore[no-untyped-call]
        self._exit.close()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        return self.observe(_name_if_it_computes(op), lambda: op(*args, **kwargs), args, kwargs)
