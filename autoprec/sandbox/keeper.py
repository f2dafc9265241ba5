"""A process that outlives its owner just long enough to kill a command and delete a folder."""

import os
import select
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, NoReturn

from autoprec.sandbox import libc
from autoprec.sandbox.cell_plan import MADE_ELSEWHERE

_SET_PARENT_DEATH_SIGNAL, _SET_CHILD_SUBREAPER = 1, 36
_MAIN = (
    "import sys; sys.path.append(sys.argv[1]); from autoprec.sandbox.keeper import main; "
    "main(int(sys.argv[2]), sys.argv[3], sys.argv[4:])"
)


class Keeper:
    """The owner's side. The command's exit status appears in the file `status` of the folder."""

    def __init__(
        self,
        folder: Path,
        command: Sequence[str] = (),
        environment: Mapping[str, str] | None = None,
        output: IO[bytes] | None = None,
    ) -> None:
        self._folder = folder
        python = [sys.executable, "-I", "-S", "-B", "-c", _MAIN, str(Path(__file__).parents[2])]
        self._process = subprocess.Popen(
            [*python, str(os.getpid()), str(folder), *command],
            stdin=subprocess.PIPE,
            stdout=output or subprocess.DEVNULL,
            stderr=subprocess.STDOUT,
            env=environment,
            cwd="/",
            start_new_session=True,  # survives a signal to the owner's process group
        )

    def poll(self) -> int | None:
        with suppress(OSError, ValueError):
            return int((self._folder / "status").read_text())
        return self._process.poll()

    def close(self) -> None:
        if self._process.returncode is None:
            # A byte, since a fork of the owner may hold the pipe open.
            self._process.communicate(b"!")
        elif self._process.stdin:
            self._process.stdin.close()
        remove(self._folder)


def main(owner: int, folder: str, command: list[str]) -> None:
    if sys.platform == "linux":
        libc.call("prctl", _SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # orphans become children of this
    child = os.fork() if command else None
    if child == 0:
        _become(command)
    wake, waker = os.pipe()
    os.set_blocking(waker, False)
    signal.set_wakeup_fd(waker)
    for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: None)
    try:
        while os.getppid() == owner:
            if child in (ended := _reap()):
                Path(folder, "status").write_text(str(ended[child]))
            ready = select.select([0, wake], [], [], 0.5)[0]
            if 0 in ready or (ready and set(os.read(wake, 256)) != {signal.SIGCHLD}):
                break
    finally:
        if child:
            _kill_descendants(child)
        remove(Path(folder))


def remove(folder: Path) -> None:
    with suppress(OSError):  # another keeper is at the same work
        for link in (*folder.glob(f"{MADE_ELSEWHERE}*"), *folder.glob(f"*/{MADE_ELSEWHERE}*")):
            shutil.rmtree(made := link.readlink(), ignore_errors=True)
            made.unlink(missing_ok=True)
    for attempt in range(20):
        shutil.rmtree(folder, ignore_errors=True)
        if not folder.exists():
            return
        # Some folders are read-only, and a dying trial may still be writing.
        for parent, names, _ in os.walk(folder):
            for path in (Path(parent, name) for name in names):
                with suppress(OSError):
                    if not path.is_symlink():
                        path.chmod(0o700)
        time.sleep(0.02 * attempt)


def _become(command: list[str]) -> NoReturn:
    try:
        from autoprec.sandbox.entry import execute

        os.setsid()
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        if sys.platform == "linux":
            libc.call("prctl", _SET_PARENT_DEATH_SIGNAL, signal.SIGKILL, 0, 0, 0)
        for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them
            signal.signal(number, signal.SIG_DFL)
        execute(command)
    except Exception as error:
        print(f"cannot start {command[0]}: {error}", file=sys.stderr, flush=True)
    finally:
        os._exit(127)


def _reap() -> dict[int, int]:
    ended = {}
    with suppress(ChildProcessError):
        while (waited := os.waitpid(-1, os.WNOHANG))[0]:
            ended[waited[0]] = os.waitstatus_to_exitcode(waited[1])
    return ended


def _kill_descendants(leader: int) -> None:
    while True:
        _reap()
        parents = _parents()
        family = [os.getpid()]
        for member in family:
            family.extend(process for process, parent in parents.items() if parent == member)
        if sys.platform != "linux":  # orphans leave the family there, but not the group
            with suppress(OSError):
                os.killpg(leader, signal.SIGKILL)
        alive = 0
        for process in family[1:]:
            with suppress(OSError):
                os.kill(process, signal.SIGKILL)
                alive += 1
        if not alive:
            return
        time.sleep(0.005)


def _parents() -> dict[int, int]:
    if not Path("/proc/self/stat").exists():
        table = subprocess.check_output(["/bin/ps", "-A", "-o", "pid=", "-o", "ppid="])
        return {int(row.split()[0]): int(row.split()[1]) for row in table.splitlines()}
    parents = {}
    for process in Path("/proc").iterdir():
        with suppress(OSError, ValueError, IndexError):
            number = int(process.name)
            parents[number] = int((process / "stat").read_bytes().rpartition(b")")[2].split()[1])
    return parents
