"""What a recipe has to tell torch.compile."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import update_wrapper
from importlib import import_module
from typing import Any, TypeVar, cast

import torch
from torch import nn
from torch._C._dynamo import eval_frame
from torch._compile import _disable_dynamo
from torch._functorch import config

from autoprec.core.user_code import origin_of, source_line
from autoprec.torch_compat.internals import dispatch_modes
from autoprec.torch_compat.patching import Patches

_Function = TypeVar("_Function", bound=Callable[..., Any])

COMPILED_CALL = "_compiled_call_impl"


def never_compiled(function: _Function) -> _Function:
    """`torch.compiler.disable`, at no cost while nothing is compiled."""
    disabled = _disable_dynamo(function)

    def call(*args: Any, **kwargs: Any) -> Any:
        is_watched = torch.compiler.is_dynamo_compiling() or eval_frame.get_eval_frame_callback()
        return (disabled if is_watched else function)(*args, **kwargs)

    return cast(_Function, update_wrapper(call, function))


def is_in_compiled_code() -> bool:
    """Also between its graphs, where Dynamo would compile whatever is called."""
    return torch.compiler.is_compiling() or bool(eval_frame.get_eval_frame_callback())


def is_observed() -> bool:
    """Whether an instrument is following each op, as it cannot in compiled code."""
    return torch._C._len_torch_dispatch_stack() > 0


def is_counted() -> bool:
    if torch.compiler.is_compiling():
        return False
    return any(hasattr(mode, "counts_kernels") for mode in dispatch_modes())


@contextmanager
def compiling_afresh(*, eager_draws: bool = False) -> Iterator[None]:
    """Forget earlier models' graphs and shapes. torch's cache on disk still has their kernels.

    With `eager_draws`, dropout gets the masks that it has in eager mode.
    """
    from torch._dynamo import utils
    from torch._inductor import config as inductor

    torch.compiler.reset()
    utils.counters.clear()
    utils.graph_break_reasons.clear()
    utils.reset_frame_count()
    with inductor.patch(fallback_random=eager_draws):
        yield


def compilation() -> dict[str, Any]:
    """The fields of a `Compilation`, since `compiling_afresh`."""
    from torch._dynamo import utils

    stacks = (reversed(found.user_stack) for found in utils.graph_break_reasons)
    frames = (next((f for f in s if origin_of(f.filename) != "machinery"), None) for s in stacks)
    lines = (source_line(frame.filename, frame.lineno or 0) for frame in frames if frame)
    return {
        "seconds": utils.calculate_time_spent()["total_wall_time"],
        "from_cache": not utils.counters["inductor"]["fxgraph_cache_miss"],
        "graph_breaks": tuple(dict.fromkeys(lines)),
    }


def not_a_frame(function: Callable[..., Any], *, nor_its_calls: bool = False) -> None:
    """It may be traced as part of a graph, but no graph is to begin with it."""
    actions = eval_frame._FrameAction
    inner = actions.SKIP if nor_its_calls else actions.DEFAULT
    strategy = eval_frame._FrameExecStrategy(actions.SKIP, inner)
    eval_frame.set_code_exec_strategy(function.__code__, strategy)


def trace_module_calls(patches: Patches, stock_call: Callable[..., Any]) -> None:
    """Dynamo goes straight to `forward` if `__call__` is what it was when Dynamo was imported."""
    patches.set("torch._dynamo.variables.nn_module:unpatched_nn_module_call", stock_call)


def heed_late_hooks() -> None:
    """Otherwise a hook that is added after a compiled module's first call is never called."""
    import_module("torch._dynamo").config.skip_nnmodule_hook_guards = False


def module_call(stock: Callable[..., Any], nesting: Any, hooks: Any) -> Callable[..., Any]:
    """In place of `Module.__call__`: `hooks.from_the_script`, unless `nesting.in_a_model`."""
    is_torch_s = stock is nn.Module._wrapped_call_impl

    def __call__(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if not nesting.in_a_model:
            return hooks.from_the_script(module, args, kwargs)
        if is_torch_s and module._compiled_call_impl is None:  # so that it adds no frame to a layer
            return module._call_impl(*args, **kwargs)
        return stock(module, *args, **kwargs)

    return __call__


def call_eagerly(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """With its hooks, and without its compiled call."""
    return module._call_impl(*args, **kwargs)


def compiled_call_of(module: nn.Module) -> Any:
    """What `module.compile()` sets, or None."""
    return getattr(module, COMPILED_CALL)


def without_compile_wrapper(module: nn.Module) -> nn.Module:
    return module.get_submodule("_orig_mod") if "_orig_mod" in module._modules else module


def is_compiled(value: Any) -> bool:
    """Whether a function, or any part of a model, went through `torch.compile`."""
    if not isinstance(value, nn.Module):
        return hasattr(value, "_torchdynamo_orig_callable")
    return any(
        compiled_call_of(module) is not None
        or without_compile_wrapper(module) is not module
        or is_compiled(module.forward)
        for module in value.modules()
    )


def backward_without_autocast() -> None:
    """Left alone, torch.compile autocasts the backward pass too, even that of fp32 modules.

    It stays so: a patch of torch's settings for each pass is slow, and leaks.
    """
    config.backward_pass_autocast = "off"
