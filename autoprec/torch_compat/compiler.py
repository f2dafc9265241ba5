"""What a recipe has to tell torch.compile."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeVar

import torch
from torch._C._dynamo import eval_frame
from torch._compile import _disable_dynamo
from torch._functorch import config
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from autoprec.core.user_code import origin_of, source_line
from autoprec.cost.counter import Counter
from autoprec.verdict.runs import Compilation

Function = TypeVar("Function", bound=Callable[..., Any])


def never_compiled(function: Function) -> Function:
    """`torch.compiler.disable`, without importing Dynamo until the first call."""
    disabled: Function = _disable_dynamo(function)  # type: ignore[assignment]
    return disabled


def is_in_compiled_code() -> bool:
    """Also between its graphs, where Dynamo would compile whatever is called."""
    return torch.compiler.is_compiling() or bool(eval_frame.get_eval_frame_callback())


def is_observed() -> bool:
    """Whether an instrument is following each op, as it cannot in compiled code."""
    return torch._C._len_torch_dispatch_stack() > 0


def is_counted() -> bool:
    if torch.compiler.is_compiling():
        return False
    return any(isinstance(mode, Counter) for mode in _get_current_dispatch_mode_stack())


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


def compilation() -> Compilation:
    """Since `compiling_afresh`."""
    from torch._dynamo import utils

    stacks = (reversed(found.user_stack) for found in utils.graph_break_reasons)
    frames = (next((f for f in s if origin_of(f.filename) != "machinery"), None) for s in stacks)
    lines = (source_line(frame.filename, frame.lineno or 0) for frame in frames if frame)
    return Compilation(
        seconds=utils.calculate_time_spent()["total_wall_time"],
        from_cache=not utils.counters["inductor"]["fxgraph_cache_miss"],
        graph_breaks=tuple(dict.fromkeys(lines)),
    )


def not_a_frame(function: Callable[..., Any], *, nor_its_calls: bool = False) -> None:
    """It may be traced as part of a graph, but no graph is to begin with it."""
    actions = eval_frame._FrameAction
    inner = actions.SKIP if nor_its_calls else actions.DEFAULT
    strategy = eval_frame._FrameExecStrategy(actions.SKIP, inner)
    eval_frame.set_code_exec_strategy(function.__code__, strategy)


def trace_module_calls(stock_call: Callable[..., Any]) -> None:
    """Dynamo goes straight to `forward` if `__call__` is what it was when Dynamo was imported."""
    from torch._dynamo.variables import nn_module

    nn_module.unpatched_nn_module_call = stock_call  # type: ignore[attr-defined]


def backward_without_autocast() -> AbstractContextManager[Any]:
    """Left alone, torch.compile autocasts the backward pass too, even that of fp32 modules."""
    patch: AbstractContextManager[Any] = config.patch(backward_pass_autocast="off")
    return patch
