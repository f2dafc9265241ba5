"""Real processes, and waiting for what they do."""

import json
import os
import time
from contextlib import suppress
from pathlib import Path

import pytest

import autoprec

psutil = pytest.importorskip("psutil")

# Trials signal to the test through files in the working folder.
QUICK = {"target": "t4", "precision": "fp16-mixed", "steps": 12, "keep": "."}
QUICK_FLAGS = [word for name, value in QUICK.items() for word in (f"--{name}", str(value))]

# While a file `stall` exists, the 6th training pass of a half-precision trial creates `stalled`
# and never returns. It waits in C, holding the GIL, where no Python handler or thread can run.
STALLS = """
import ctypes, os, pathlib

def compute_loss(model, batch):
    logits = model(batch[0])
    model.passes = getattr(model, "passes", 0) + torch.is_grad_enabled()
    signals = pathlib.Path({folder!r})
    if model.passes == 6 and logits.dtype == torch.float16:
        try:
            (signals / "stall").unlink()
        except FileNotFoundError:
            pass
        else:
            (signals / "pid").write_text(str(os.getpid()))
            (signals / "pid").rename(signals / "stalled")
            while True:
                ctypes.PyDLL(None).sleep(600)
    return F.cross_entropy(logits, batch[1])
"""


def stalling(folder):
    """Code for a model file that stalls once for each time that `stall` is created."""
    return STALLS.format(folder=str(folder))


def stalled_worker(folder):
    wait_until((folder / "stalled").exists)
    return psutil.Process(int((folder / "stalled").read_text()))


def tune(model, **options):
    return autoprec.tune(model, progress=False, **(QUICK | options))


def outcome(result):
    """What must not depend on where, or in how many sittings, the trials ran."""
    return result.status, result.recipe, result.trials, result.evidence


def was_resumed(result):
    return any(note.startswith("Resumed") for note in result.notes)


def journal_of(folder):
    path = Path(folder) / ".resume.jsonl"
    return [json.loads(line) for line in path.read_text().split("\n") if line]


def wait_until(condition, seconds=180):
    give_up = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < give_up, "it never happened"
        time.sleep(0.02)
    return value


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def assert_all_end(processes):
    try:
        wait_until(lambda: not any(map(is_alive, processes)), seconds=30)
    finally:
        kill(processes)


def kill(processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()


def can_mount():
    """Whether a process can have file systems of its own, which vanish with it."""
    return os.system("unshare -rm mount -t tmpfs none /tmp 2> /dev/null") == 0
