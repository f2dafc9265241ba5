"""True fp32, even for a model that turns autocast on by itself."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


@contextmanager
def autocast_ignored() -> Iterator[None]:
    enter: Any = torch.autocast.__enter__

    def enter_disabled(self: Any) -> Any:
        # A decorator reuses its object, so the wish must survive for later runs.
        wanted, self._enabled = self._enabled, False
        try:
            return enter(self)
        finally:
            self._enabled = wanted

    torch.autocast.__enter__ = enter_disabled  # type: ignore[method-assign]
    try:
        yield
    finally:
        torch.autocast.__enter__ = enter  # type: ignore[method-assign]
