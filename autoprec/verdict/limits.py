"""Every number that decides a verdict, with its basis.

"Calibrated" means chosen on the calibration half of `benchmarks/verdict.py`, which also reports a
held-out half. Those figures are from emulated arithmetic. The two numbers that users set are in
`Tolerances`.
"""

from dataclasses import dataclass

from autoprec.core.records import Record
from autoprec.recipes.loss_scaling import LossScale


class Tolerances(Record):
    loss: float = 0.01
    """`--tolerance`: how far behind fp32 a run may be, as a share of what fp32 learned."""
    metric: float = 0.01
    """`--metric-tolerance`: how far `evaluate` may drop. For a script's metric, it is a share."""


@dataclass(frozen=True)
class Limits:
    # The same step: gradients on equal weights, as a distance over the fp32 gradient's norm.

    same_step_points: tuple[int, ...] = (1, 3, 6)
    """At which of the validations. Not at step 0: an initialisation's quirks, such as layer scales
    of 1e-6, are gone in a few steps."""
    gradient_error: float = 0.1
    """For the whole gradient. Calibrated: healthy runs reach 0.09, and damage starts at 0.89."""
    tensor_gradient_error: float = 0.3
    """For one tensor, where a few flipped ReLUs weigh more. Calibrated: healthy ones reach 0.25."""
    control_multiple: float = 3.0
    """How many of the control's distances are added to both. A recipe rounds activations as well
    as weights, so it strays further: by 1 to 2.5 times in most healthy runs. Calibrated."""
    blind_distance: float = 0.5
    """If the control moves a gradient this far, that gradient is mostly noise, and shows nothing:
    a gradient of zero would be at a distance of 1."""
    few_modules: int = 3
    """An error that this many modules cause is damage, even if the control has it too."""
    spread_share: float = 0.25
    """They cause it if under this share is left without them. Assumed: a sensitive output layer
    leaves almost none, and the worst layers of a chaotic CNN leave most."""
    same_step_batches: int = 3
    """A miss counts if it is the median of this many batches: the fewest that outvote one."""
    audit_margin: float = 2.0
    """A real run is audited far more often than a trial, so a miss must be this many times the
    limit. Its repair must meet the limit itself. Assumed: still far below where damage starts."""
    negligible_gradient: float = 1e-3
    """Under SGD, a gradient this far below its group's moves nothing, so it may be lost."""

    # The updates: how far each weight matrix has moved, against the same matrix in fp32.

    movement_ratio: float = 2.0
    """Either way. Calibrated: healthy runs reach 1.4, and harmful ones start at 2.7."""
    negligible_movement: float = 0.01
    """Of the median matrix's. Weight decay alone moves an idle matrix by less."""
    steady_drift: float = 3.0
    """Its distance at the end over that at a sixth: 6 for a statistic on its way, 1 once there."""
    frozen_share: float = 0.1
    """A statistic that has moved less than this share of fp32's way is frozen. Both are assumed."""

    # The learning curve. A "tolerance" is the user's, 1% by default.

    validations: int = 6
    """After the first. Enough for a mean, and few enough to cost less than the training."""
    min_learning: float = 0.005
    """A loss that falls by less, as a share of its size, has no curve to measure a gap against:
    half precision rounds the loss itself by up to 0.4%."""
    ahead_tolerances: float = 5.0
    """A run this far ahead of fp32 trains differently from it. Healthy smooth runs are within 1."""
    final_loss_tolerances: float = 25.0
    """The last loss may be this far above fp32's, as a share of it. A huge first loss makes any gap
    look small, and this bounds what it can hide."""
    half_optimizer_final_loss: float = 0.05
    """The same share where the optimizer works in half, whose lost updates show here first."""
    half_optimizer_length: int = 4
    """Those modes are confirmed on a run this many times as long, since lost updates add up."""
    own_validation_tolerances: float = 3.0
    """Validating in half shifts a healthy loss too: by 1.4% for flan-t5-small in bf16."""
    least_learned: float = 0.1
    """For that shift, a model counts as having learned at least this share of
    its loss's size. A converged one learns nothing more, but still rounds."""
    blow_up: float = 10.0
    """A loss this many times its starting size has diverged. A judgement: an order of magnitude."""
    forgotten: float = 0.5
    """A converged model's tiny loss jumps tenfold by chance, so it has diverged only once it is
    also back above this share of an untrained model's."""

    # Controls: fp32 runs from disturbed weights, and more seeds.

    controls: int = 6
    """The most that a miss on the curve gets. Calibrated."""
    fewest_controls: int = 2
    hopeless_scatter: float = 10.0
    """The fewest will do if their scatter would have to be this many times larger to explain a
    miss in the loss. Two draws understate it so far once in 100 times."""
    update_controls: int = 1
    """Fewer will do for the updates: chaos alone stays well within their ratio. Calibrated."""
    control_disturbance: float = 4.0
    """In roundings: a control is disturbed for one step, and a recipe at every one. Calibrated."""
    scatter_multiple: float = 3.0
    """How many of the controls' root-mean-square differences from fp32 are added to a limit."""
    seeds: int = 3
    """A miss that chaos could still explain is decided by the majority of this many seeds."""
    coarse_distance: float = 0.2
    """Where the control moves the gradient this far, the same step sees only gross damage. A gap
    beyond one scatter then fails if every seed has it. Chance does that under once in 100 times."""
    gross_miss: float = 5.0
    """Validation on equal weights that misses by this factor needs no second seed."""

    # fp16's range.

    headroom: float = 2.0
    """How far below 65,504 values must stay. Batches that trials never meet go higher."""
    comfortable_scale: float = 128.0
    """A loss scale below this is on the brink: small gradients begin to be flushed to zero."""
    scale_kept: float = 1 / 16
    """Four halvings. A scale that falls further, below 1 or below a saved one, has collapsed."""

    # The soak. Growth is the factor by which a module's peak rose in the last half of the run.

    longest_soak: int = 10
    """In trials' lengths: enough to reach the late overflow of `suites/cases`."""
    first_growth: float = 1.2
    """Doubles the soak at its first checkpoint. Healthy models settle within a doubling or two."""
    later_growth: float = 2.5
    """Doubles it later on. Models that overflow after hundreds of steps grow faster than this..."""
    accelerating_growth: float = 1.4
    """...or grow at least this fast..."""
    acceleration: float = 1.3
    """...and by this power of the stretch before. Exponential growth has a power of 2."""
    doublings_ahead: int = 3
    """How far a steady trend is followed, in doublings of the run's length."""
    steps_for_a_trend: int = 20
    """In fewer steps, single batches make trends."""
    smallest_mask: float = 1000.0
    """A constant negative value this large is a mask; -1e4 is the smallest in common use."""
    negligible_peak: float = 1.0
    """Values that start at zero, like an adapter's, grow by large factors and mean nothing."""

    # `check`: drift from the saved evidence. All but the speed-up repeat on unchanged code, so
    # their slack is for harmless edits and other library versions.

    reduced_share_kept: float = 0.9
    """Leaves room for a small new layer in fp32, but not for a block outside autocast."""
    memory_growth: float = 1.1
    """As much as the estimate sets aside for the allocator's slack."""
    step_time_growth: float = 1.2
    """For an estimate. Just under the quarter more time that the measured gate must catch."""
    speedup_kept: float = 0.9
    """A quarter more time in the low-precision path leaves 0.8 of the speed-up."""
    timing_repeats: int = 2
    """A busy machine can spoil one measurement, so a miss gets these, and the median counts."""
    learning_kept: float = 0.5
    """Coarse, to name a model that has stopped learning. The final loss is the finer gate."""
    final_loss_drift: float = 0.05
    """Of an untrained model's loss: room for another split of the data, or a small retuning..."""
    final_loss_growth: float = 3.0
    """...but never beyond this multiple of the saved loss, however large the first one was."""
    metric_drift: float = 0.05
    """Of the saved metric: two standard errors of an accuracy of 0.85 on 250 samples."""
    rescaled_loss: float = 1.25
    """An untrained model's loss hardly depends on the seed. This much change is a new scale."""
    reference_seeds: int = 6
    """fp32 is worse than it was only if it is so on this many seeds, beyond their scatter."""


LIMITS = Limits()


def collapse_point(scaling: LossScale) -> float:
    """Below this, a dynamic scale shrinks gradients instead of protecting them."""
    return min(1.0, scaling.init * LIMITS.scale_kept)
