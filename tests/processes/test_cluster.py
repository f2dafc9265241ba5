"""A real Dask scheduler and real workers, all on 127.0.0.1."""

import json
import os
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

import autoprec
from autoprec.core.errors import OutOfTime
from autoprec.process.sources import sources_beside
from tests.processes.support import (
    QUICK_FLAGS,
    assert_all_end,
    can_mount,
    outcome,
    psutil,
    stalled_worker,
    stalling,
    tune,
    wait_until,
    was_resumed,
)

distributed = pytest.importorskip("distributed")

from autoprec.process import cluster as client_side  # noqa: E402

# Even with no dashboard, Dask serves HTTP, by default on every interface.
PRIVATE = ("--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0")
LOGS_WHERE_IT_RUNS = """
import os, sibling
from package.inner import WIDTH

with open({log!r}, "a") as log:
    print(os.getppid(), __file__, file=log)

def build_model():
    return nn.Sequential(nn.Linear(16, WIDTH), sibling.Activation(), nn.Linear(WIDTH, 4))
"""


class Cluster:
    def __init__(self, launch, folder):
        self._launch, self._folder = launch, folder
        folder.mkdir()
        contact = folder / "scheduler.json"
        self.scheduler = self._start("scheduler", "--port", 0, "--scheduler-file", contact)
        wait_until(lambda: contact.exists() and contact.read_text().strip().endswith("}"))
        self.address = json.loads(contact.read_text())["address"]
        self.workers = []

    def add_workers(self, count, *, hiding=None):
        """`hiding` is a folder that they cannot see, as on a machine of their own."""
        script = f'mount -t tmpfs none "{hiding}" && exec "$@"'
        prefix = ["unshare", "-rm", "sh", "-c", script, "sh"] if hiding else []
        flags = ("--no-nanny", "--nthreads", 1, "--local-directory", self._folder)
        self.workers += [
            self._start("worker", self.address, *flags, prefix=prefix) for _ in range(count)
        ]
        alive = [worker for worker in self.workers if worker.poll() is None]
        with distributed.Client(self.address, set_as_default=False) as client:
            client.wait_for_workers(len(alive), timeout=180)
        for process in (self.scheduler, *alive):
            sockets = process.net_connections()
            assert {s.laddr.ip for s in sockets if s.status == psutil.CONN_LISTEN} == {"127.0.0.1"}

    def owner_of(self, process):
        [owner] = [w for w in self.workers if w.pid in [p.pid for p in process.parents()]]
        return owner

    def _start(self, *words, prefix=()):
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        return self._launch(
            "-m", "dask", *words, *PRIVATE, prefix=prefix, cwd=self._folder, **quiet
        )


@pytest.fixture
def cluster(launch, project):
    return Cluster(launch, project / "cluster")


@pytest.fixture
def model(model_file, project):
    code = stalling(project) + LOGS_WHERE_IT_RUNS.format(log=str(project / "imports.txt"))
    path = model_file(code, name="code/model.py")
    (path.parent / "sibling.py").write_text("from torch.nn import GELU as Activation\n")
    (path.parent / "package").mkdir()
    (path.parent / "package/inner.py").write_text("WIDTH = 32\n")
    return path


def imports(project):
    """(the fork server, the model file's path) for each process that imported the model."""
    lines = (project / "imports.txt").read_text().splitlines()
    (project / "imports.txt").unlink()
    return [tuple(line.split(maxsplit=1)) for line in lines]


@pytest.mark.slow
def test_suites_spread_and_a_lost_worker_costs_one_retry(cluster, model, project, monkeypatch):
    apart = can_mount()
    cluster.add_workers(2, hiding=model.parent if apart else None)
    alone = tune(model, trials=8, out="alone")
    imports(project)

    suite = project / "suite.yaml"
    jobs = [{"model": "code/model.py", "name": f"seed{seed}", "seed": seed} for seed in range(3)]
    suite.write_text(json.dumps({"jobs": jobs}))
    spread = tune(suite, cluster=cluster.address)
    assert [job.status for job in spread.jobs] == ["recommended"] * 3
    seen = imports(project)
    assert len({server for server, _ in seen}) == 2
    assert all(("/cluster/" in path) == apart for _, path in seen)
    wait_until(lambda: not list((project / "cluster").rglob("sibling.py")))

    (project / "stall").touch()
    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(tune, model, trials=8, cluster=cluster.address)
        victim = cluster.owner_of(stalled_worker(project))
        family = victim.children(recursive=True)
        victim.kill()
        result = running.result()
    assert_all_end(family)
    assert len(result.trials) == 8
    assert outcome(result) == outcome(alone)
    assert result.training_steps == alone.training_steps  # only the lost trial was begun twice

    monkeypatch.setattr(client_side, "REPLACEMENT_SECONDS", 1)
    (project / "stalled").unlink()
    (project / "stall").touch()
    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(tune, model, trials=8, cluster=cluster.address, out="lost")
        cluster.owner_of(stalled_worker(project)).kill()
        with pytest.raises(autoprec.AutoprecError, match=r"every worker .* is gone"):
            running.result()
    resumed = tune(model, trials=8, out="lost")
    assert was_resumed(resumed)
    assert outcome(resumed) == outcome(alone)


@pytest.mark.slow
def test_a_replacement_for_the_last_worker_takes_over(cluster, model, project, monkeypatch):
    monkeypatch.setattr(client_side, "REPLACEMENT_SECONDS", 180)
    cluster.add_workers(1)
    (project / "stall").touch()
    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(tune, model, cluster=cluster.address)
        worker = stalled_worker(project)
        # As a job scheduler does it: every process gets the signal, the trial's first.
        for process in (worker, worker.parent(), cluster.workers[0]):
            process.kill()
        cluster.workers[0].wait()
        cluster.add_workers(1)
        result = running.result()
    assert {path for _, path in imports(project)} == {str(model)}  # shared, so it ran in place
    assert outcome(result) == outcome(tune(model, out="alone"))


@pytest.mark.slow
def test_a_killed_client_frees_the_cluster(cluster, model, project, launch):
    cluster.add_workers(1)
    (project / "stall").touch()
    client = launch("-m", "autoprec", "tune", model, *QUICK_FLAGS, "--cluster", cluster.address)
    worker = stalled_worker(project)
    os.kill(client.pid, signal.SIGKILL)
    assert_all_end([worker])
    assert was_resumed(tune(model, cluster=cluster.address))


@pytest.mark.slow
def test_accidents_and_errors_come_back_as_they_do_locally(cluster, model_file):
    cluster.add_workers(1)
    with pytest.raises(autoprec.AutoprecError, match=r"^model\.py:\d+: .*ZeroDivisionError"):
        tune(model_file("1 / 0"), cluster=cluster.address)
    exits = """
        import os

        def compute_loss(model, batch):
            if torch.is_autocast_enabled("cpu"):
                os._exit(5)
            return F.cross_entropy(model(batch[0]), batch[1])
    """
    modes = ["fp16-mixed", "fp16-master"]
    result = tune(model_file(exits), precision=modes, cluster=cluster.address)
    assert result.recipe.precision == "fp16-master"
    assert "status 5" in result.findings[0].message


@pytest.mark.slow
def test_a_scheduler_that_dies_is_an_error(cluster, model, project):
    cluster.add_workers(1)
    (project / "stall").touch()
    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(tune, model, cluster=cluster.address)
        worker = stalled_worker(project)
        cluster.scheduler.kill()
        with pytest.raises(autoprec.AutoprecError, match="the Dask cluster failed"):
            running.result()
    assert_all_end([worker])


def test_a_cluster_with_no_workers_is_waited_for_only_so_long(cluster, model, monkeypatch):
    with pytest.raises(OutOfTime):
        tune(model, cluster=cluster.address, budget="0.5s")
    monkeypatch.setattr(client_side, "FIRST_WORKER_SECONDS", 0.2)
    with pytest.raises(autoprec.AutoprecError, match="no worker joined"):
        tune(model, cluster=cluster.address)


def test_no_scheduler_is_an_error(model, monkeypatch):
    monkeypatch.setattr(client_side, "CONNECT_SECONDS", 0.5)
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{reserved.getsockname()[1]}"
        with pytest.raises(autoprec.AutoprecError, match=f"no Dask scheduler answers at {address}"):
            tune(model, cluster=address)


def test_only_importable_python_files_are_shipped(model, project):
    folder = model.parent
    for name in ("secrets.env", ".git/hook.py", "venv/pyvenv.cfg", "venv/lib/x.py", "../far/y.py"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    (folder / "linked").symlink_to(project / "far")
    (folder / "loop").symlink_to(folder)
    (folder / "broken.py").symlink_to("nowhere")
    shipped = {"model.py", "sibling.py", "package/inner.py", "linked/y.py"}
    assert sources_beside(model).keys() == shipped
