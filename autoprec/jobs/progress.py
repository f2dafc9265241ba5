"""How long work tells an onlooker where it is."""

import threading
import time
from collections.abc import Sequence

from autoprec.jobs.results import CandidateRow


class Progress:
    """Tells nobody. A display overrides its methods."""

    def __init__(self) -> None:
        self.started = time.monotonic()
        """When the work began, which is when its budget starts to run."""
        self.stop = threading.Event()
        """Set from another thread to end the work, which Ctrl-C reaches only in the main one."""

    def stage(self, description: str, passes_left: int) -> None:
        """A new piece of work begins; about this many training passes remain in all."""

    def advance(self, passes: int) -> None:
        """This many more forward-and-backward passes are done."""

    def show_speeds(self, candidates: Sequence[CandidateRow]) -> None:
        """Each mode's speed is known, and nothing has trained yet."""

    def tell(self, news: str) -> None:
        """Something that should not wait for the result."""
