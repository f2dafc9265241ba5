"""The numbers recorded by one training run."""

from typing import Literal

from autoprec.core.findings import Finding, Phase
from autoprec.core.modes import FP16_MAX
from autoprec.core.recipe import Knob, Recipe
from autoprec.core.records import Record

Accident = Literal["out-of-memory", "crash", "hang", "exit"]
FaultKind = Literal["non-finite", "error", "collapse", "headroom", "growth", "behind"] | Accident


class Fault(Record):
    """What ended a run early."""

    kind: FaultKind
    summary: str
    """A few words, for a table's cell."""
    phase: Phase | None = None
    step: int | None = None
    detail: str | None = None

    @property
    def is_accident(self) -> bool:
        """The process failed, not the arithmetic."""
        return self.kind in ("out-of-memory", "crash", "hang", "exit")


class Diagnosis(Record):
    findings: tuple[Finding, ...] = ()
    """Root cause first."""
    remedies: tuple[Recipe, ...] = ()
    """Recipes worth a trial, the most promising first."""
    knobs: tuple[Knob, ...] = ()
    """The only knobs that can reach the fault."""
    gradient_error: float | None = None
    """How far the gradients are from fp32's on the same weights and batch, as a share."""


class Run(Record):
    recipe: Recipe
    seed: int
    steps: int = 0
    """Optimizer steps completed."""
    train_losses: tuple[float, ...] = ()
    validation: tuple[tuple[int, float], ...] = ()
    """(step, loss), from step 0. The weights are evaluated in fp32 whatever the mode."""
    own_validation: float | None = None
    """The last validation loss again, in the recipe's own precision."""
    metric: float | None = None
    validation_samples: int = 0
    scales: tuple[tuple[int, float], ...] = ()
    """(step, loss scale): at the start and whenever it changed."""
    skips: int = 0
    peak: float | None = None
    """The largest fp16 value seen in a forward pass."""
    ranges: dict[str, tuple[float, float]] = {}  # noqa: RUF012 - pydantic copies defaults
    """Per module, the 1st percentile and the largest of its non-zero magnitudes. Soaks only."""
    fingerprint: str = ""
    """Of the initial weights and the first batches: a pair must share it."""
    weights_moved: bool = True
    fault: Fault | None = None
    diagnosis: Diagnosis | None = None

    @property
    def losses(self) -> list[float]:
        return [loss for _, loss in self.validation]

    @property
    def progress(self) -> float:
        """How much the validation loss improved."""
        return self.losses[0] - min(self.losses)

    @property
    def headroom(self) -> float | None:
        return FP16_MAX / self.peak if self.peak else None

    @property
    def lowest_scale(self) -> float | None:
        return min((scale for _, scale in self.scales), default=None)
