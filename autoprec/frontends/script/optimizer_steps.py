"""The calls of an optimizer's `step` that are not a plain update."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch.optim import Optimizer

from autoprec.torch_compat import bulk


def after_the_closure(args: Any, kwargs: Any) -> tuple[Any, Any, Any]:
    """Any closure's result, and arguments with which the step does not compute it again.

    Lightning passes one, and whether to update is known only once it has run.
    """
    closure = kwargs.get("closure", args[0] if args and callable(args[0]) else None)
    if not closure:
        return None, args, kwargs
    with torch.enable_grad():
        result = closure()
    done = partial(next, _first_then(result, closure))
    return (result, (done,), kwargs) if args else (result, args, kwargs | {"closure": done})


def is_idle(optimizer: Optimizer, *, has_passes: bool) -> bool:
    """It has no gradients, or a distributed checkpoint has it set up its state on zeros."""
    groups = optimizer.param_groups
    gradients = (w.grad for group in groups for w in group["params"] if w.grad is not None)
    if optimizer.state or has_passes or any(group.get("lr", 1) for group in groups):
        return next(gradients, None) is None
    return not bulk.total_norm(gradients)


def _first_then(first: Any, closure: Callable[[], Any]) -> Iterator[Any]:
    yield first
    while True:
        yield closure()
