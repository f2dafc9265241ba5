"""What runs on a Dask worker.

It hands each task to a worker process of its own, so that crashes and hangs are handled as they are
on one machine. Neither it nor the scheduler imports torch.
"""

import shutil
import sys
import threading
import time
import traceback
from contextlib import closing
from dataclasses import dataclass
from functools import cache
from importlib.metadata import version
from pathlib import Path

import distributed

from autoprec.core.errors import AutoprecError
from autoprec.core.files import writing
from autoprec.core.version import __version__
from autoprec.hardware.devices import Hardware
from autoprec.process.messages import Outcome, Watch, WorkerBug
from autoprec.process.sources import are_in, unpack
from autoprec.process.worker import Worker
from autoprec.trials.setup import Setup

_POLL_SECONDS = 0.2
_PROBE_TIMEOUT = 300.0
_SECONDS_TO_OUTLIVE_AN_ACCIDENT = 1.0


@dataclass(frozen=True)
class WorkerSpec:
    """All that it takes to start a worker process for one model."""

    name: str
    version: str
    setup: Setup
    hang_timeout: float
    folder: str
    """The client's working folder."""
    sources: dict[str, bytes]
    probe: bytes


_workers: dict[str, Worker] = {}
# One task at a time, however many threads Dask has: timing needs its device to itself.
_device = threading.Lock()


def open_job(spec: WorkerSpec, key: str) -> str:
    """Say what kind of worker this is, and keep the job until Dask forgets this call's `key`.

    It does so when the client closes, and also when the client is killed.
    """
    if spec.version != __version__:
        raise AutoprecError(f"it has autoprec {__version__}")
    with _device:
        kind = _kind(spec.probe, "cpu" if spec.setup.emulated else spec.setup.device)
    dask_worker = distributed.get_worker()
    copy = Path(dask_worker.local_directory).resolve() / spec.name
    worker = _workers[spec.name] = _worker_for(spec, copy)

    def close_when_forgotten() -> None:
        while key in dask_worker.state.tasks:
            time.sleep(_POLL_SECONDS)
        _workers.pop(spec.name, None)
        with _device:
            worker.close()
        shutil.rmtree(copy, ignore_errors=True)

    threading.Thread(target=close_when_forgotten, daemon=True).start()
    return kind


def run(name: str, request: bytes) -> Outcome:
    def open_worker() -> Worker:
        if worker := _workers.get(name):
            return worker
        raise AutoprecError("a Dask worker lost the job; run the command again to resume")

    def check() -> None:
        open_worker()

    with _device:
        worker = open_worker()
        if not worker.setup.emulated:  # even idle, another job's process holds GPU memory
            for other in set(_workers.values()) - {worker}:
                other.close()
        try:
            outcome = worker.run(request, Watch(check))
        except (AutoprecError, WorkerBug):
            raise
        except Exception:  # the client would blame the cluster
            raise WorkerBug(traceback.format_exc()) from None
    if outcome.is_accident:  # if this whole machine is going down, the task deserves its retry
        time.sleep(_SECONDS_TO_OUTLIVE_AN_ACCIDENT)
    return outcome


@cache
def _kind(probe: bytes, device: str | None) -> str:
    with closing(Worker(Setup(device=device), _PROBE_TIMEOUT)) as worker:
        hardware = worker.run(probe).answer
    if not isinstance(hardware, Hardware):
        raise AutoprecError("probing its hardware failed")
    return f"{hardware.name}, torch {version('torch')}, Python {sys.version_info[:2]}"


def _worker_for(spec: WorkerSpec, copy: Path) -> Worker:
    setup, folder = spec.setup, Path(spec.folder)
    # On a shared file system the code runs where it is, with the data beside it.
    if setup.model_path and not are_in(Path(setup.model_path).parent, spec.sources):
        with writing(copy):
            unpack(spec.sources, copy)
        setup, folder = setup.replace(model_path=str(copy / Path(setup.model_path).name)), copy
    return Worker(setup, spec.hang_timeout, folder if folder.is_dir() else None)
