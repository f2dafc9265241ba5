"""What went wrong with a run: the symptom, its causes, and what to try next.

A `Fault` is the symptom that ended a run, such as a NaN loss. A `Finding` is a cause and its place,
and is what users see. A `Diagnosis` holds a failed run's findings, with the recipes to try next.
"""

from typing import Literal, cast, get_args

from autoprec.core.records import Record
from autoprec.recipes.knobs import Problem
from autoprec.recipes.recipe import Recipe, knobs_that_reach

Phase = Literal["data", "forward", "backward", "optimizer", "validation"]
Accident = Literal["out-of-memory", "crash", "hang", "exit", "device-error"]
FaultKind = Literal[
    "non-finite", "error", "collapse", "headroom", "growth", "stale-cache", Accident
]
Cause = Literal[
    "bad-data",
    "invalid-math",
    "divergence",
    "overflow",
    "growth",
    "underflow",
    "rounding",
    "changed-eps",
    "stale-cache",
    "poisoned-statistics",
    "unsupported",
    "non-finite",
    Accident,
]

_CAUSES: dict[FaultKind, Cause] = {
    "error": "unsupported",
    "device-error": "unsupported",
    "headroom": "overflow",
    "collapse": "overflow",
}


class Fault(Record):
    kind: FaultKind
    summary: str
    """A few words, for a table's cell."""
    phase: Phase | None = None
    step: int | None = None
    detail: str | None = None
    source: str | None = None
    """The user's line that raised."""
    called_exit: bool = False
    """The user's code called `sys.exit`, and `detail` says where."""

    @property
    def is_accident(self) -> bool:
        """The process failed, not the arithmetic."""
        return self.kind in get_args(Accident)

    @property
    def cause(self) -> Cause:
        """The likeliest, for when a replay cannot show it."""
        return _CAUSES.get(self.kind) or cast(Cause, self.kind)


class Finding(Record):
    cause: Cause
    message: str
    """What happened, with the numbers that show it."""
    remedy: str | None = None
    precision: str | None = None
    phase: Phase | None = None
    step: int | None = None
    module: str | None = None
    """A name from `named_modules()`: empty for the model's own forward, None outside it."""
    op: str | None = None
    source: str | None = None
    batch: int | None = None
    """Counted from 0, in the order that the data yields them."""
    sample: int | None = None

    @property
    def place(self) -> str:
        """Where it happened, in one line."""
        parts = [
            self.phase,
            self.step and f"step {self.step}",
            self.batch is not None and f"batch {self.batch}",
            self.sample is not None and f"sample {self.sample}",
            self.module and f"module {self.module}",
            self.op and f"op {self.op}",
            self.source,
        ]
        return ", ".join(part for part in parts if part)


class Diagnosis(Record):
    findings: tuple[Finding, ...] = ()
    """Root cause first."""
    remedies: tuple[Recipe, ...] = ()
    """Recipes worth a trial, the most promising first."""
    problems: tuple[Problem, ...] = ()

    @property
    def knobs(self) -> list[str]:
        """The only knobs that can reach the fault."""
        return knobs_that_reach(*self.problems)

    @property
    def is_divergence(self) -> bool:
        return Problem.DIVERGENCE in self.problems
