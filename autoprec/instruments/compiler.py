"""What a recipe has to tell torch.compile."""

from contextlib import AbstractContextManager
from typing import Any

from torch._functorch import config


def backward_without_autocast() -> AbstractContextManager[Any]:
    """Left alone, torch.compile autocasts the backward pass too, even that of fp32 modules."""
    patch: AbstractContextManager[Any] = config.patch(backward_pass_autocast="off")
    return patch
