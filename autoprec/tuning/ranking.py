"""The modes in the running, and which of them is best."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from autoprec.core.findings import Finding
from autoprec.core.modes import Mode
from autoprec.core.recipe import Knob, Recipe
from autoprec.core.results import Performance
from autoprec.core.runs import Diagnosis, Run
from autoprec.diagnosis.assessor import Assessment

NOISE = 0.05

Objective = Literal["speed", "memory"]
State = Literal["untried", "failed", "passed", "confirmed", "given-up", "excluded"]


@dataclass(eq=False)
class Contender:
    """One mode, and how far the search has got with it."""

    recipe: Recipe
    state: State = "untried"
    reason: str = ""
    """Why it failed, or was excluded."""
    changes: int = 0
    performance: Performance | None = None
    trial: Assessment | None = None
    confirmation: Assessment | None = None
    soak: Run | None = None
    diagnosis: Diagnosis = field(default_factory=Diagnosis)
    """Of its latest failure."""
    findings: list[Finding] = field(default_factory=list)
    motives: dict[Knob, Finding] = field(default_factory=dict)
    """For each knob, the finding that first called for it."""
    first_failure: Run | None = None
    seeds: list[int] = field(default_factory=list)
    """Those that the search has seen, and so must pass; a confirmation takes a new one."""
    rejected: set[Recipe] = field(default_factory=set)
    trials: int = 0
    rank: int = 0
    """Its place by the objective, from 0. The study minimises it: timings would add noise."""

    @property
    def mode(self) -> Mode:
        return self.recipe.precision

    @property
    def is_proven(self) -> bool:
        confirmation = self.confirmation if self.state == "confirmed" else None
        return confirmation is not None and confirmation.verdict.status == "passed"

    @property
    def in_the_running(self) -> bool:
        return self.state not in ("given-up", "excluded")


def merit(performance: Performance | None, objective: Objective) -> tuple[float, float, float]:
    """Higher is better: (at least, most likely, at most). What is not yet known might be best."""
    if performance is None:
        return math.inf, math.inf, math.inf
    if objective == "memory":
        value = 1 / max(1, performance.memory_bytes)
    else:
        value = performance.speedup or 1 / performance.step_ms
    low, high = (objective == "speed" and performance.speedup_interval) or (value, value)
    return low, value, high


def best(contenders: Sequence[Contender], objective: Objective) -> Contender | None:
    """Of those within noise of the best: fp32, else the fewest changes, else the mildest mode."""
    running = [contender for contender in contenders if contender.in_the_running]
    running = [c for c in running if c.performance is None or c.performance.fits] or running
    merits = {contender: merit(contender.performance, objective) for contender in running}
    if not running:
        return None
    low, value, _ = max(merits.values(), key=lambda merit: merit[1])
    level = [c for c in running if merits[c][1] * (1 + NOISE) >= value or merits[c][2] >= low]
    return min(
        level,
        key=lambda c: (
            c.mode is not Mode.FP32,
            c.changes + (c.state == "failed"),  # it will take a change at least
            list(Mode).index(c.mode),
        ),
    )
