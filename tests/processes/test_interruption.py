"""Signals and budgets: nothing is left running, nothing finished is lost, nothing is overstated."""

import json
import os
import random
import signal
import subprocess
import time

import pytest

from autoprec.core.errors import OutOfTime
from autoprec.jobs.progress import Progress
from autoprec.process.journal import Journal
from tests.processes.support import (
    QUICK_FLAGS,
    assert_all_end,
    journal_of,
    outcome,
    stalled_worker,
    stalling,
    tune,
    wait_until,
    was_resumed,
)

TUNE = ("-m", "autoprec", "tune", "model.py", *QUICK_FLAGS, "--json")
OUT = "reports/model-t4"
SIGNALS = [signal.SIGINT, signal.SIGTERM, signal.SIGKILL]

# Stuck like this, a DataLoader's workers never notice that their parent has gone.
STUCK_LOADER = """
def stuck(batch):
    ctypes.PyDLL(None).sleep(600)

loader = iter(torch.utils.data.DataLoader(range(8), num_workers=2, collate_fn=stuck))
"""


def assert_ends_cleanly(process, number):
    family = process.children(recursive=True)
    os.killpg(process.pid, number)
    stdout, stderr = process.communicate(timeout=60)
    assert_all_end(family)
    assert "Traceback" not in stderr
    if number != signal.SIGKILL:
        assert process.returncode == 130
        assert json.loads(stdout)["status"] == "interrupted"


@pytest.fixture
def interrupted(project, monkeypatch):
    """Tunes from Python, with a Ctrl-C as the soak begins."""

    def stage(self, description, passes_left):
        if description.startswith("soaking"):
            signal.raise_signal(signal.SIGINT)

    def run(model, **options):
        before = signal.signal(signal.SIGINT, signal.default_int_handler)
        with monkeypatch.context() as patch:
            patch.setattr(Progress, "stage", stage)
            with pytest.raises(KeyboardInterrupt):
                tune(model, **options)
        signal.signal(signal.SIGINT, before)

    return run


@pytest.mark.parametrize(
    "number", [signal.SIGINT, pytest.param(signal.SIGTERM, marks=pytest.mark.slow), signal.SIGKILL]
)
@pytest.mark.slow_after(1)
def test_a_signal_in_mid_trial_leaves_nothing_running_and_resumes(
    model_file, project, launch, number
):
    model = model_file(stalling(project) + STUCK_LOADER)
    (project / "stall").touch()
    process = launch(*TUNE)
    assert len(stalled_worker(project).children()) >= 2  # the DataLoader's
    assert_ends_cleanly(process, number)
    assert not (project / OUT / "baseline.yaml").exists()

    resumed, fresh = tune(model), tune(model, out="fresh")
    assert outcome(resumed) == outcome(fresh)
    assert resumed.status == "recommended"
    assert resumed.training_steps <= fresh.training_steps - 12  # the reference, at least


@pytest.mark.parametrize("number", SIGNALS)
@pytest.mark.slow_after(1)
def test_a_signal_at_start_up_leaves_nothing_running(model_file, launch, number):
    model_file()
    process = launch(*TUNE)
    wait_until(process.children)  # the fork server, which is still importing torch
    assert_ends_cleanly(process, number)


def test_a_worker_that_is_killed_with_its_job_is_not_remembered_as_an_accident(
    model_file, project, monkeypatch
):
    model = model_file("""
        import os

        def compute_loss(model, batch):
            model.passes = getattr(model, "passes", 0) + 1
            if model.passes == 6 and os.path.exists("preempted"):
                os.unlink("preempted")
                os.kill(os.getpid(), 9)
            return F.cross_entropy(model(batch[0]), batch[1])
    """)
    put = Journal.put

    def go_down_too(self, task, answer, sources):
        put(self, task, answer, sources)
        if not (project / "preempted").exists():
            raise KeyboardInterrupt

    (project / "preempted").touch()
    with monkeypatch.context() as patch:
        patch.setattr(Journal, "put", go_down_too)
        with pytest.raises(KeyboardInterrupt):
            tune(model)
    assert outcome(tune(model)) == outcome(tune(model, out="fresh"))


@pytest.mark.slow
def test_a_kill_while_saving_keeps_the_old_baseline_and_every_trial(model_file, project, launch):
    model = model_file()
    fresh = tune(model, seed=0, out="fresh")
    tune(model, seed=1)
    before = (project / OUT / "baseline.yaml").read_bytes()
    # With no `__main__` guard, as people write scripts.
    (project / "script.py").write_text(
        "import os, sys, autoprec\n"
        "def die(event, arguments):\n"
        "    if event == 'os.rename' and str(arguments[1]).endswith('baseline.yaml'):\n"
        "        os.kill(os.getpid(), 9)\n"
        "sys.addaudithook(die)\n"
        "autoprec.tune('model.py', target='t4', precision='fp16-mixed', steps=12)\n"
    )
    assert launch("script.py").wait(180) == -signal.SIGKILL
    assert (project / OUT / "baseline.yaml").read_bytes() == before

    resumed = tune(model)
    assert outcome(resumed) == outcome(fresh)
    assert resumed.training_steps == 0
    assert not list((project / OUT).glob(".*.tmp"))
    assert not was_resumed(tune(model))  # a finished run is not replayed


@pytest.mark.slow
@pytest.mark.parametrize("number", SIGNALS)
def test_signals_at_random_moments_never_change_the_answer(model_file, project, launch, number):
    fresh, moments = tune(model_file(), trials=40, out="fresh"), random.Random(number)
    for _ in range(4):
        process = launch(*TUNE, "--trials", 40)
        wait_until(process.children)
        with pytest.raises(subprocess.TimeoutExpired):  # noqa: PT012 - one of two ways to wait
            if moments.random() < 0.7:
                next(line for line in process.stderr if "seed" in line)
            process.communicate(timeout=moments.uniform(0, 0.3))
        assert_ends_cleanly(process, number)
    assert outcome(tune("model.py", trials=40)) == outcome(fresh)


@pytest.mark.parametrize("change", ["model", "sibling", "late import", "option", "budget"])
@pytest.mark.slow_after(2)
def test_only_the_same_job_resumes(model_file, project, interrupted, change):
    for name in ("sibling", "late import"):
        (project / f"{name.replace(' ', '_')}.py").write_text("SCALE = 1.0\n")
    model = model_file("""
        import sibling

        def evaluate(model, batches):
            import late_import
            return late_import.SCALE * sibling.SCALE
    """)
    interrupted(model)
    options = {"option": {"tolerance": 0.02}, "budget": {"budget": "1h"}}.get(change, {})
    if not options:
        with (project / f"{change.replace(' ', '_')}.py").open("a") as file:
            file.write("SCALE = 2.0\n")
    assert was_resumed(tune(model, **options)) == (change == "budget")


def test_a_torn_journal_loses_only_its_last_trial(model_file, project, interrupted):
    model = model_file()
    interrupted(model)
    finished, journal = len(journal_of(OUT)), project / OUT / ".resume.jsonl"
    journal.write_bytes(journal.read_bytes()[:-40] + b"\0\xff")
    result = tune(model)
    assert f"Resumed: {finished - 1} finished runs not repeated." in result.notes
    assert result.status == "recommended"


def test_the_budget_ends_a_trial_and_nothing_unconfirmed_is_saved(model_file, project, monkeypatch):
    model = model_file(stalling(project))
    fresh = tune(model, out="fresh")
    stalled = []

    def advance(self, passes):
        """The hour passes in the middle of the soak."""
        if getattr(self, "confirming", False) and not stalled:
            stalled.append(True)
            self.started = time.monotonic() - 3600 + 1

    def stage(self, description, passes_left):
        if description.startswith("soaking"):
            (project / "stall").touch()
            self.confirming = True

    with monkeypatch.context() as patch:
        patch.setattr(Progress, "stage", stage)
        patch.setattr(Progress, "advance", advance)
        result = tune(model, budget="1h")

    assert (result.status, result.recipe, result.baseline) == ("inconclusive", None, None)
    assert "budget" in result.summary
    [row] = [row for row in result.candidates if row.precision == "fp16-mixed"]
    assert (row.status, row.reason) == ("passed", "not confirmed")
    assert not (project / OUT / "baseline.yaml").exists()
    (project / "stall").unlink(missing_ok=True)
    resumed = tune(model)
    assert was_resumed(resumed)
    assert outcome(resumed) == outcome(fresh)


def test_the_budget_ends_a_model_file_that_never_loads(model_file):
    with pytest.raises(OutOfTime, match="loading"):
        tune(model_file("import time; time.sleep(600)"), budget="0.5s")


def test_a_script_needs_no_main_guard_and_keeps_multiprocessing_to_itself(
    model_file, project, launch
):
    model_file()
    (project / "script.py").write_text(
        "import multiprocessing, psutil, autoprec\n"
        "print('started')\n"
        "print(autoprec.tune('model.py', target='t4', precision='fp16-mixed', steps=12).status)\n"
        "multiprocessing.set_start_method('spawn')\n"
        "print(len(psutil.Process().children(recursive=True)))\n"
    )
    process = launch("script.py")
    family = wait_until(process.children)
    stdout, stderr = process.communicate(timeout=180)
    assert stdout.split() == ["started", "recommended", "1"], stderr  # only the fork server is left
    assert_all_end(family)


def test_a_bug_in_autoprec_exits_with_4(model_file, command):
    sabotage = "import autoprec.trials.profile as p; p.Profile = None"
    done = command("tune", model_file(sabotage), *QUICK_FLAGS, "--json")
    assert (done.returncode, done.json["status"]) == (4, "bug")
    assert "profile.py" in done.stderr
