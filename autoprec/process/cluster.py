"""Workers on a Dask cluster, from the client's side."""

import pickle
import secrets
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from autoprec.core.errors import AutoprecError
from autoprec.core.version import __version__
from autoprec.process.messages import Outcome, Watch, WorkerBug
from autoprec.process.sources import sources_beside
from autoprec.trials.basic_tasks import Probe
from autoprec.trials.setup import Setup
from autoprec.trials.task import Task

try:
    import distributed
except ImportError:
    raise AutoprecError("--cluster needs Dask: install autoprec's `cluster` extra") from None

from autoprec.process import node

CONNECT_SECONDS = 10
FIRST_WORKER_SECONDS = 300
REPLACEMENT_SECONDS = 15
_REPLY_SECONDS = 60
_POLL_SECONDS = 0.2


class ClusterPool:
    """Keeps to workers of one kind, so that any two runs are comparable."""

    def __init__(self, address: str, setup: Setup, hang_timeout: float, watch: Watch) -> None:
        self._spec = node.WorkerSpec(
            name=f"autoprec-{secrets.token_hex(8)}",
            version=__version__,
            setup=setup,
            hang_timeout=hang_timeout,
            folder=str(Path.cwd()),
            sources=sources_beside(Path(setup.model_path)) if setup.model_path else {},
            probe=pickle.dumps(Probe()),
        )
        # A Dask worker keeps the job open for as long as its future here is held.
        self._openings: dict[str, distributed.Future[str]] = {}
        self._kinds: dict[str, str | None] = {}
        self._kind: str | None = None
        self._problem = ""
        self._calling = threading.Lock()
        try:
            self._client = distributed.Client(
                address, timeout=CONNECT_SECONDS, set_as_default=False
            )
        except Exception as error:  # whatever listens there may answer anything
            raise AutoprecError(f"no Dask scheduler answers at {address}: {error}") from None
        try:
            self._choose_kind(watch)
        except BaseException:
            self.close()
            raise

    @property
    def size(self) -> int:
        return max(1, len(self._roll_call()))

    def run(self, task: Task[Any], watch: Watch) -> Outcome:
        request, outcome = pickle.dumps(task), None
        while outcome is None:
            outcome = self._run_on(self._wait_for_workers(watch), request, watch)
        watch.advance(outcome.passes)
        return outcome

    def close(self) -> None:
        with suppress(Exception):  # the cluster may be what failed
            self._client.close(timeout=CONNECT_SECONDS)

    def _run_on(self, addresses: set[str], request: bytes, watch: Watch) -> Outcome | None:
        """None if all are lost. Until then, the scheduler retries a lost worker's task."""
        with _talking():
            future = self._client.submit(
                node.run, self._spec.name, request, workers=sorted(addresses), pure=False
            )
        while not addresses.isdisjoint(self._roll_call()):
            watch.check()
            with _talking(), suppress(distributed.TimeoutError):
                outcome: Outcome = future.result(timeout=_POLL_SECONDS)
                return outcome
        return None

    def _choose_kind(self, watch: Watch) -> None:
        """That of the largest group among the workers that are there at the start."""
        give_up = time.monotonic() + FIRST_WORKER_SECONDS
        while True:
            self._roll_call()
            if self._openings and self._openings.keys() == self._kinds.keys():
                break
            if not self._openings and time.monotonic() > give_up:
                raise AutoprecError(f"no worker joined the cluster in {FIRST_WORKER_SECONDS} s")
            watch.check()
            time.sleep(_POLL_SECONDS / 4)
        kinds = Counter(sorted(filter(None, self._kinds.values())))
        if not kinds:
            raise AutoprecError(f"no Dask worker can run autoprec {__version__} ({self._problem})")
        self._kind = kinds.most_common(1)[0][0]

    def _wait_for_workers(self, watch: Watch) -> set[str]:
        """A nanny or a job queue may replace the workers that were lost."""
        give_up = time.monotonic() + REPLACEMENT_SECONDS
        while not (addresses := self._roll_call()):
            if time.monotonic() > give_up and self._openings.keys() == self._kinds.keys():
                raise _failed("every worker that it was using is gone")
            watch.check()
            time.sleep(_POLL_SECONDS)
        return addresses

    def _roll_call(self) -> set[str]:
        """The workers of the chosen kind. The job is opened on any that has just joined."""
        with self._calling, _talking():
            present = set(self._client.nthreads(callback_timeout=_REPLY_SECONDS))
            for address in self._openings.keys() - present:
                del self._openings[address]
                self._kinds.pop(address, None)
            for address in present - self._openings.keys():
                key = f"{self._spec.name}-{secrets.token_hex(4)}"
                self._openings[address] = self._client.submit(
                    node.open_job, self._spec, key, key=key, workers=[address], priority=1
                )
            for address, opening in self._openings.items():
                if address not in self._kinds and opening.done():
                    try:
                        self._kinds[address] = opening.result(timeout=CONNECT_SECONDS)
                    except Exception as error:  # whatever it is, that worker is of no use
                        self._kinds[address], self._problem = None, f"{address}: {error}"
            return {address for address, kind in self._kinds.items() if kind and kind == self._kind}


@contextmanager
def _talking() -> Iterator[None]:
    """Dask has many ways to say that its scheduler or its workers are gone."""
    try:
        yield
    except (AutoprecError, WorkerBug):
        raise
    except Exception as error:
        reason = " ".join(str(error).split())
        raise _failed(f"{type(error).__name__}: {reason:.300}") from None


def _failed(reason: str) -> AutoprecError:
    return AutoprecError(f"the Dask cluster failed ({reason}); run the command again to resume")
