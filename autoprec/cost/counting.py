"""Counting a step's work, for an estimate. The step runs on placeholders wherever it can."""

from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from statistics import fmean
from typing import Any, ClassVar

from torch import Tensor
from torch.utils.checkpoint import checkpoint

from autoprec.core.errors import AutoprecError
from autoprec.core.records import Record
from autoprec.cost.op_counts import OpCounts
from autoprec.cost.placeholders import Placeholders, placeholders_in_use
from autoprec.cost.reads import Branch
from autoprec.cost.timing import Stopwatch
from autoprec.cost.trial_batch import trial_batch_for
from autoprec.emulation.randomness import paired_randomness
from autoprec.recipes.recipe import Recipe
from autoprec.step.updater import Updater
from autoprec.tensors.batches import tensors_in
from autoprec.torch_compat.patching import Function, Patches
from autoprec.trials.blocks import repeated_blocks
from autoprec.trials.context import WorkerContext
from autoprec.trials.task import NeedsValues, Task

# The first pass of a step creates the gradients, and each later one adds to them.
_DISTINCT_PASSES = 2
_IDLE_WORTH_A_NOTE = 0.01


class Idle(Record):
    """The trainable weights that a step's path did not reach."""

    share: float
    bytes: int
    """What their gradients and optimizer state would take."""


class Counted(Record):
    counts: OpCounts
    batches: int = 1
    """How many a script accumulates in the step."""
    idle: Idle | None = None
    notes: tuple[str, ...] = ()


class Count(Task[Counted]):
    """One step's work, as a GPU would do it."""

    answer_type: ClassVar = Counted
    recipe: Recipe
    checkpoints: bool = False
    """As if each repeated block made its activations again in the backward pass."""

    def execute(self, context: WorkerContext) -> Counted:
        outer = placeholders_in_use()
        placeholders = outer or Placeholders()
        with context.numerics(self.recipe):
            try:
                counted = self._count(context, placeholders)
            except AutoprecError:
                if outer or not placeholders.has_skipped:
                    raise
                # A fault of the user's own raises again.
                return self._on_real_values(context, "The step cannot run on placeholders")
            branches = placeholders.reads.branches
            if not (guessed := [branch for branch in branches if branch.on_placeholder]):
                return _noting(counted, *_path_taken(branches))
            cause = f"{guessed[0].line} branches on values"
            if not outer:
                return self._on_real_values(context, cause)
            counted = _with_idle_weights(counted)
            # fp32 is counted first, and decides for every mode.
            outer.real_step_bytes = outer.real_step_bytes or _real_bytes(context, counted.counts)
            if outer.could_be_real:
                raise NeedsValues(cause)
        return _noting(
            counted,
            f"{cause}, and the step is too large to run for real. The count is of the path that "
            "placeholder values take, which may not be yours.",
        )

    def _on_real_values(self, context: WorkerContext, cause: str) -> Counted:
        counted = self._count(context, None)
        real = counted.counts.batch_size
        wanted = context.setup.batch_size or context.full_batch_size or real
        scaled = f", and scaled to {wanted:,}" if wanted != real else ""
        note = f"{cause}, so it was counted on a real batch of {real:,}{scaled}."
        return _noting(counted.replace(counts=counted.counts.at_batch_size(wanted)), note)

    def _count(self, context: WorkerContext, placeholders: Placeholders | None) -> Counted:
        """Without `placeholders`, on the batch that trials train on."""
        if context.accumulated_sizes:
            counted = self._script_step(context, placeholders)
        else:
            with context.at_full_size() if placeholders else nullcontext():
                counted = self._passes(context, 1, placeholders)
        size = counted.counts.batch_size
        if placeholders is None or (wanted := context.setup.batch_size or size) == size:
            return counted
        return _noting(
            counted.replace(counts=counted.counts.at_batch_size(wanted)),
            f"The step was counted on a batch of {size:,}, and scaled to {wanted:,}.",
        )

    def _script_step(self, context: WorkerContext, placeholders: Placeholders | None) -> Counted:
        passes, sizes = context.counted_passes, context.accumulated_sizes
        if passes > _DISTINCT_PASSES + 1 and len(sizes) == passes and self._are_alike(context):
            one, two = (self._passes(context, n, placeholders) for n in (1, _DISTINCT_PASSES))
            counted = two.replace(counts=_accumulated(one.counts, two.counts, passes))
        else:
            counted = self._passes(context, passes, placeholders)
        size = max(1, round(fmean(sizes)))
        return counted.replace(counts=counted.counts.replace(batch_size=size), batches=len(sizes))

    def _are_alike(self, context: WorkerContext) -> bool:
        steps = context.sample_steps(self.recipe, context.counted_passes)
        return len({tuple(t.shape for t in tensors_in(step.batch)) for step in steps}) == 1

    def _passes(
        self, context: WorkerContext, count: int, placeholders: Placeholders | None
    ) -> Counted:
        """That many passes, and the update."""
        stopwatch = Stopwatch(context, self.recipe)
        model = stopwatch.precision.model
        reached: set[Tensor] = set()

        def noting_gradients(step: Function) -> Function:
            def noted(*args: Any) -> None:
                reached.update(
                    p for p in stopwatch.precision.updater.parameters if p.grad is not None
                )
                step(*args)

            return noted

        with (
            Patches() as patches,
            paired_randomness(model, context.device.type, keep_dtypes=True),
            placeholders.counting() if placeholders else nullcontext(),
        ):
            patches.set_attribute(context, "counted_passes", count)
            for block in repeated_blocks(model) if self.checkpoints else ():
                forward = partial(checkpoint, block.forward, use_reentrant=False)
                patches.set_attribute(block, "forward", forward)
            patches.set_attribute(Updater, "step", noting_gradients(Updater.step))
            counts = stopwatch.count()
        return Counted(counts=counts, idle=_idle(stopwatch.precision.updater, reached))


def _idle(updater: Updater, reached: set[Tensor]) -> Idle | None:
    """They are taken to need as much state as the others."""
    trainable = {weight for weight in updater.parameters if weight.requires_grad}
    if not (idle := sum(weight.nbytes for weight in trainable - reached)):
        return None
    used = sum(weight.nbytes for weight in reached)
    state = sum(t.nbytes for weight in reached for t in tensors_in(updater.state_of(weight)))
    return Idle(share=idle / (idle + used), bytes=round(idle * (1 + state / (used or 1))))


def _with_idle_weights(counted: Counted) -> Counted:
    """Real values would probably reach them, as a router does its experts."""
    if not (idle := counted.idle) or idle.share < _IDLE_WORTH_A_NOTE:
        return counted
    peaks = (size._replace(fixed=size.fixed + idle.bytes) for size in counted.counts.live_bytes)
    return _noting(
        counted.replace(counts=counted.counts.replace(live_bytes=tuple(peaks))),
        f"Warning: that path misses {idle.share:.0%} of the trainable weights. Their gradients "
        "and optimizer state are counted, but not their work: the real step is slower and larger.",
    )


def _real_bytes(context: WorkerContext, counts: OpCounts) -> int:
    """The memory of the step that would run for real: a model file's is on part of the batch."""
    if context.full_batch_size:
        batch_norm = any(kernel.kind == "batch_norm" for kernel in counts.kernels)
        if samples := trial_batch_for(counts.batch_size, counts.flops, batch_norm=batch_norm):
            counts = counts.at_batch_size(samples)
    return counts.peak_bytes


def _accumulated(one: OpCounts, two: OpCounts, passes: int) -> OpCounts:
    """A step of many alike passes, from the counts of one and of two."""
    pairs = zip(one.kernels, two.kernels, strict=False)
    start = next((index for index, (a, b) in enumerate(pairs) if a != b), len(one.kernels))
    further = two.kernels[start : start + len(two.kernels) - len(one.kernels)]
    repeated = further * (passes - _DISTINCT_PASSES)
    return two.replace(kernels=(*two.kernels[:start], *repeated, *two.kernels[start:]))


def _path_taken(branches: Sequence[Branch]) -> list[str]:
    return [
        f"{branch.line} branches on values, so the count is of the path that one real batch took."
        for branch in branches[:1]
    ]


def _noting(counted: Counted, *notes: str) -> Counted:
    return counted.replace(notes=(*notes, *counted.notes))
