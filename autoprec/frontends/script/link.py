"""A script's line to the worker that started it."""

import os
import socket
import threading
import time
from collections.abc import Callable
from functools import cached_property
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn

from autoprec.core.records import Record
from autoprec.frontends.serve import attempt
from autoprec.process.script_runner import Request
from autoprec.process.sources import ImportedSources

# So that the first rank, if it fails at the same step, is always the one that is heard.
_SECONDS_FOR_FIRST_RANK = 1.0


class Link:
    """It connects when there is first something to say, which in a launcher is never."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.rank = 0
        script = request.setup.script
        assert script is not None
        self._sources = ImportedSources(Path(script.folder, script.entry))

    @cached_property
    def _connection(self) -> Connection:
        with socket.socket(socket.AF_UNIX) as own:
            own.connect(self.request.address)
            return Connection(os.dup(own.fileno()))

    def report(self, passes: int) -> None:
        if self.rank == 0:
            self._connection.send(("progress", passes))

    def claim(self) -> None:
        """This process is going to answer."""
        if self.rank:
            time.sleep(_SECONDS_FOR_FIRST_RANK)
        self._connection.send(("claim", None))

    def answer(self, work: Callable[[], Record]) -> None:
        emulated = self.request.setup.emulated is not None
        self._connection.send(attempt(work, self._sources, emulated=emulated))

    def offer(self, serves: bool) -> None:
        """After a trial's answer: whether this process can take tasks that only replay."""
        self._connection.send(("offer", serves))

    def next_task(self) -> Any:
        try:
            return self._connection.recv()
        except (EOFError, OSError):
            os._exit(0)

    def wait_for_the_end(self) -> NoReturn:
        """The worker ends all of a script's processes at once, so that none sees another go."""
        while True:
            threading.Event().wait()
