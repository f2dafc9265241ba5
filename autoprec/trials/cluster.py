"""Workers on a Dask cluster.

Each Dask worker runs our tasks in a local worker process of its own, so crashes and hangs are
handled as they are on one machine.
"""

import secrets
import shutil
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from autoprec.core.errors import AutoprecError, OutOfTime
from autoprec.core.version import __version__
from autoprec.trials.pool import probe_machine
from autoprec.trials.task import Outcome, Setup, Task
from autoprec.trials.worker import Worker

try:
    import distributed
except ImportError:
    raise AutoprecError("--cluster needs Dask: install autoprec's `cluster` extra") from None

MAX_SOURCE_BYTES = 32 * 2**20
_CONNECT_SECONDS = 10
_WAIT_FOR_WORKERS_SECONDS = 300
_POLL_SECONDS = 0.5
_IDLE_SECONDS = 600


class ClusterPool:
    def __init__(self, address: str, setup: Setup, hang_timeout: float) -> None:
        self._interrupted = False
        self._session = _Session(secrets.token_hex(8), setup, hang_timeout)
        try:
            self._client = distributed.Client(
                address, timeout=_CONNECT_SECONDS, set_as_default=False
            )
        except (OSError, ValueError) as error:
            raise AutoprecError(f"no Dask scheduler answers at {address}: {error}") from None
        try:
            self._addresses = self._workers_of_one_kind(setup)
        except BaseException:
            self._client.close()
            raise
        self.size = len(self._addresses)

    def run(
        self, task: Task[Any], deadline: float | None, advance: Callable[[int], None]
    ) -> Outcome:
        # If a worker is lost, the scheduler sends its task to another of these.
        future = self._client.submit(_run, self._session, task, workers=self._addresses, pure=False)
        while True:
            try:
                outcome: Outcome = future.result(timeout=_POLL_SECONDS)
            except distributed.TimeoutError:
                if self._interrupted or (deadline is not None and time.monotonic() > deadline):
                    raise OutOfTime from None
                if set(self._addresses).isdisjoint(self._client.nthreads()):
                    raise _lost("every worker that it was using is gone") from None
            except (distributed.KilledWorker, distributed.CancelledError, OSError) as error:
                raise _lost(str(error)) from None
            else:
                advance(outcome.passes)
                return outcome

    def interrupt(self) -> None:
        self._interrupted = True

    def close(self) -> None:
        with suppress(Exception):  # the cluster may be what failed
            self._client.run(_end_session, self._session.name, on_error="ignore")
        self._client.close()

    def _workers_of_one_kind(self, setup: Setup) -> list[str]:
        """The largest group with the same hardware, so that any two runs are comparable."""
        try:
            self._client.wait_for_workers(1, timeout=_WAIT_FOR_WORKERS_SECONDS)
        except distributed.TimeoutError:
            raise AutoprecError("the Dask cluster has no workers") from None
        device = "cpu" if setup.emulated else setup.device
        probes = {
            address: self._client.submit(_kind, device, workers=[address], pure=False)
            for address in sorted(self._client.nthreads())
        }
        groups: dict[str, list[str]] = {}
        problem = "none answered"
        for address, probe in probes.items():
            try:
                groups.setdefault(probe.result(_WAIT_FOR_WORKERS_SECONDS), []).append(address)
            except Exception as error:  # whatever it is, that worker is of no use
                problem = f"{address}: {error}"
        if not groups:
            raise AutoprecError(f"no Dask worker can run autoprec {__version__} ({problem})")
        return max(groups.values(), key=len)


def _lost(reason: str) -> AutoprecError:
    return AutoprecError(f"the Dask cluster failed: {reason}. Run the command again to resume")


class _Session:
    """All that a Dask worker needs to start a local worker."""

    def __init__(self, name: str, setup: Setup, hang_timeout: float) -> None:
        self.name, self.setup, self.hang_timeout = name, setup, hang_timeout
        self.sources = _sources_beside(Path(setup.model_path)) if setup.model_path else {}

    def start(self) -> tuple[Worker, Path | None]:
        """The worker, and the folder that the code was unpacked into if it had to be."""
        if not self.setup.model_path:
            return Worker(self.setup, self.hang_timeout), None
        model = Path(self.setup.model_path)
        with suppress(OSError):  # on a shared file system, data beside the code is there too
            if all((model.parent / n).read_bytes() == text for n, text in self.sources.items()):
                return Worker(self.setup, self.hang_timeout), None
        folder = Path(tempfile.mkdtemp(prefix="autoprec-"))
        for name, text in self.sources.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(text)
        setup = self.setup.replace(model_path=str(folder / model.name))
        return Worker(setup, self.hang_timeout), folder


def _sources_beside(model: Path) -> dict[str, bytes]:
    """The model file, and the Python files that it could import from its folder."""

    def search(folder: Path) -> list[Path]:
        packages = [
            path
            for path in folder.iterdir()
            if path.is_dir() and path.name.isidentifier() and not (path / "pyvenv.cfg").exists()
        ]
        inner = (
            file for package in packages if not package.is_symlink() for file in search(package)
        )
        return [*folder.glob("*.py"), *inner]

    files = {model, *search(model.parent)}
    if sum(file.stat().st_size for file in files) > MAX_SOURCE_BYTES:
        raise AutoprecError(
            f"the Python files under {model.parent} exceed {MAX_SOURCE_BYTES // 2**20} MiB, too "
            "much to send to the cluster; move the model file to a folder of its own"
        )
    return {file.relative_to(model.parent).as_posix(): file.read_bytes() for file in files}


# What follows runs on a Dask worker.

_sessions: dict[str, tuple[Worker, Path | None]] = {}
_idle_timers: dict[str, threading.Timer] = {}
# One task at a time, however many threads Dask has: timing needs its device to itself.
_device = threading.Lock()


def _kind(device: str | None) -> str:
    return f"{probe_machine(device).name}, autoprec {__version__}"


def _run(session: _Session, task: Task[Any]) -> Outcome:
    if timer := _idle_timers.pop(session.name, None):
        timer.cancel()
    with _device:
        if session.name not in _sessions:
            _sessions[session.name] = session.start()
        try:
            return _sessions[session.name][0].run(task)
        finally:
            # A client that was killed never says that it has finished.
            timer = threading.Timer(_IDLE_SECONDS, _end_session, [session.name])
            timer.daemon = True
            _idle_timers[session.name] = timer
            timer.start()


def _end_session(name: str) -> None:
    if name not in _sessions:
        return
    worker, folder = _sessions.pop(name)
    worker.interrupt()

    def clean_up() -> None:
        with _device:
            worker.close()
        if folder:
            shutil.rmtree(folder, ignore_errors=True)

    threading.Thread(target=clean_up, daemon=True).start()  # not on Dask's event loop
