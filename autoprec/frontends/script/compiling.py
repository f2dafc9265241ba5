"""Letting `torch.compile` work through the hooks of a real run."""

from typing import Any

import torch
from torch import nn

from autoprec.frontends.script.hooks import Hooks
from autoprec.step.compiled import own_compiled_call
from autoprec.torch_compat import targets
from autoprec.torch_compat.compiler import (
    COMPILED_CALL,
    call_eagerly,
    is_in_compiled_code,
    never_compiled,
    not_a_frame,
    trace_module_calls,
    without_compile_wrapper,
)
from autoprec.torch_compat.overrides import KERNEL_ENTRY
from autoprec.torch_compat.patching import Function


def keep_compiling(hooks: Hooks) -> None:
    """A compiled model is called under the recipe like any other.

    A compiled function that calls models is split at each such call, and the model is compiled by
    itself with the same options. The hooks can then run eagerly, between the graphs.
    """
    options: dict[str, Any] = {}
    from_the_script, is_outermost, stock_call = (
        hooks.from_the_script,
        hooks.is_outermost,
        hooks.stock_call,
    )
    stock_compile = torch.compile

    def is_compiled_or_outermost(module: nn.Module) -> bool:
        return without_compile_wrapper(module) is not module or is_outermost(module)

    @never_compiled
    def between_graphs(module: nn.Module, args: Any, kwargs: Any) -> Any:
        is_compiled = without_compile_wrapper(module) is not module or own_compiled_call(module)
        if not is_compiled and is_outermost(module):
            # `module.compile()` would skip the frames of torch's own layers, such as a Sequential.
            compiled = stock_compile(lambda *a, **k: call_eagerly(module, *a, **k), **options)
            setattr(module, COMPILED_CALL, compiled)
        return from_the_script(module, args, kwargs)

    def maybe_in_a_graph(module: nn.Module, args: Any, kwargs: Any) -> Any:
        if not is_in_compiled_code():
            return from_the_script(module, args, kwargs)
        if not list(module.parameters()):
            return stock_call(module, *args, **kwargs)
        return between_graphs(module, args, kwargs)

    def wrap(stock: Function) -> Function:
        def compile_(model: Any = None, **given: Any) -> Any:
            # As frames of their own they would be compiled again for each module, up to the limit.
            for function in (nn.Module.__call__, maybe_in_a_graph, is_in_compiled_code):
                not_a_frame(function)
            not_a_frame(KERNEL_ENTRY, nor_its_calls=True)
            if not isinstance(getattr(model, "__self__", model), nn.Module):
                given["fullgraph"] = False
                options.update(given)
                trace_module_calls(hooks.patches, stock_call)
            return stock(model, **given)

        return compile_

    hooks.is_outermost = is_compiled_or_outermost  # type: ignore[method-assign]
    hooks.from_the_script = maybe_in_a_graph
    hooks.patches.wrap(targets.COMPILE, wrap)
