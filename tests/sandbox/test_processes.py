import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from autoprec.core.errors import AutoprecError
from autoprec.sandbox import landlock, libc, mechanisms
from autoprec.sandbox.launch import Sandbox
from autoprec.sandbox.scratch import scratch_folder

REPOSITORY = Path(__file__).parents[2]
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")

ORPHAN = """
    if os.fork() == 0:
        os.setsid()
        if os.fork() == 0:
            print(os.getpid(), "started")
            time.sleep(600)
        os._exit(0)
    time.sleep(600)
"""


@pytest.mark.parametrize("mechanism", ["mirror"])
def test_exit_status_and_output(trials):
    ends = {
        "print(repr(sys.stdin.read())); sys.exit(3)": (3, "''"),
        "print('last', file=sys.stderr); os.kill(os.getpid(), 15)": (-15, "last"),
    }
    for code, (status, text) in ends.items():
        trial = trials.start(code)
        trials.wait_until(lambda trial=trial: trial.poll() is not None)
        assert (trial.poll(), trial.output().strip()) == (status, text)
    trials.wait_for(trials.start(command=["no-such-program"]), "cannot start no-such-program")


@linux_only
@pytest.mark.parametrize("mechanism", ["overlay", "mirror"])
def test_close_kills_an_orphan_in_its_own_session(trials):
    trial = trials.start(ORPHAN)
    trials.wait_for(trial, "started")
    orphan = psutil.Process(int(trial.output().split()[0]))
    trial.close()
    assert not orphan.is_running()


@linux_only
@pytest.mark.parametrize("mechanism", ["mirror"])
def test_killing_the_owner_kills_the_trial_and_removes_the_scratch(trials):
    owner = trials.script(f"""
        from autoprec.sandbox.launch import Sandbox
        from autoprec.sandbox.scratch import scratch_folder
        with scratch_folder() as shared:
            code = "import os, time\\nif True:" + {ORPHAN!r}
            trial = Sandbox(Path.cwd(), shared).start([sys.executable, "-uc", code], os.environ)
            while "started" not in trial.output():
                assert trial.poll() is None
                time.sleep(0.01)
            print(trial.output().split()[0], shared, flush=True)
            time.sleep(600)
    """)
    options = {"cwd": trials.work, "stdout": subprocess.PIPE, "start_new_session": True}
    with subprocess.Popen([sys.executable, owner], text=True, **options) as process:
        number, shared = process.stdout.readline().split()
        orphan = psutil.Process(int(number))
        os.killpg(process.pid, signal.SIGKILL)
    trials.wait_until(lambda: not orphan.is_running() and not Path(shared).exists())


def test_stale_scratch_is_swept_and_scratch_in_use_is_not():
    with scratch_folder() as first:
        stale = Path(tempfile.mkdtemp(prefix="autoprec-", dir=first.parent))
        (stale / "trials.lock").touch()
        with scratch_folder():
            assert first.exists()
            assert not stale.exists()
    assert not first.exists()


def test_sockets_and_shared_memory_work(trials):
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(str(trials.sandbox.exchange / "socket"))
        server.listen()
        trials.run(f"""
            import multiprocessing, socket
            client = socket.socket(socket.AF_UNIX)
            client.connect({server.getsockname()!r})
            client.sendall(b"hello")
            with multiprocessing.get_context("fork").Manager() as manager, multiprocessing.Lock():
                assert manager.list([1])[0] == 1
        """)
        with server.accept()[0] as connection:
            assert connection.recv(5) == b"hello"


def test_an_unknown_mechanism_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("AUTOPREC_SANDBOX", "none")
    with pytest.raises(AutoprecError, match="one of overlay, landlock, mirror"):
        Sandbox(tmp_path, tmp_path)


def test_a_system_that_cannot_supervise_is_refused_with_the_way_on():
    with pytest.raises(AutoprecError, match=r"it takes Linux.*AUTOPREC_SANDBOX=python"):
        mechanisms.choose(lambda name: None if name == "python" else "it takes Linux")


@pytest.mark.parametrize("mechanism", ["python"])
def test_without_supervision_no_program_starts_but_python(trials):
    output = trials.run("""
        subprocess.run([sys.executable, "-c", "open('notes.txt', 'w'); print('child')"])
        for start in (os.system, lambda line: subprocess.run(line.split())):
            try:
                start("rm ../disk/far.txt")
            except PermissionError:
                print("refused")
    """)
    assert output.split() == ["child", "refused", "refused"]


def test_landlock_is_not_called_where_there_is_none(monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(libc, "call", lambda *call: pytest.fail(f"called {call}"))
    with pytest.raises(OSError, match="no Landlock"):
        landlock.allow_writes_only_in([])


# Drops to another user only after the imports, since the interpreter may be closed to that user.
WITH_A_MOUNTED_DISK = """
import os, subprocess, sys, time
from pathlib import Path
import trustme
from autoprec.sandbox.launch import Sandbox
from autoprec.sandbox.scratch import scratch_folder

trustme.CA()
base, user, disk = Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3]
work = base / "lab" / "work"
(work / "out").mkdir(parents=True)
(base / disk).mkdir(exist_ok=True)
subprocess.run(["mount", "-t", "tmpfs", "tmpfs", base / disk], check=True)
files = [work / "out" / "ckpt", base / disk / "data"]
for file in files:
    file.write_text("precious")
subprocess.run(["chown", "-R", f"{user}:{user}", work, base / disk], check=True)
sys.executable = "/usr/bin/python3"
os.setgroups([]); os.setgid(user); os.setuid(user)
__import__("ctypes").CDLL(None).prctl(4, 1)  # dumpable again, as a process of that user's is
code = f'''
from autoprec.sandbox.inside import install
install()
import os
os.rename("out", "old")
for path in ("old/ckpt", "{files[1]}"):
    open(path, "a").write("+")
    print(open(path).read(), end=" ")
print(os.getuid())
'''
os.chdir(work)
with scratch_folder() as shared:
    sandbox = Sandbox(work, shared)
    trial = sandbox.start([sys.executable, "-c", code], {"PYTHONPATH": str(base)})
    while trial.poll() is None:
        time.sleep(0.01)
    trial.close()
print(sandbox.mechanism == "overlay", trial.output(), *map(Path.read_text, files), shared.exists())
"""


@linux_only
@pytest.mark.parametrize(
    ("user", "disk", "overlaid"),
    [(0, "lab/work/disk", True), (4321, "lab/disk", True), (4321, "lab/work/disk", False)],
)
def test_a_mounted_disk_as_root_and_as_an_ordinary_user(user, disk, overlaid):
    python = "/usr/bin/python3 -c 'import sys; assert sys.version_info >= (3, 10)'"
    namespace = f"setpriv --reuid 4321 --regid 4321 --clear-groups unshare -Urm {python}"
    if subprocess.run(f"unshare -m {namespace}", shell=True, capture_output=True).returncode:
        pytest.skip("needs root, user namespaces, and a system Python")
    with tempfile.TemporaryDirectory(dir="/tmp") as base:
        Path(base).chmod(0o755)
        for part in ("sandbox", "core", "torch_compat"):
            shutil.copytree(REPOSITORY / "autoprec" / part, Path(base, "autoprec", part))
        Path(base, "autoprec", "__init__.py").touch()
        script = [sys.executable, "-c", WITH_A_MOUNTED_DISK, base, str(user), disk]
        environment = {"PATH": os.environ["PATH"], "HOME": base}
        output = subprocess.check_output(["unshare", "-m", *script], cwd=base, env=environment)
    assert output.decode().split() == (
        f"{overlaid} precious+ precious+ {user} precious precious False".split()
    )
