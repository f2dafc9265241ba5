"""Moving a process into a trial's sandbox, for good. It must have only one thread."""

import os
import posix
import socket
import tempfile
from pathlib import Path
from typing import NoReturn

from autoprec.sandbox import landlock, layers, network, overlay, programs, seccomp, writes
from autoprec.sandbox.cell_plan import SHARED_MEMORY, CellPlan, current
from autoprec.sandbox.mirror import Mirror


def execute(command: list[str]) -> NoReturn:
    plan = current()
    assert plan is not None
    enter(plan, command)
    if plan.mechanism != "overlay":
        is_python = programs.is_python(command[0], plan.folder)
        command, folder = programs.placed(Mirror(plan), command, plan.folder, is_python)
        posix.chdir(folder)
    os.execvp(command[0], command)


def enter(plan: CellPlan, words: list[str]) -> None:
    """`words` may name outputs."""
    if is_mirrored := plan.mechanism != "overlay":
        _enter_mirror(plan)
    else:
        overlay.enter(plan, [*words, *os.environ.values()])
    if plan.mechanism == "python":
        return
    with socket.socket(socket.AF_UNIX) as supervisor:
        supervisor.connect(f"{plan.trial}/supervisor")
        held = seccomp.hold([*network.CALLS, *(writes.CALLS if is_mirrored else ())])
        socket.send_fds(supervisor, [str(os.getpid()).encode()], [held])
        os.close(held)
        if not supervisor.recv(1):
            raise OSError("a process may not read its child's memory here")


def _enter_mirror(plan: CellPlan) -> None:
    os.chdir(plan.folder)
    mirror = Mirror(plan)
    mirror.create()
    layers.take_spares(plan, "/", lambda path: mirror.locate(str(path), "name"))
    if plan.mechanism == "landlock":
        landlock.allow_writes_only_in([*plan.unprotected, SHARED_MEMORY])
    # Native code makes its temporary files in the mirror. The link keeps sockets' paths short.
    temporary, usual = Path(plan.trial, "t"), os.environ.get("TMPDIR", "")
    temporary.symlink_to(
        mirror.locate(usual if usual and Path(usual).is_dir() else "/tmp", "update")
    )
    os.environ["TMPDIR"] = tempfile.tempdir = str(temporary)
    os.environ["PYTHONDONTWRITEBYTECODE"] = "1"  # the importer writes past `os`
    os.environ["GIT_OPTIONAL_LOCKS"] = "0"  # or `git status` rewrites the index
