"""Entering a `torch.autocast` block without letting it take effect."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from autoprec.torch_compat import targets
from autoprec.torch_compat.patching import Function, Patches


def enter_disabled(enter: Function, block: Any) -> Any:
    # A decorator reuses its object, so the wish must survive for later runs.
    wanted, block._enabled = block._enabled, False
    try:
        return enter(block)
    finally:
        block._enabled = wanted


def wanted_dtype(block: Any) -> torch.dtype | None:
    return block.fast_dtype if block._enabled else None


@contextmanager
def autocast_ignored() -> Iterator[None]:
    """True fp32, even for a model that turns autocast on by itself."""
    with Patches() as patches:
        patches.replace(targets.AUTOCAST_ENTER, lambda enter: lambda b: enter_disabled(enter, b))
        yield
