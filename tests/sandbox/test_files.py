"""The `trials` fixture checks, after each test, that the user's files are as they were."""

import os
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import pytest

from autoprec.sandbox import layers

EVERYDAY_CALLS = """
import glob, pickle, sqlite3, tarfile, tempfile, zipfile

def attempt(function, *arguments):
    try:
        function(*arguments)
    except OSError as error:
        print(function.__name__, type(error).__name__, error.filename)

def show():
    for folder, folders, names in sorted(os.walk("..")):
        print(folder, sorted(folders), sorted((n, Path(folder, n).is_symlink()) for n in names))

here = Path.cwd()
print(here.name, Path("absolute/far.txt").resolve().relative_to(here.parent))
for path in ("notes.txt", "../disk/far.txt", "absolute/far.txt", "relative/../disk/far.txt",
             here / "out/ckpt.pt", b"out/new.txt"):
    with open(path, "a") as file:
        file.write("+")
    print(open(path).read(), os.path.getsize(path), file.name == os.fspath(path))
attempt(open, "notes.txt", "x")
attempt(open, "missing/file", "w")
attempt(os.mkdir, "out")
attempt(os.rmdir, "out/old")
attempt(os.remove, "out/old")
attempt(os.listdir, "missing")
attempt(shutil.rmtree, "absolute")
shutil.copytree("out", "copy")
shutil.rmtree("out/old")
os.rename("tree", "moved")
Path("moved/deep/leaf.txt").write_text("changed")
os.replace("untouched.txt", "moved/renamed.txt")
print(Path("moved/renamed.txt").read_text(), os.path.exists("untouched.txt"))
with tempfile.NamedTemporaryFile("w", delete=False) as file:
    file.write("atomic")
os.replace(file.name, "out/ckpt.pt")
with tempfile.TemporaryDirectory(dir="out") as folder:
    Path(folder, "file").touch()
os.symlink(here / "out", "latest")
os.link("linked.txt", "second.txt")
Path("second.txt").write_text("both")
print(Path("latest/ckpt.pt").read_text(), Path("linked.txt").read_text(), os.readlink("relative"))
os.chmod("mode.txt", 0o600)
os.utime("mode.txt", (1, 2))
os.truncate("mode.txt", 3)
print(oct(os.stat("mode.txt").st_mode), open("mode.txt").read())
database = sqlite3.connect("runs.db")
database.execute("insert into runs values (2)")
database.commit()
print(sqlite3.connect("file:runs.db?mode=ro", uri=True).execute("select * from runs").fetchall())
with tarfile.open("out.tar", "w") as archive:
    archive.add("copy")
shutil.unpack_archive("out.tar", "unpacked")
print(sorted(glob.glob("**/*.txt", recursive=True)), sorted(map(str, Path("out").rglob("*"))))
print(sorted((e.path, e.is_dir(follow_symlinks=False), e.is_symlink()) for e in os.scandir(".")))
os.makedirs("made/code")
Path("made/code/written.py").write_text("value = 7")
sys.path.insert(0, str(here / "made/code"))
sys.dont_write_bytecode = True
import written
print(written.value, pickle.loads(pickle.dumps(os.listdir))("made"))
os.chdir("made")
Path("../notes.txt").unlink()
print(Path.cwd().relative_to(here))
show()
"""


def test_python_behaves_as_it_does_on_the_real_files(trials, tmp_path):
    (trials.work / "tree/deep").mkdir(parents=True)
    for name in ("tree/deep/leaf.txt", "untouched.txt", "linked.txt", "mode.txt"):
        (trials.work / name).write_text("precious")
    with closing(sqlite3.connect(trials.work / "runs.db")) as database:
        database.executescript("create table runs (n); insert into runs values (1)")
    copy = tmp_path / "copy"
    subprocess.run(["cp", "-a", trials.user, copy], check=True)
    (copy / "work/absolute").unlink()
    (copy / "work/absolute").symlink_to(copy / "disk")
    command = [sys.executable, trials.script(EVERYDAY_CALLS)]
    environment = {**trials.environment, "TMPDIR": str(tmp_path)}
    expected = subprocess.check_output(command, cwd=copy / "work", env=environment, text=True)
    assert trials.run(EVERYDAY_CALLS) == expected


@pytest.mark.parametrize("mechanism", ["overlay", "mirror"])
def test_torch_and_safetensors(trials):
    trials.run("""
        import torch
        from safetensors.torch import load_file, save_file

        for path in ("out/ckpt.pt", os.path.abspath("new.pt"), Path("absolute/far.txt")):
            torch.save(torch.ones(2), path)
            assert torch.load(path, mmap=True).sum() == 2
            save_file({"w": torch.ones(3)}, path)
            assert load_file(path)["w"].sum() == 3

        def save_sample(samples):
            torch.save(samples[0], f"out/{samples[0]}.pt")
            return 0

        list(torch.utils.data.DataLoader(range(4), num_workers=2, collate_fn=save_sample,
                                         multiprocessing_context="fork"))
        assert torch.load("out/3.pt") == 3
    """)


def test_child_programs(trials):
    trials.run("""
        far = os.path.abspath("../disk/far.txt")
        Path("new file").write_text("new")
        subprocess.run(["cp", os.path.abspath("new file"), "out/ckpt.pt"], check=True)
        assert Path("out/ckpt.pt").read_text() == "new"
        assert os.system("rm -r out/old/*.txt && echo more >> notes.txt") == 0
        assert os.listdir("out/old") == [] and Path("notes.txt").read_text() == "preciousmore\\n"
        Path("rotate.sh").write_text("mv out previous; echo script > relative/far.txt")
        subprocess.run(["sh", "rotate.sh"], check=True)
        assert not os.path.exists("out") and Path(far).read_text() == "script\\n"
        Path("child.py").write_text(f"open({far!r}, 'w').write('python')")
        subprocess.run([sys.executable, "child.py"], check=True)
        assert Path(far).read_text() == "python"
    """)
    assert trials.denials == []


def test_no_program_and_no_native_code_reaches_a_real_file(trials, mechanism):
    far = trials.user / "disk/far.txt"
    (trials.work / "tidy.sh").write_text(f"""
        echo x > {far}; echo x > absolute/far.txt; chmod 0 {far}; touch {far}; truncate -s 0 {far}
        ln {far} linked && echo x >> linked; mv {far} {far}.old; mkdir {far}.new; rm -f {far}
        cd out && rm -r old
    """)
    trials.run("""
        import ctypes
        subprocess.run(["sh", "tidy.sh"])
        libc, path = ctypes.CDLL(None), os.path.abspath("notes.txt").encode()
        libc.open(path, os.O_WRONLY | os.O_TRUNC), libc.truncate(path, 0), libc.utime(path, None)
        libc.fchmod(libc.open(path, os.O_RDONLY), 0), libc.unlink(path)
    """)
    wanted = (
        []
        if mechanism == "overlay"
        else [f"`--keep {far.parent}` lets trials write there for real."]
    )
    assert [denial.message.partition(". ")[2] for denial in trials.denials[:1]] == wanted


@pytest.mark.skipif(not os.access("/dev/shm", os.W_OK), reason="needs /dev/shm")
def test_shared_memory_is_protected_too(trials):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        (mine := Path(folder, "cache")).write_text("precious")
        trials.run(f"""
            open("{mine}", "a").write("+")
            assert open("{mine}").read() == "precious+"
            os.system("echo x > {mine}; rm {mine}")
            assert os.system("echo x > {folder}.new") == 0
            from multiprocessing.shared_memory import SharedMemory
            (made := SharedMemory("{Path(folder).name}.segment", create=True, size=8)).buf[0] = 7
            assert (found := SharedMemory(made.name)).buf[0] == 7
            os._exit(0)
        """)
        assert (mine.read_text(), list(Path("/dev/shm").glob(f"{mine.parent.name}.*"))) == (
            "precious",
            [],
        )


def test_what_is_written_under_a_kept_path_stays(trials, tmp_path):
    (tmp_path / "cache").mkdir()
    trials.keep = [str(tmp_path / "cache")]
    trials.run(f"""
        Path("download").write_text("python ")
        os.replace("download", "{tmp_path}/cache/set")
        os.system("echo shell >> {tmp_path}/cache/set")
    """)
    assert (tmp_path / "cache/set").read_text() == "python shell\n"


def test_a_large_file_that_is_opened_to_write_is_copied_again_only_if_it_changed(trials):
    (trials.work / "features.bin").write_bytes(bytes(layers.LARGE))
    code = """
        with open("features.bin", "r+b") as file:
            print(file.read(1), flush=True)
            file.seek(0), file.write({})
            time.sleep(0 if file.tell() else 600)
    """
    copies = []
    for _ in range(2):
        trials.wait_for(trial := trials.start(code.format(b"")), "x00")
        [copy] = Path(trial.plan.layers).rglob("features.bin")
        copies.append(copy.open())  # so that its number is not used again
        trial.close()
    with copies[0], copies[1]:
        assert os.path.sameopenfile(*(copy.fileno() for copy in copies))
    assert trials.run(code.format(b"!")) == trials.run(code.format(b"!")) == "b'\\x00'\n"


@pytest.mark.slow
@pytest.mark.parametrize("mechanism", ["mirror"])
def test_inductor_compiles(trials):
    trials.run("""
        import torch
        assert torch.compile(lambda x: x.sin() + 1)(torch.zeros(8)).sum() == 8
    """)
    assert trials.denials == []


def test_modules_keep_their_real_paths_and_leave_no_bytecode(trials):
    (trials.work / "helper.py").write_text("")
    (trials.work / "train.py").write_text("import helper; print(__file__, helper.__file__)")
    expected = [str(trials.work / "train.py"), str(trials.work / "helper.py")]
    assert trials.run(command=[sys.executable, "-m", "train"]).split() == expected


@pytest.mark.parametrize("mechanism", ["landlock"])
def test_the_first_landlock_which_lets_nothing_move_between_folders(trials):
    trials.run("""
        from autoprec.sandbox import cell_plan as plan
        from autoprec.sandbox import landlock
        landlock.version = lambda: 1
        landlock.allow_writes_only_in(plan.current().unprotected)
        Path("new.pt").write_text("new")
        Path("out/ckpt.pt").write_text("changed")
        os.replace("new.pt", "out/ckpt.pt")
        assert Path("out/ckpt.pt").read_text() == "new"
        assert sorted(os.listdir("out")) == ["ckpt.pt", "old"]
    """)


def test_two_trials_at_once_killed_in_mid_write(trials):
    code = """
        assert Path("out/ckpt.pt").read_text() == "precious" and not os.path.exists("runs")
        os.makedirs("runs")
        with open("out/ckpt.pt", "wb") as file:
            file.write(bytes(100_000))
            print("writing")
            time.sleep(600)
    """
    trials.wait_for(first := trials.start(code), "writing")
    trials.wait_for(second := trials.start(code), "writing")
    for trial in (first, second):
        trial.close()
        assert trial.poll() == -9
    assert not list(trials.shared.rglob("ckpt.pt"))


def test_only_the_libraries_own_caches_are_written_for_real(trials, tmp_path):
    trials.run("""
        for name in ("huggingface/hub/model", "torch/hub/weights", "my_project/ckpt.pt"):
            path = Path.home() / ".cache" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()
    """)
    written = {path.name for path in (tmp_path / "home").rglob("*") if path.is_file()}
    assert written == {"model", "weights"}
