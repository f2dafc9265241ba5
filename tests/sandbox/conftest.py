import os
import shlex
import subprocess
import sys
import tempfile
import textwrap
import time
from pathlib import Path

import pytest

from autoprec.core.errors import AutoprecError
from autoprec.sandbox import denials, landlock
from autoprec.sandbox.launch import Sandbox
from autoprec.sandbox.scratch import scratch_folder

REPOSITORY = Path(__file__).parents[2]
PRELUDE = """\
import os, shutil, subprocess, sys, time
from pathlib import Path
"""


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.01)


def snapshot(folder):
    def describe(path):
        status = path.lstat()
        content = path.read_bytes() if path.is_file() and not path.is_symlink() else None
        return status.st_mode, status.st_mtime_ns, content

    return {str(path.relative_to(folder)): describe(path) for path in folder.rglob("*")}


def machine_allows(mechanism, work, shared):
    """Found without starting a trial, so that a broken mechanism fails and is not skipped."""
    if mechanism != "overlay":
        return mechanism != "landlock" or landlock.version() > 0
    probe = Path(tempfile.mkdtemp(dir=shared))
    for name in ("upper", "work", "view"):
        (probe / name).mkdir()
    options = f"lowerdir={work},upperdir=upper,workdir=work"
    mount = f"mount -t overlay -o {shlex.quote(options)} overlay view"
    command = f"unshare -m {mount} || unshare -Urm {mount}"
    return subprocess.run(command, shell=True, cwd=probe, capture_output=True).returncode == 0


class Trials:
    """A user's files, and scripts run among them. `work` is the working folder."""

    wait_until = staticmethod(wait_until)

    def __init__(self, base, shared):
        self.user, self.shared, self._base = base / "user", shared, base
        self.work = self.user / "work"
        self._started = []
        for name in ("work/out/ckpt.pt", "work/out/old/a.txt", "work/notes.txt", "disk/far.txt"):
            (self.user / name).parent.mkdir(parents=True, exist_ok=True)
            (self.user / name).write_text("precious")
        (self.work / "absolute").symlink_to(self.user / "disk")
        (self.work / "relative").symlink_to("../disk")
        (base / "hook").mkdir()
        (base / "hook" / "sitecustomize.py").write_text(
            "from autoprec.sandbox.inside import install\ninstall()\n"
        )
        self.environment = {
            "PATH": os.environ["PATH"],
            "HOME": str(base / "home"),
            "TORCHINDUCTOR_CACHE_DIR": str(base / "inductor"),
            "PYTHONPATH": f"{base / 'hook'}{os.pathsep}{REPOSITORY}",
            "PYTHONUNBUFFERED": "1",
        }
        self.keep, self.hosts, self.denials = [], [], []
        self._sandbox = None
        self._before = None

    @property
    def sandbox(self):
        if self._sandbox is None:
            try:
                self._sandbox = Sandbox(self.work, self.shared, self.keep, self.hosts)
            except AutoprecError as error:
                if machine_allows(os.environ["AUTOPREC_SANDBOX"], self.work, self.shared):
                    raise
                pytest.skip(str(error))
        return self._sandbox

    def script(self, code):
        path = self._base / f"script{len(self._started)}.py"
        path.write_text(PRELUDE + textwrap.dedent(code))
        return str(path)

    def start(self, code=None, *, command=None):
        self._before = self._before or snapshot(self.user)
        command = command or [sys.executable, self.script(code)]
        self._started.append(self.sandbox.start(command, self.environment))
        return self._started[-1]

    def run(self, code=None, *, command=None, status=0):
        trial = self.start(code, command=command)
        wait_until(lambda: trial.poll() is not None)
        assert trial.poll() == status, trial.output()
        self.denials = denials.read(trial.plan)
        trial.close()
        return trial.output()

    def wait_for(self, trial, text):
        wait_until(lambda: text in trial.output() or trial.poll() is not None)
        assert text in trial.output(), trial.output()

    def finish(self):
        for trial in self._started:
            trial.close()
        if self._before:
            assert snapshot(self.user) == self._before


@pytest.fixture(scope="session")
def _scratch():
    if os.name != "posix":
        pytest.skip("needs Linux or macOS")
    with scratch_folder() as folder:
        yield folder


@pytest.fixture(params=["overlay", "landlock", "mirror"])
def mechanism(request):
    return request.param


@pytest.fixture
def trials(mechanism, tmp_path, monkeypatch, _scratch):
    """Every test that uses it also checks that no file of the user's has changed."""
    monkeypatch.setenv("AUTOPREC_SANDBOX", mechanism)
    shared = _scratch / os.urandom(3).hex()
    shared.mkdir()
    trials = Trials(tmp_path.resolve(), shared)
    yield trials
    trials.finish()
