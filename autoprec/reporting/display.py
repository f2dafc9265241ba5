"""Progress on stderr: a live bar on a terminal or in a notebook, plain lines in a log."""

import logging
import sys
import time
from collections.abc import Sequence
from typing import Any

from tqdm import tqdm

from autoprec.core.wording import inert
from autoprec.jobs.progress import Progress
from autoprec.jobs.results import CandidateRow
from autoprec.reporting.text import speeds_text

_BAR = "{desc:<52.52} {percentage:3.0f}%|{bar:12}| {elapsed}{postfix}"
_PASSES_BEFORE_AN_ESTIMATE = 10


def in_notebook() -> bool:
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    return hasattr(shell, "kernel")


class ProgressDisplay(Progress):
    def __init__(self, title: str, *, live: bool = True) -> None:
        super().__init__()
        self._title = inert(title)
        self._done = self._total = 0
        self._training_since: float | None = None
        self._bar: Any = None
        # A bar and a log would write over each other.
        live = live and not logging.getLogger("autoprec").isEnabledFor(logging.INFO)
        if live and (sys.stderr.isatty() or in_notebook()):
            self._bar = tqdm(total=1, bar_format=_BAR, leave=False, file=sys.stderr)

    def stage(self, description: str, passes_left: int) -> None:
        self._total = self._done + passes_left
        if passes_left and self._training_since is None:
            self._training_since = time.monotonic()
        if self._bar is not None:
            self._bar.set_description_str(f"{self._title}: {description}", refresh=False)
            self.advance(0)
            self._bar.refresh()
        else:
            left = self._time_left()
            print(f"{self._title}: {description}{f' ({left})' if left else ''}", file=sys.stderr)

    def advance(self, passes: int) -> None:
        self._done += passes
        if self._bar is not None:
            self._bar.total = max(self._total, self._done + 1)
            self._bar.set_postfix_str(self._time_left(), refresh=False)
            self._bar.update(passes)

    def show_speeds(self, candidates: Sequence[CandidateRow]) -> None:
        if table := speeds_text(candidates):
            self.tell(f"speeds, before any test of accuracy\n\n{table}\n")

    def tell(self, news: str) -> None:
        # tqdm's own write() would fix multiprocessing's start method, even with no bar.
        write = print if self._bar is None else self._bar.write
        write(f"{self._title}: {inert(news)}", file=sys.stderr)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()

    def _time_left(self) -> str:
        """If nothing more fails: a repair adds to it."""
        left = self._total - self._done
        if self._training_since is None or self._done < _PASSES_BEFORE_AN_ESTIMATE or left <= 0:
            return ""
        seconds = (time.monotonic() - self._training_since) / self._done * left
        return f"about {tqdm.format_interval(max(1, round(seconds)))} left"
