"""Making a trial's sandbox, starting a command in it, and ending it."""

import json
import os
import signal
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from autoprec.core.files import writing
from autoprec.sandbox import caches, layers, mechanisms, tls, trackers
from autoprec.sandbox.cell_plan import VARIABLE, CellPlan, Mechanism
from autoprec.sandbox.keeper import Keeper, remove
from autoprec.sandbox.supervisor import Supervisor

_SYSTEM = ("/dev", "/proc", "/sys")
# A library that only looks for a desktop would connect to it.
_DESKTOP = ("DISPLAY", "WAYLAND_DISPLAY", "DBUS_SESSION_BUS_ADDRESS")
_TAIL_BYTES = 64 * 1024


class Cell:
    """One trial's sandbox, from outside. A process with this environment can enter it."""

    def __init__(self, plan: CellPlan, environment: Mapping[str, str]) -> None:
        real, variables = caches.prepare(environment, Path(plan.folder))
        self.plan = plan._replace(unprotected=[*plan.unprotected, *real])
        variables |= tls.prepare(plan, environment) | trackers.switches(plan)
        own = {name: value for name, value in environment.items() if name not in _DESKTOP}
        self.environment = own | variables | {"PWD": plan.folder, VARIABLE: json.dumps(self.plan)}
        self._supervisor = Supervisor(self.plan)

    def close(self) -> None:
        self._supervisor.close()
        remove(Path(self.plan.trial))


class Sandboxed:
    """One start of a command."""

    def __init__(self, cell: Cell, command: Sequence[str]) -> None:
        self.plan, self._cell = cell.plan, cell
        self._log = Path(cell.plan.trial, "output")
        self._ending: tuple[int, str] | None = None
        with self._log.open("ab") as log:
            self._keeper = Keeper(Path(cell.plan.trial), command, cell.environment, log)

    def poll(self) -> int | None:
        """The exit status, negative for a signal, or None while the command runs."""
        return self._ending[0] if self._ending else self._keeper.poll()

    def output(self) -> str:
        """The end of what the command has printed so far."""
        if self._ending:
            return self._ending[1]
        try:
            with self._log.open("rb") as log:
                log.seek(max(0, log.seek(0, os.SEEK_END) - _TAIL_BYTES))
                return log.read().decode(errors="replace")
        except FileNotFoundError:  # a signal ended the keeper, which cleaned up
            return ""

    def close(self) -> None:
        """Kill every process of the command, and delete what they wrote."""
        if not self._ending:
            status = self.poll()
            self._ending = (-signal.SIGKILL if status is None else status, self.output())
            layers.spare_unchanged(self.plan)
            self._keeper.close()
            self._cell.close()


class Sandbox:
    """For trials in `folder`. Each sees the user's files, and changes only its own copy."""

    def __init__(
        self, folder: Path, shared: Path, keep: Sequence[str] = (), hosts: Sequence[str] = ()
    ) -> None:
        self._folder, self._shared = folder.resolve(), shared.resolve()
        self._keep, self._hosts = keep, list(hosts)
        self.exchange = Path(tempfile.mkdtemp(prefix="x", dir=self._shared))
        self.mechanism: Mechanism = mechanisms.choose(self._failure)

    def cell(self, environment: Mapping[str, str], mechanism: Mechanism | None = None) -> Cell:
        with writing(self._shared):
            trial = tempfile.mkdtemp(prefix="t", dir=self._shared)
            real = [*_SYSTEM, trial, str(self.exchange), *self._keep]
            places = str(self._folder), str(self._shared), trial
            return Cell(
                CellPlan(mechanism or self.mechanism, *places, real, self._hosts), environment
            )

    def start(self, command: Sequence[str], environment: Mapping[str, str]) -> Sandboxed:
        return Sandboxed(self.cell(environment), command)

    def _failure(self, mechanism: Mechanism) -> str | None:
        probe = Sandboxed(self.cell(os.environ, mechanism), ["cat", os.devnull])
        while (status := probe.poll()) is None:
            time.sleep(0.005)
        probe.close()
        reason = probe.output().strip().removeprefix("cannot start cat: ")
        return (reason or f"exit status {status}") if status else None
