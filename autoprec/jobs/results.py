"""What the commands return. `to_dict()` of a result is its `--json` output."""

from collections.abc import Iterable
from typing import Annotated, Any, Literal

from pydantic import Field

from autoprec.core.records import AnyCase, Record, Share
from autoprec.hardware.devices import Hardware, Support
from autoprec.jobs.options import Method
from autoprec.recipes.modes import ModeName
from autoprec.recipes.recipe import Recipe
from autoprec.verdict.findings import Finding
from autoprec.verdict.metrics import MetricEvidence
from autoprec.verdict.runs import Run

Numerics = Annotated[Literal["native", "emulated"], AnyCase]
SpeedSource = Annotated[Literal["measured", "estimated"], AnyCase]


class Performance(Record):
    """What one training step costs under a recipe."""

    speed_source: SpeedSource
    step_ms: float
    speedup: float | None
    """Against fp32. None where fp32 cannot run."""
    speedup_interval: tuple[float, float] | None = None
    """95% confidence; only for a speed-up that was timed in full."""
    speedup_range: tuple[float, float] | None = None
    step_ms_range: tuple[float, float] | None = None
    """These two are where the card's own figures are likely to lie; only for an estimate."""
    estimator: int = 1
    """Which model of the card made an estimate. The figures of two cannot be compared."""
    bound: Annotated[Literal["compute", "memory", "launch"] | None, AnyCase] = None
    """What limits an estimated step."""
    memory_bytes: int
    memory_source: Annotated[Literal["measured", "counted", "estimated"], AnyCase]
    """By the GPU's allocator, by adding up live tensors, or by that count for a target."""
    reduced_share: Share
    """Of the matmul, convolution and attention FLOPs, those in fp16, bf16 or TF32."""
    fits: bool = True
    largest_batch: int | None = None
    """The largest batch estimated to fit the target."""


class CandidateRow(Record):
    """One mode's row in the table: its best recipe and how that fared."""

    precision: ModeName
    status: Annotated[
        Literal[
            "recommended",
            "reference",
            "passed",
            "failed",
            "inconclusive",
            "slower",
            "untried",
            "unavailable",
            "today",
        ],
        AnyCase,
    ]
    reason: str
    changes: tuple[str, ...] = ()
    recipe: Recipe | None = None
    performance: Performance | None = None
    gap: float | None = None
    gap_scatter: float | None = None
    gradient_error: float | None = None
    control_gradient_error: float | None = None
    metrics: dict[str, float | None] = {}  # noqa: RUF012 - pydantic copies defaults
    """A script's own, by name."""
    headroom: float | None = None
    today: bool = False
    """It is what a script does by itself."""


class Evidence(Record):
    """What the confirming run and the soak showed for a recipe."""

    seeds: int
    paired_seed: int
    paired_steps: int
    soak_steps: int
    gap: float | None
    gap_scatter: float | None = None
    """fp32's gap to itself. It is measured only when the gap or the metric misses."""
    gradient_error: float | None = None
    """The gradient's distance from fp32's on the same step, as a share of its norm."""
    control_gradient_error: float | None = None
    """The same for fp32 with its weights disturbed by as much as the format rounds, if needed."""
    final_loss: float
    fp32_learns: bool
    fp32_initial_loss: float
    fp32_best_loss: float
    fp32_final_loss: float
    fp32_untrained_loss: float | None = None
    """With every weight matrix near zero. It tells a rescaled loss from a worse one."""
    metric: float | None = None
    fp32_metric: float | None = None
    metrics: tuple[MetricEvidence, ...] = ()
    evaluates_finitely: bool | None = None
    """Of a script's own evaluation. None if no trial reached one."""
    headroom: float | None = None
    lowest_loss_scale: float | None = None
    performance: Performance


class TrialSummary(Record):
    """One trial of the Optuna study."""

    number: int
    recipe: Recipe
    status: Literal["passed", "failed", "inconclusive"]
    reason: str
    gap: float | None = None
    speedup: float | None = None
    """Its mode's speed-up."""


class Curves(Record):
    """The runs behind the charts: the recommended recipe's, or else the most telling failure's."""

    reference: Run | None = None
    candidate: Run | None = None
    controls: tuple[Run, ...] = ()
    soak: Run | None = None


class Result(Record):
    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {getattr(self, 'status', '')}>"


class TuneResult(Result):
    status: Literal["recommended", "none", "inconclusive"]
    summary: str
    """The recommendation, or why there is none, in a sentence or two."""
    model: str
    command: tuple[str, ...] | None = None
    """A script's."""
    recipe: Recipe | None = None
    baseline: str | None = None
    report: str | None = None
    study: str | None = None
    speedup: float | None = None
    speedup_over_today: float | None = None
    """Against the mode that a script trains in by itself."""
    speed_source: SpeedSource
    numerics: Numerics
    training_steps: int
    hardware: Hardware
    options: Method
    candidates: tuple[CandidateRow, ...] = ()
    findings: tuple[Finding, ...] = ()
    evidence: Evidence | None = None
    changes: tuple[str, ...] = ()
    """What the recipe changes, and why."""
    shown: tuple[str, ...] = ()
    """What was and was not shown."""
    notes: tuple[str, ...] = ()
    main_notes: tuple[str, ...] = ()
    """Those among them that even the short answer shows."""
    replaced: tuple[str, ...] = ()
    """How the new baseline differs from the one it replaced."""
    trials: tuple[TrialSummary, ...] = ()
    curves: Curves = Field(default=Curves(), exclude=True)


class Estimate(Performance):
    """One mode on one card."""

    target: str
    precision: ModeName
    support: Support
    samples_per_s: float
    samples_per_second: float
    tokens_per_s: float | None = None
    """These three are one GPU's."""
    hours: float | None = None
    dollars: float | None = None
    """For all of the job's GPUs."""
    to_fit: str | None = None
    """The least change that makes it fit."""


class NoEstimate(Record):
    target: str
    precision: ModeName
    status: Literal["unavailable", "failed"]
    """The card lacks the mode, or the user's code raises in it."""
    reason: str


class EstimateResult(Result):
    status: Literal["ok"] = "ok"
    model: str
    parameters: int
    batch_size: int
    batches_per_step: int
    compiled: bool
    gpus: int = 1
    parallelism: str | None = None
    today: ModeName | None = None
    """The mode that a script trains in by itself."""
    targets: tuple[str, ...]
    estimates: tuple[Estimate, ...]
    missing: tuple[NoEstimate, ...] = ()
    notes: tuple[str, ...] = ()


class ScannedBatch(Record):
    """How near one batch of a scan came to overflow."""

    data: Literal["train", "validation"]
    batch: int
    peak: float | None
    module: str | None
    finite: bool


class DiagnoseResult(Result):
    status: Literal["healthy", "faulty", "inconclusive"]
    summary: str
    model: str
    precision: ModeName
    numerics: Numerics
    hardware: Hardware
    training_steps: int
    findings: tuple[Finding, ...] = ()
    fix: Recipe | None = None
    scanned: tuple[ScannedBatch, ...] = ()
    notes: tuple[str, ...] = ()


class Check(Record):
    """One gate of one baseline."""

    baseline: str
    name: str
    status: Literal["passed", "failed", "inconclusive", "skipped"]
    saved: float | None = None
    now: float | None = None
    limit: float | None = None
    unit: Literal["share", "times", "bytes", "ms", "number"] = "number"
    bound: Literal["at most", "at least"] = "at most"
    """Which side of the limit passes."""
    estimated: bool = False
    reason: str | None = None


class BaselineCheck(Record):
    """Everything that `check` learned about one baseline."""

    baseline: str
    status: Literal["passed", "failed", "inconclusive", "error"]
    precision: ModeName | None = None
    hardware: str | None = None
    numerics: Numerics | None = None
    checks: tuple[Check, ...] = ()
    findings: tuple[Finding, ...] = ()
    notes: tuple[str, ...] = ()
    mend: str | None = None
    """The command that mends a failure."""
    error: str | None = None
    updated: bool = False
    training_steps: int = 0
    seconds: float = 0.0


class CheckResult(Result):
    status: Literal["passed", "failed", "inconclusive", "error"]
    checks: tuple[Check, ...]
    findings: tuple[Finding, ...]
    baselines: tuple[BaselineCheck, ...]
    training_steps: int


class JobResult(Record):
    name: str
    status: Literal["recommended", "none", "inconclusive", "error"]
    result: TuneResult | None = None
    error: str | None = None


class SuiteResult(Result):
    status: Literal["recommended", "none", "inconclusive", "error"]
    jobs: tuple[JobResult, ...]


def worst_status(parts: Iterable[BaselineCheck | JobResult]) -> Any:
    """The status of a whole: what most needs attention among its parts."""
    order = ["error", "failed", "none", "inconclusive", "passed", "recommended"]
    return min((part.status for part in parts), key=order.index)
