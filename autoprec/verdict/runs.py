"""The numbers recorded by one training run."""

from typing import NamedTuple

from autoprec.core.records import Record
from autoprec.recipes.calls import Call
from autoprec.recipes.recipe import Recipe
from autoprec.verdict.findings import Diagnosis, Fault
from autoprec.verdict.limits import LIMITS
from autoprec.verdict.metrics import Metric, MetricEvidence


class Distance(NamedTuple):
    """How far from fp32's a result is, on the same weights."""

    own: float
    control: float | None = None
    """The same for fp32 itself, with its weights disturbed by as much as the format rounds. It can
    only widen a limit, so it is not measured where the result passes without it."""

    def allowed(self, floor: float) -> float:
        return floor + LIMITS.control_multiple * (self.control or 0.0)


class SameStep(Record):
    """The gradients against fp32's on the same weights, batch and random numbers."""

    step: int
    batches: int
    total: Distance
    tensor: str | None = None
    """The parameter nearest to its limit. None if every one's gradient is mostly noise."""
    of_tensor: Distance | None = None
    sensitive: tuple[str, ...] = ()
    """The few modules that cause most of the control's error, and so are left out of it."""


class Movement(NamedTuple):
    """The root-mean-square distance of a tensor's values from where they started."""

    size: int
    is_matrix: bool
    distances: tuple[float, ...]
    """At the first validation, before chaos or convergence can blur it, and at the last."""
    follows: bool = False
    """It is not trained, as in a moving average, and so may move very little."""
    is_buffer: bool = False
    may_stall: bool = False
    """It is stored in 16 bits, and its steps may be of any size, as a counter's are."""

    @property
    def is_statistic(self) -> bool:
        """Such as a running variance."""
        return self.is_buffer and not self.is_matrix


class Curve(Record):
    """One of a script's several losses."""

    optimizers: tuple[int, ...]
    """Those that its gradients reach, numbered as they were built."""
    line: str | None
    points: tuple[tuple[int, float], ...]
    moving_target: bool


class Compilation(Record):
    seconds: float
    from_cache: bool
    """torch had the graphs on disk already, so a first start takes longer."""
    graph_breaks: tuple[str, ...]
    """The line of each."""


class Run(Record):
    recipe: Recipe
    seed: int
    steps: int = 0
    """Optimizer steps completed."""
    train_losses: tuple[float, ...] = ()
    validation: tuple[tuple[int, float], ...] = ()
    """(step, loss), from step 0. The weights are evaluated in fp32 whatever the mode."""
    untrained_loss: float | None = None
    """The validation loss with every weight matrix near zero: that of knowing nothing."""
    metric: float | None = None
    own_validation: Distance | None = None
    """How much higher the last validation loss is in the recipe's own precision."""
    own_metric: Distance | None = None
    """How much lower `evaluate` is in the recipe's own precision."""
    lagging_statistics: bool = False
    """Batch-norm statistics made even fp32's last validation absurd, so those two are unknown."""
    evaluate_error: str | None = None
    """What `evaluate`'s own code raised in that precision."""
    numpy_of_bf16: str | None = None
    """The line at which `evaluate` hands bf16 to NumPy, which would raise outside a trial."""
    same_steps: tuple[SameStep, ...] = ()
    same_step_error: str | None = None
    """What was raised when a step was made again in fp32."""
    movement: dict[str, Movement] = {}  # noqa: RUF012 - pydantic copies defaults
    validation_samples: int = 0
    scales: tuple[tuple[int, float], ...] = ()
    """(step, loss scale): at the start and whenever it changed."""
    skips: int = 0
    settled_scale: float | None = None
    """If the first step overflowed, the scale that the run began again with."""
    peak: float | None = None
    """The largest fp16 value seen in a forward pass."""
    ranges: dict[str, tuple[float, float]] = {}  # noqa: RUF012 - pydantic copies defaults
    """Per module, the 1st percentile and the largest of its non-zero magnitudes. Soaks only."""
    fingerprint: str = ""
    """Of the initial weights and the first batches: a pair must share it."""
    weights_moved: bool = True
    moving_target: bool = False
    """A script's loss rests on its model's own actions or targets, or on a model that trains on
    another loss. It then need not fall, and may rise far."""
    curves: tuple[Curve, ...] = ()
    """For a script with several losses. `validation` is then their sum."""
    calls: tuple[Call, ...] | None = None
    """Those of a script that feed its losses."""
    left_alone: tuple[str, ...] = ()
    """The lines of its other calls."""
    metrics: tuple[Metric, ...] = ()
    names_reported: tuple[str, ...] = ()
    """Of all the numbers that a script printed or logged, if it was asked for some."""
    saw_evaluation: bool = False
    """The script reached an evaluation, or its end."""
    evaluates_finitely: bool | None = None
    """None if the script made no evaluation. False if one gave NaN or inf in fp32 too."""
    caveats: tuple[str, ...] = ()
    """What a script kept the run from testing, which no pass may leave unsaid."""
    remarks: tuple[str, ...] = ()
    sandbox_notes: tuple[str, ...] = ()
    """Those among them that say what was denied."""
    compilation: Compilation | None = None
    fault: Fault | None = None
    diagnosis: Diagnosis | None = None

    @property
    def losses(self) -> list[float]:
        return [loss for _, loss in self.validation]

    def metric_like(self, other: Metric | MetricEvidence) -> Metric | None:
        return next((own for own in self.metrics if own.name == other.name), None)

    def with_only(self, loss: Curve) -> "Run | None":
        """As if that were its one loss. None if it has no such curve."""
        own = next((one for one in self.curves if one.optimizers == loss.optimizers), None)
        if own is None:
            return None
        return self.replace(
            validation=own.points, moving_target=own.moving_target, untrained_loss=None, curves=()
        )

    @property
    def progress(self) -> float:
        """How much the validation loss improved."""
        return self.losses[0] - min(self.losses)

    @property
    def loss_size(self) -> float:
        """What to call a large loss. A converged model's first loss would be no guide."""
        return max(abs(self.losses[0]), abs(self.untrained_loss or 0.0))

    @property
    def headroom(self) -> float | None:
        return self.recipe.precision.compute.largest / self.peak if self.peak else None

    @property
    def lowest_scale(self) -> float | None:
        return min((scale for _, scale in self.scales), default=None)
