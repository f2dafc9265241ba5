"""Putting what the sandbox did to a task beside the task's answer."""

import os
import re
import shlex
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from autoprec.core.files import shown
from autoprec.core.user_code import is_user_file, source_line
from autoprec.core.wording import size
from autoprec.process import inputs
from autoprec.sandbox import denials, layers
from autoprec.sandbox.cell_plan import CellPlan
from autoprec.sandbox.launch import Sandbox
from autoprec.trials.setup import Setup

Message = tuple[str, Any]

_FRAME = re.compile(r'^  File "(.+)", line (\d+) in ', re.MULTILINE)
_MOST_DENIALS = 5


def sandbox_for(setup: Setup, folder: Path, scratch: Path) -> Sandbox:
    return Sandbox(folder, scratch, setup.keep, setup.allow_network)


def stop_for(plan: CellPlan) -> Message | None:
    """The error, once the trial has tried what cannot be contained."""
    stops = (denial for denial in denials.read(plan) if denial.stops)
    return next((("error", _sentence(denial)) for denial in stops), None)


def with_sandbox_news(message: Message, plan: CellPlan, more: Sequence[str] = ()) -> Message:
    kind, content = stop_for(plan) or message
    denied = [_sentence(one) for one in denials.read(plan)[:_MOST_DENIALS] if not one.stops]
    if kind in ("error", "failure"):
        return kind, "\n".join([*denied, content])
    if kind == "accident":
        return kind, content.replace(detail="\n".join([content.detail or "", *denied]))
    if kind != "answer":
        return kind, content
    pickled, sources, _ = content
    notes = (*denied, *more)
    return kind, (pickled, inputs.read_by(plan) | sources, notes)


def _sentence(denial: denials.Denial) -> str:
    _, current, rest = denial.stack.partition("Current thread")
    frames = _FRAME.findall(current + rest + denial.stack)
    lines = (source_line(file, int(line)) for file, line in frames if is_user_file(file))
    line = next(lines, None)
    return f"{line}: {denial.message}" if line else denial.message[0].upper() + denial.message[1:]


def discarded_download(plan: CellPlan) -> list[str]:
    """By the outermost folder that the trial made, or else by the one that it wrote in."""
    totals = Counter[Path]()
    for path, length in layers.new_files(plan).items():
        totals[next((new for new in path.parents[::-1] if not new.exists()), path.parent)] += length
    return [
        f"Each trial writes {size(total)} in {os.path.relpath(folder)} as it starts, and that is "
        f"thrown away. If it is a download or a cache, pass `--keep {shlex.quote(shown(folder))}`."
        for folder, total in totals.most_common(1)
        if total >= layers.LARGE
    ]
