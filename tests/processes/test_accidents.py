"""A trial that takes its process down costs that trial, and no more."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

import autoprec
from tests.processes.support import QUICK_FLAGS, outcome, stalled_worker, stalling, tune

FAILS_UNDER_AUTOCAST = """
import ctypes, os, resource, signal, sys, time

resource.setrlimit(resource.RLIMIT_CORE, (0, 0))

def compute_loss(model, batch):
    model.passes = getattr(model, "passes", 0) + torch.is_grad_enabled()
    if model.passes == {at} and torch.is_autocast_enabled("cpu"):
        {accident}
    return F.cross_entropy(model(batch[0]), batch[1])
"""

FITS_IN_HALF = """
ROOM = ROOM_TO_VALIDATE = 32 * 4 * 2  # a batch's logits, in half precision

def compute_loss(model, batch):
    logits = model(batch[0].view(-1, 16))
    if logits.nbytes > (ROOM if torch.is_grad_enabled() else ROOM_TO_VALIDATE):
        raise torch.OutOfMemoryError(f"Tried to allocate {logits.nbytes} bytes")
    if torch.is_grad_enabled():
        with open("passes.txt", "a") as log:
            print(logits.dtype, len(logits), file=log)
    return F.cross_entropy(logits, batch[1].view(-1))
"""

ONE_SAMPLE_EACH = """
def train_data():
    return [(x[None], y[None]) for x, y in batches(30, seed=1)]

def val_data():
    return [(x[None], y[None]) for x, y in batches(3, seed=2)]
"""


@pytest.mark.parametrize(
    ("accident", "at", "cause", "reason"),
    [
        ("raise torch.OutOfMemoryError('no room')", 6, "out-of-memory", "out of memory"),
        ("torch.empty(2**50)", 6, "out-of-memory", "out of memory"),
        ("os.kill(os.getpid(), signal.SIGKILL)", 6, "out-of-memory", "killed"),
        ("ctypes.string_at(0)", 6, "crash", "SIGSEGV"),
        ("ctypes.string_at(0)", 1, "crash", "SIGSEGV"),  # while it is timed, before any trial
        ("sys.exit(0)", 6, "exit", "sys.exit"),
        ("os._exit(0)", 6, "exit", "exited"),
        ("ctypes.PyDLL(None).sleep(600)", 6, "hang", "hung"),
    ],
)
@pytest.mark.slow_after(3)
def test_the_search_goes_on_to_another_mode(model_file, accident, at, cause, reason):
    model = model_file(FAILS_UNDER_AUTOCAST.format(accident=accident, at=at))
    patience = 6 if cause == "hang" else 600
    result = tune(model, precision=["fp16-mixed", "fp16-master"], trials=3, hang_timeout=patience)

    assert (result.status, result.recipe.precision) == ("recommended", "fp16-master")
    [row] = [row for row in result.candidates if row.precision == "fp16-mixed"]
    assert row.status == "failed"
    assert reason in row.reason
    assert (cause, "fp16-mixed") in [(found.cause, found.precision) for found in result.findings]


def test_a_batch_that_fits_only_in_half_is_split_on_both_sides(model_file, project):
    result = tune(model_file(FITS_IN_HALF))

    assert result.status == "recommended"
    assert abs(result.evidence.gap) < 0.01
    passes = (project / "passes.txt").read_text().splitlines()
    paired = 12 * 2  # steps and pieces
    assert passes.count("torch.float32 16") >= paired
    assert passes.count("torch.float16 16") >= paired
    assert passes.count("torch.float16 32") >= 12  # the soak trains as the user will
    assert any("split in 2" in note for note in result.notes)


@pytest.mark.slow
def test_a_batch_that_cannot_be_split_leaves_accuracy_open(model_file, project, command):
    model = model_file(f"{FITS_IN_HALF}{ONE_SAMPLE_EACH}ROOM_TO_VALIDATE *= 2")
    done = command("tune", model, *QUICK_FLAGS, "--json")

    assert (done.returncode, done.json["status"]) == (3, "inconclusive")
    assert done.json["baseline"] is None
    assert not list(project.rglob("baseline.yaml"))
    [row] = [row for row in done.json["candidates"] if row["precision"] == "fp16-mixed"]
    assert row["performance"]["step_ms"] > 0
    assert row["headroom"] > 2
    assert "out of memory" in done.json["summary"]


def test_half_precision_is_not_blamed_when_fp32_cannot_even_validate(model_file):
    result = tune(model_file(FITS_IN_HALF + ONE_SAMPLE_EACH))
    assert (result.status, result.baseline) == ("inconclusive", None)


def test_an_accident_in_fp32_is_an_error_and_is_tried_again_next_time(model_file, project):
    model = model_file("""
        import os

        def compute_loss(model, batch):
            model.passes = getattr(model, "passes", 0) + 1
            if model.passes == 6 and os.path.exists("broken"):
                os.unlink("broken")
                os._exit(7)
            return F.cross_entropy(model(batch[0]), batch[1])
    """)
    (project / "broken").touch()
    with pytest.raises(autoprec.AutoprecError, match=r"fp32.*exited with status 7"):
        tune(model)
    assert tune(model).status == "recommended"


@pytest.mark.parametrize("victim", ["worker", "fork server"])
@pytest.mark.slow_after(1)
def test_a_process_ended_from_outside_is_not_held_against_the_recipe(model_file, project, victim):
    model = model_file(stalling(project))
    undisturbed = tune(model)
    (project / "stall").touch()
    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(tune, model)
        worker = stalled_worker(project)
        os.kill(worker.pid if victim == "worker" else worker.ppid(), signal.SIGTERM)
        assert outcome(running.result()) == outcome(undisturbed)


def test_code_edited_during_a_run_is_not_compared_with_the_old(model_file, project):
    edit = "open(__file__, 'a').write('\\nLR = 1'); os._exit(1)"
    model = model_file(FAILS_UNDER_AUTOCAST.format(accident=edit, at=6))
    with pytest.raises(autoprec.AutoprecError, match=r"model\.py changed during the run"):
        tune(model, precision=["fp16-mixed", "fp16-master"], trials=3)
    assert not list(project.rglob("baseline.yaml"))
