"""What a trial was kept from doing, with the Python stack that tried it."""

import faulthandler
import json
import os
import re
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from autoprec.sandbox.cell_plan import CellPlan
from autoprec.sandbox.replacing import replace

_ASK_FOR_STACK = signal.SIGURG  # a process that does not expect it ignores it
_SECONDS_TO_ANSWER = 0.1


class Denial(NamedTuple):
    message: str
    stops: bool
    stack: str


def read(plan: CellPlan) -> list[Denial]:
    path = Path(plan.trial, "denials")
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [Denial(*json.loads(line)) for line in lines]


def install(plan: CellPlan) -> None:
    """Inside each Python process. It has moved on by the time that its bytes are judged."""
    host = ""

    def look_up(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        nonlocal host
        host = args[0] if args else kwargs["host"]
        return original(*args, **kwargs)

    def connect(original: Callable[..., Any], own: Any, address: Any) -> Any:
        note = Path(plan.trial, f"{os.getpid()}.connecting")
        with note.open("w") as file:
            print(host, file=file, flush=True)
            faulthandler.dump_traceback(file)
        try:
            return original(own, address)
        finally:
            note.unlink(missing_ok=True)

    replace("socket:getaddrinfo", look_up)
    for name in ("connect", "connect_ex"):
        replace(f"socket:socket.{name}", connect)
    stacks = os.open(f"{plan.trial}/stacks", os.O_CREAT | os.O_WRONLY | os.O_APPEND, 0o600)
    faulthandler.register(_ASK_FOR_STACK, stacks)


class Caller:
    """Make it while the call is held. `process` is its folder in /proc, or None for this one."""

    def __init__(self, plan: CellPlan, process: Path | None) -> None:
        self.plan, self.host, self._stack, self._family = plan, "", "", [os.getpid()]
        with suppress(OSError):
            self._family = _family(process) if process else self._family
            note = Path(plan.trial, f"{self._family[0]}.connecting").read_text()
            self.host, _, self._stack = note.partition("\n")

    def deny(self, message: str, *, stops: bool = False) -> None:
        if message not in (denial.message for denial in read(self.plan)):
            denial = Denial(message, stops, self._stack or self._present_stack())
            with suppress(OSError), Path(self.plan.trial, "denials").open("a") as file:
                file.write(json.dumps(denial) + "\n")

    def _present_stack(self) -> str:
        """Native code, or the parent of a program, is most likely still waiting."""
        with suppress(OSError), Path(self.plan.trial, "stacks").open() as stacks:
            stacks.seek(0, os.SEEK_END)
            for process in self._family:
                os.kill(process, _ASK_FOR_STACK)
            time.sleep(_SECONDS_TO_ANSWER)
            return stacks.read()
        return ""


def _family(process: Path) -> list[int]:
    """It and its ancestors, up to the supervisor's own process."""
    status = dict(re.findall(r"(Tgid|PPid):\s+(\d+)", (process / "status").read_text()))
    is_last = int(status["PPid"]) in (0, 1, os.getpid())
    return [int(status["Tgid"]), *([] if is_last else _family(Path("/proc", status["PPid"])))]
