"""autoprec's worker processes beside the alternatives. Linux only.

    python benchmarks/worker_processes.py

loky and pebble are measured if they are installed. Each contender serves a script of its own, which
loses a few workers to crashes, leaves one stuck in native code, and is then sent SIGKILL.
"""

import ctypes
import fcntl
import json
import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
import time
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from contextlib import suppress
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from types import ModuleType, SimpleNamespace

import psutil
from tabulate import tabulate

from autoprec.process.worker import Worker
from autoprec.trials.setup import Setup

CRASHES = 3
SECONDS_TO_DIE = 3
SECONDS_STUCK = 60  # bounded, so that even a killed benchmark leaves nothing for long
# Only the work is guarded: a second run of the script is then counted, and does no harm.
SCRIPT = """
with open("script_runs", "a") as runs:
    runs.write("x")
if __name__ == "__main__":
    import sys, worker_processes
    worker_processes.be_the_caller(sys.argv[1])
"""


def import_torch(*_):
    import_module("torch")


def crash(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def get_stuck(*_):
    if child := os.fork():  # like a DataLoader's worker in a read that never returns
        Path("pids").write_text(f"{os.getpid()} {child}")
        Path("pids").rename("stuck")
    ctypes.PyDLL(None).sleep(SECONDS_STUCK)  # PyDLL keeps the GIL
    os._exit(0)


def with_autoprec():
    worker = Worker(Setup(), hang_timeout=SECONDS_STUCK)
    return lambda job: worker.run(pickle.dumps(SimpleNamespace(execute=job)))


def with_executor(new):
    executor = new()

    def run(job):
        nonlocal executor
        try:
            executor.submit(job).result()
        except BrokenExecutor:
            if job is not crash:
                raise
            executor = new()

    return run


def preloaded():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", __name__])
    return context


def with_spawn():
    return with_executor(partial(ProcessPoolExecutor, 1, multiprocessing.get_context("spawn")))


def with_forkserver(initializer=None):
    return with_executor(partial(ProcessPoolExecutor, 1, preloaded(), initializer))


def die_with_the_caller():
    os.setpgid(0, 0)
    pipe = multiprocessing.parent_process().sentinel
    fcntl.fcntl(pipe, fcntl.F_SETOWN, -os.getpid())
    fcntl.fcntl(pipe, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(pipe, fcntl.F_SETFL, fcntl.fcntl(pipe, fcntl.F_GETFL) | os.O_ASYNC)


def with_patched_forkserver():
    """The standard library at its best: with autoprec's own tricks added."""
    unpatched = with_forkserver(die_with_the_caller)

    def run(job):
        main, method = sys.modules["__main__"], multiprocessing.get_start_method(allow_none=True)
        sys.modules["__main__"] = ModuleType("__main__")
        try:
            unpatched(job)
        finally:
            sys.modules["__main__"] = main
            multiprocessing.set_start_method(method, force=True)

    return run


def with_loky():
    return with_executor(partial(import_module("loky").ProcessPoolExecutor, 1))


def with_pebble():
    pebble = import_module("pebble")
    pool = pebble.ProcessPool(1, context=preloaded())

    def run(job):
        try:
            pool.schedule(job).result()
        except pebble.ProcessExpired:
            if job is not crash:
                raise

    return run


# What each needs installed, and what makes its function for running a job.
CONTENDERS = {
    "autoprec": ("autoprec", with_autoprec),
    "spawn": ("multiprocessing", with_spawn),
    "forkserver": ("multiprocessing", with_forkserver),
    "forkserver, patched": ("multiprocessing", with_patched_forkserver),
    "loky": ("loky", with_loky),
    "pebble on forkserver": ("pebble", with_pebble),
}


def has_preloaded(name):
    sys.exit(0 if name in sys.modules else 1)


def fork_server_is_taken():
    """Whether the program's own choice of modules to preload now comes too late."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["sched"])  # nothing else here imports it
    process = context.Process(target=has_preloaded, args=("sched",))
    process.start()
    process.join()
    return process.exitcode != 0


def be_the_caller(name):
    run, seconds = CONTENDERS[name][1](), []
    run(import_torch)
    for _ in range(CRASHES):
        start = time.perf_counter()
        run(crash)
        run(import_torch)
        seconds.append(time.perf_counter() - start)
    found = [
        median(seconds),
        Path("script_runs").read_text() != "x",
        multiprocessing.get_start_method(allow_none=True) is not None,
        fork_server_is_taken(),  # last, since it changes the two above
    ]
    Path("found").write_text(json.dumps(found))
    run(get_stuck)


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def wait_for_end(processes):
    deadline = time.monotonic() + SECONDS_TO_DIE
    while any(map(is_alive, processes)) and time.monotonic() < deadline:
        time.sleep(0.05)


def kill(processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()


def measure(name, folder):
    (folder / "script.py").write_text(SCRIPT)
    path = os.pathsep.join(str(Path(entry).resolve()) for entry in sys.path)
    with (folder / "log").open("w") as log:
        command, env = [sys.executable, "script.py", name], os.environ | {"PYTHONPATH": path}
        caller = psutil.Popen(command, cwd=folder, env=env, stderr=log)
    stuck = []
    try:
        while not (folder / "stuck").exists():
            if not is_alive(caller):
                raise SystemExit(f"{name} failed:\n{(folder / 'log').read_text()}")
            time.sleep(0.1)
        stuck = [psutil.Process(int(pid)) for pid in (folder / "stuck").read_text().split()]
        time.sleep(0.5)  # for both to reach the native call
    finally:
        family = caller.children(recursive=True)
        caller.kill()
        caller.wait()
        wait_for_end(stuck)
        survived = [is_alive(process) for process in stuck]
        kill(stuck)
        wait_for_end(family)  # resource trackers remove their semaphores as they go
        kill(family)
    seconds, *answers = json.loads((folder / "found").read_text())
    return [name, seconds, *("yes" if answer else "no" for answer in [*answers, *survived])]


def main():
    rows = []
    for name, (package, _) in CONTENDERS.items():
        if not find_spec(package):
            print(f"{package} is not installed: skipped", file=sys.stderr)
            continue
        with tempfile.TemporaryDirectory() as folder:
            rows.append(measure(name, Path(folder)))
    headers = ["", "seconds from crash to fresh worker", "runs the script again"]
    headers += ["fixes the start method", "takes the fork server"]
    headers += ["stuck worker survives", "its child survives"]
    print(tabulate(rows, headers, "github", floatfmt=".2f"))


if __name__ == "__main__":
    main()
