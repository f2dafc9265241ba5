"""The lines that a real run prints."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any, TextIO

from autoprec.core.wording import inert
from autoprec.recipes.recipe import Recipe


def tell(news: str) -> None:
    print(f"autoprec: {inert(news)}", file=sys.stderr, flush=True)


@contextmanager
def unheard() -> Iterator[None]:
    """What this thread prints is dropped. The script has printed it once already."""
    with (
        redirect_stdout(_ForOtherThreads(sys.stdout)),
        redirect_stderr(_ForOtherThreads(sys.stderr)),
    ):
        yield


class _ForOtherThreads:
    def __init__(self, stream: TextIO) -> None:
        self._stream, self._muted = stream, threading.current_thread()

    def write(self, text: str) -> int:
        is_muted = threading.current_thread() is self._muted
        return len(text) if is_muted else self._stream.write(text)

    def flush(self) -> None:
        self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def what_changes(before: Recipe, after: Recipe | None) -> str:
    if after is None:
        return "from here on, training runs as it is written"
    if names := [name for name in after.keep_fp32 if name not in before.keep_fp32]:
        return f"from here on, {', '.join(map(repr, names))} stay{'s' * (len(names) == 1)} in fp32"
    if after.precision != before.precision:
        return f"from here on, training is in {after.precision}"
    return f"from here on, with {', '.join(map(after.describe, after.differences(before)))}"
