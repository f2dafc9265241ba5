"""Several workers on one machine, the study that they fill, and what a worker holds."""

import json
import os
import urllib.request

import optuna
import pytest
from optuna.storages.journal import JournalFileBackend

from autoprec.process.forking import environment
from tests.processes.support import outcome, psutil, tune, wait_until

# Each forward pass logs its process, how many models are alive in it, and whether it is timed.
LOGS_PASSES = """
import inspect, os, weakref

models = weakref.WeakValueDictionary()
plain_model = build_model

def build_model():
    model = plain_model()
    models[object()] = model[0].weight
    return model

def compute_loss(model, batch):
    frame, timed = inspect.currentframe(), False
    while frame := frame.f_back:
        timed |= frame.f_code.co_filename.endswith("timing.py")
    with open("passes.txt", "a") as log:
        print(os.getpid(), len(models), int(timed), file=log)
    return F.cross_entropy(model(batch[0]), batch[1])
"""


def passes(project):
    lines = (project / "passes.txt").read_text().splitlines()
    (project / "passes.txt").unlink()
    return [tuple(map(int, line.split())) for line in lines]


def test_two_workers_run_the_same_trials_as_one(model_file, project):
    model = model_file(LOGS_PASSES)
    options = {"precision": ["fp16-mixed", "fp16-master"], "trials": 8}
    alone = tune(model, **options)
    assert len({pid for pid, _, _ in passes(project)}) == 1
    together = tune(model, workers=2, **options)
    assert len({pid for pid, _, _ in passes(project)}) == 2

    assert len(alone.trials) >= 8
    assert outcome(together) == outcome(alone)


@pytest.mark.slow
def test_two_workers_repair_a_fault_as_one_does(cases, project):
    alone = tune(cases / "spread_features.py", steps=18)
    assert alone.findings
    assert outcome(tune(cases / "spread_features.py", steps=18, workers=2)) == outcome(alone)


def test_timing_has_the_machine_to_itself(model_file, monkeypatch):
    from autoprec.cost.timing import Time
    from autoprec.process.worker import Worker

    running, company, run = [], [], Worker.run

    def watched(self, task, *arguments):
        running.append(task)
        company.append(list(running))
        try:
            return run(self, task, *arguments)
        finally:
            running.remove(task)

    monkeypatch.setattr(Worker, "run", watched)
    result = tune(
        model_file(), target=None, device="cpu", precision="bf16-mixed", workers=2, trials=5
    )
    assert result.speed_source == "measured"
    assert any(len(tasks) == 2 for tasks in company)
    timed = [tasks for tasks in company if any(isinstance(task, Time) for task in tasks)]
    assert {len(tasks) for tasks in timed} == {1}


@pytest.mark.parametrize(
    ("fault", "options"),
    [
        (False, {"precision": ["fp16-mixed", "fp16-master"], "trials": 4}),
        (False, {"target": None, "device": "cpu", "precision": "bf16-mixed"}),
        (True, {}),
    ],
    ids=["healthy", "timed", "diagnosed"],
)
@pytest.mark.slow_after(1)
def test_a_worker_holds_one_model_outside_timing(model_file, project, fault, options):
    overflows = """
plain_batches = batches

def batches(count, seed):
    return [(x * 1e5, y) for x, y in plain_batches(count, seed)]

def plain_model():
    return nn.Sequential(nn.Linear(16, 32), nn.LayerNorm(32), nn.Linear(32, 4))
"""
    result = tune(model_file(LOGS_PASSES + (overflows if fault else "")), **options)
    assert not fault or result.findings[0].cause == "overflow"
    log = passes(project)
    assert {alive for _, alive, timed in log if not timed} == {1}
    assert {alive for _, alive, timed in log if timed} in ({1}, {2}, {1, 2})


@pytest.mark.skipif("PYTHONHASHSEED" in os.environ, reason="the caller's own choice is kept")
def test_every_process_orders_a_set_of_words_alike(model_file, project):
    tune(model_file("import sys; open('flag', 'w').write(str(sys.flags.hash_randomization))"))
    assert (project / "flag").read_text() == "0"


def test_the_users_own_wait_policy_is_left_whole(monkeypatch):
    monkeypatch.delenv("GOMP_SPINCOUNT", raising=False)  # which would overrule it
    monkeypatch.setenv("OMP_WAIT_POLICY", "ACTIVE")
    assert environment()["OMP_WAIT_POLICY"] == "ACTIVE"
    assert "GOMP_SPINCOUNT" not in environment()


def test_the_study_opens_in_optuna(model_file):
    result = tune(model_file(), trials=6, workers=2)
    storage = optuna.storages.JournalStorage(JournalFileBackend(result.study))
    study = optuna.load_study(study_name=None, storage=storage)
    recipes = [trial.user_attrs["recipe"] for trial in study.trials]
    assert recipes == [trial.recipe.to_dict() for trial in result.trials]
    assert study.best_trial.user_attrs["recipe"] == result.recipe.to_dict()


@pytest.mark.slow
def test_the_study_opens_in_optuna_dashboard(model_file, launch):
    pytest.importorskip("optuna_dashboard")
    result = tune(model_file(), trials=5)
    dashboard = launch(
        *("-c", "from optuna_dashboard._cli import main; main()", result.study),
        *("--host", "127.0.0.1", "--port", 0, "--server", "wsgiref", "--quiet"),
    )
    [listener] = wait_until(
        lambda: [c.laddr for c in dashboard.net_connections() if c.status == psutil.CONN_LISTEN]
    )
    assert listener.ip == "127.0.0.1"
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"http://127.0.0.1:{listener.port}/api/studies/0", timeout=60) as reply:
        assert len(json.load(reply)["trials"]) == len(result.trials) == 5
