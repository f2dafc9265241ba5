"""Whatever goes wrong with the output folder, the earlier baseline stays whole."""

import os
import resource
from contextlib import ExitStack, contextmanager

import pytest

from autoprec import AutoprecError
from autoprec.core.files import write_atomically
from autoprec.jobs.progress import Progress
from tests.processes.support import QUICK_FLAGS, can_mount, stalled_worker, stalling, tune

TUNE = ("-m", "autoprec", "tune", "model.py", *QUICK_FLAGS, "--out", "out")
needs_mounts = pytest.mark.skipif(not can_mount(), reason="needs a mount namespace")


@pytest.fixture
def earlier(model_file, project):
    """A finished run in `out`, on another seed. Its files must come through each test."""
    tune(model_file(stalling(project)), out="out", seed=1)
    files = [project / "out" / name for name in ("baseline.yaml", "report.html")]
    before = [file.read_bytes() for file in files]
    yield
    assert [file.read_bytes() for file in files] == before
    assert not list((project / "out").glob(".*.tmp"))


@contextmanager
def files_limited_to(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_disk_that_fills_during_the_trials(earlier, monkeypatch):
    def stage(self, description, passes_left):
        if "fp16" in description:
            later.enter_context(files_limited_to(2000))

    monkeypatch.setattr(Progress, "stage", stage)
    with pytest.raises(AutoprecError, match="cannot write out/"), ExitStack() as later:
        tune("model.py", out="out")


def test_a_disk_that_fills_while_the_baseline_is_saved(earlier, monkeypatch):
    from autoprec.search import tune as module

    def save_on_a_full_disk(*arguments, save=module.save_baseline):
        with files_limited_to(500):
            save(*arguments)

    monkeypatch.setattr(module, "save_baseline", save_on_a_full_disk)
    with pytest.raises(AutoprecError, match=r"cannot write out/baseline\.yaml"):
        tune("model.py", out="out")


def in_namespace(script):
    return ["unshare", "-rm", "sh", "-c", script, "sh"]


@pytest.mark.slow
@needs_mounts
def test_a_really_full_disk(earlier, launch):
    script = (
        "cp -r out kept && mount -t tmpfs -o size=1m none out && cp kept/baseline.yaml out && "
        'cat /dev/zero > out/filler; "$@"; status=$?; cmp kept/baseline.yaml out/baseline.yaml '
        "&& exit $status"
    )
    process = launch(*TUNE, prefix=in_namespace(script))
    _, stderr = process.communicate(timeout=180)
    assert process.returncode == 2
    assert "autoprec: error: cannot write out" in stderr
    assert "Traceback" not in stderr


def test_a_read_only_folder_is_refused_before_the_model_loads(earlier, project, launch):
    prefix = []
    if os.geteuid() == 0:  # whom permissions do not stop
        if not can_mount():
            pytest.skip("needs a mount namespace")
        prefix = in_namespace('mount --bind out out && mount -o remount,bind,ro out && exec "$@"')
    (project / "out").chmod(0o555)
    process = launch(*TUNE, prefix=prefix)
    _, stderr = process.communicate(timeout=180)
    (project / "out").chmod(0o755)
    assert process.returncode == 2
    assert stderr.startswith("autoprec: error: cannot write out: ")
    assert len(stderr.splitlines()) == 1


def test_a_second_run_is_refused_until_the_first_is_dead(earlier, project, launch, monkeypatch):
    (project / "stall").touch()
    first = launch(*TUNE)
    stalled_worker(project)
    with pytest.raises(AutoprecError, match="another autoprec run is using out"):
        tune("model.py", out="out")
    first.kill()
    first.wait()

    def stage(self, description, passes_left):
        if "fp16" in description:
            raise KeyboardInterrupt

    monkeypatch.setattr(Progress, "stage", stage)
    with pytest.raises(KeyboardInterrupt):  # so it got the folder
        tune("model.py", out="out")


def test_another_models_baseline_is_never_overwritten(earlier, model_file):
    with pytest.raises(AutoprecError, match=r"is the baseline of model\.py"):
        tune(model_file(name="other/model.py"), out="out")


def test_an_unreadable_baseline_is_never_overwritten(model_file, project):
    (project / "out").mkdir()
    (project / "out/baseline.yaml").write_text("<<<<<<< HEAD\n")
    with pytest.raises(AutoprecError, match="not overwritten"):
        tune(model_file(), out="out")
    assert (project / "out/baseline.yaml").read_text() == "<<<<<<< HEAD\n"


def test_out_must_be_a_folder(model_file):
    with pytest.raises(AutoprecError, match=r"model\.py is a file"):
        tune(model_file(), out="model.py")


def test_links_and_pipes_are_written_through(project):
    (project / "link").symlink_to("real")
    write_atomically(project / "link", "text")
    assert (project / "link").is_symlink()
    assert (project / "real").read_text() == "text"

    os.mkfifo(project / "pipe")
    reader = os.open(project / "pipe", os.O_RDONLY | os.O_NONBLOCK)
    write_atomically(project / "pipe", "text")
    assert os.read(reader, 100) == b"text"
    os.close(reader)


def test_output_that_cannot_be_written_is_not_called_a_bug(project, launch):
    def no_room():
        resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))

    with (project / "answer.txt").open("w") as stdout:
        process = launch("-m", "autoprec", "--help", stdout=stdout, preexec_fn=no_room)
    _, stderr = process.communicate(timeout=180)
    assert process.returncode == 2
    assert "cannot write the output" in stderr
