"""What a step costs: counted, and on real hardware timed in turns with fp32."""

import gc
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cached_property, partial
from statistics import fmean, median, stdev
from typing import Any, ClassVar

import torch
from scipy.special import stdtrit

from autoprec.core.records import Record
from autoprec.core.user_code import UserCodeError, calling, is_out_of_memory
from autoprec.cost.count_step import count_step
from autoprec.cost.op_counts import OpCounts
from autoprec.recipes.modes import Mode
from autoprec.recipes.recipe import Recipe
from autoprec.step.precision import Precision
from autoprec.tensors.batches import batch_size, copy_to, split
from autoprec.torch_compat import bulk
from autoprec.torch_compat.compiler import compilation, compiling_afresh
from autoprec.trials.context import WorkerContext
from autoprec.trials.replayable import ReplayableStep, backward
from autoprec.trials.task import Task
from autoprec.verdict.runs import Compilation

_BATCHES = 4
_LOSS_SCALE, _EPS_FOR_FP16 = 2.0, 1e-3
_GPU_WARM_UP_STEPS = 5
_CLOCK_TICK = 1e-6
_BLOCK_SECONDS = 0.02
_FEWEST_ROUNDS, _SECONDS_OF_ROUNDS = 7, 1.5
_NOISY_INTERVAL, _SECONDS_IF_NOISY = 1.025, 12.0
_SECONDS_IF_CLOSE = 20.0


class Stopwatch:
    """Steps of one recipe, on batches that are already on the device."""

    def __init__(self, context: WorkerContext, recipe: Recipe, pieces: int = 1) -> None:
        self._context, self._recipe, self._pieces = context, recipe, pieces
        self.takes_turns = False
        """Two models do not fit on the device, so this one exists only while it is timed."""

    @cached_property
    def _steps(self) -> list[tuple[ReplayableStep, Any]]:
        steps = self._context.sample_steps(self._recipe, _BATCHES)
        _keep_weights_finite(steps[0].precision)
        return [(step, copy_to(step.batch, self._context.device)) for step in steps]

    @property
    def precision(self) -> Precision:
        return self._steps[0][0].precision

    def release(self) -> None:
        vars(self).pop("_steps", None)
        gc.collect()

    def count(self) -> OpCounts:
        """Take the first step, op by op."""
        precision, context = self.precision, self._context
        counted = self._steps[: context.counted_passes]
        batches = [copy_to(batch, context.device) for _, batch in counted]
        steps = [step for step, _ in counted]
        context.switch_to(self._recipe)
        return count_step(
            precision.model,
            precision.updater.optimizers,
            [partial(step.forward, batch) for step, batch in zip(steps, batches, strict=True)],
            lambda loss: precision.backpropagate(loss, partial(backward, steps[0])),
            self._update,
            batch=batches[0],
            batch_size=batch_size(batches[0]),
            tf32=context.has_tf32,
            like_cuda=context.setup.emulated is not None,
            compiled=self._recipe.compile,
        )

    def compile(self) -> None:
        """For every batch, since their shapes may differ."""
        if self._recipe.compile:
            self.time(_BATCHES)

    def time(self, updates: int, first_batch: int = 0) -> float:
        """Seconds per update."""
        if self.takes_turns:
            self._seconds(_GPU_WARM_UP_STEPS, 0)
        seconds = self._seconds(updates, first_batch)
        if self.takes_turns:
            self.release()
        return seconds / updates

    def _seconds(self, updates: int, first_batch: int) -> float:
        precision, device = self.precision, self._context.device
        self._context.switch_to(self._recipe)
        started = _clock(device)
        for update in range(updates):
            for index in range(precision.accumulate):
                step, batch = self._steps[(first_batch + update + index) % len(self._steps)]
                for piece in split(copy_to(batch, device), self._pieces):
                    precision.backpropagate(step.forward(piece), partial(backward, step))
            self._update()
        return self._context.agreed(max(_clock(device) - started, _CLOCK_TICK))

    def _update(self) -> None:
        """Never skipped: a step without its update would look fast."""
        precision, setup = self.precision, self._context.setup
        is_guarded = setup.script and not self._recipe.is_plain_fp32  # as `run` will have it
        if setup.emulated and precision.scaler:
            precision.read()  # an estimate must not count what follows an overflow
        elif not setup.emulated and (precision.scaler or is_guarded):
            if not precision.scaler and precision.updater.may_skip_on_device:
                bulk.non_finite(precision.updater.gradients())
            elif not math.isfinite(precision.screen().gradient_norm):
                bulk.zero_(precision.updater.gradients())
        with calling("the optimizer's step()"):
            precision.update()
        precision.clear()


def _keep_weights_finite(precision: Precision) -> None:
    """NaN weights take other paths, and make some losses raise. Neither setting costs time."""
    if precision.scaler:
        precision.scaler.scale = min(precision.scaler.scale, _LOSS_SCALE)
    if precision.recipe.precision is Mode.FP16_TRUE and precision.recipe.eps is None:
        precision.updater.recipe = precision.updater.recipe.replace(eps=_EPS_FOR_FP16)


def _clock(device: torch.device) -> float:
    if device.type == "cpu":
        return time.process_time()
    torch.get_device_module(device).synchronize()
    return time.perf_counter()


class Timing(Record):
    step_ms: float
    speedup: float | None
    interval: tuple[float, float] | None = None
    memory_bytes: int
    memory_is_measured: bool
    reduced_share: float
    compilation: Compilation | None = None


class Time(Task[Timing]):
    answer_type: ClassVar = Timing
    recipe: Recipe
    against: Recipe | None
    """The fp32 recipe to take turns with, if any."""
    against_split: int = 1
    give_up_below: float = 0.0
    """A first impression of a speed-up under this is not worth timing in full."""
    decides_at: float | None = None
    """The caller asks only on which side of this the speed-up lies."""
    repeat: int = 0

    def execute(self, context: WorkerContext) -> Timing:
        compiling = compiling_afresh() if self.recipe.compile else nullcontext()
        with context.numerics(self.recipe), compiling, _steady_cpu(context.device):
            gc.collect()  # a fresh worker has just built a model, to choose its thread count
            own = Stopwatch(context, self.recipe)
            counts = own.count()
            own.compile()
            measured = _allocator_peak(own, context.device)
            seconds = own.time(1)
            timing = Timing(
                step_ms=1000 * seconds,
                speedup=None,
                memory_bytes=measured or counts.peak_bytes,
                memory_is_measured=measured is not None,
                reduced_share=counts.reduced_share,
                compilation=Compilation(**compilation()) if self.recipe.compile else None,
            )
            if self.against is None:
                steps = math.ceil(_BLOCK_SECONDS / seconds)
                times = (own.time(steps, index) for index in range(_BATCHES))
                return timing.replace(step_ms=1000 * median(times))
            other = Stopwatch(context, self.against, self.against_split)
            try:
                return self._compare(own, other, timing, context.device)
            except (UserCodeError, torch.OutOfMemoryError) as error:
                if not is_out_of_memory(error.__cause__ or error):
                    raise
            for stopwatch in (own, other):
                stopwatch.release()
                stopwatch.takes_turns = True
            return self._compare(own, other, timing, context.device)

    def _compare(
        self, own: Stopwatch, other: Stopwatch, first: Timing, device: torch.device
    ) -> Timing:
        other.compile()
        other.time(1 if device.type == "cpu" else _GPU_WARM_UP_STEPS)
        other_seconds = other.time(1)
        impression = 1000 * other_seconds / first.step_ms
        if impression < self.give_up_below:
            return first.replace(speedup=impression)
        slower = max(other_seconds, first.step_ms / 1000)
        steps = math.ceil(_BLOCK_SECONDS / slower)
        own_times: list[float] = []
        ratios: list[float] = []
        while not _enough(ratios, 4 * steps * slower, self.decides_at):
            turns = (other, own, own, other)
            a, b, b_again, a_again = (side.time(steps, len(ratios)) for side in turns)
            own_times += [b, b_again]
            ratios.append((a + a_again) / (b + b_again))
        speedup, interval = ratio_with_interval(ratios)
        return first.replace(step_ms=1000 * median(own_times), speedup=speedup, interval=interval)


def _enough(ratios: list[float], seconds_per_round: float, decides_at: float | None) -> bool:
    """Rounds go on for a short while, or for a longer one while the interval is wide."""
    if len(ratios) < _FEWEST_ROUNDS:
        return False
    ratio, (low, high) = ratio_with_interval(ratios)
    if decides_at is not None:
        return not low < decides_at < high or len(ratios) * seconds_per_round >= _SECONDS_IF_CLOSE
    seconds = _SECONDS_IF_NOISY if high / ratio > _NOISY_INTERVAL else _SECONDS_OF_ROUNDS
    return len(ratios) * seconds_per_round >= seconds


def ratio_with_interval(ratios: list[float]) -> tuple[float, tuple[float, float]]:
    """The geometric mean without the outer fifths, and its 95% interval (Tukey-McLaughlin).

    Trimmed, because a block that another program interrupted is far off.
    """
    logs, cut = sorted(map(math.log, ratios)), len(ratios) // 5
    kept = logs[cut : len(logs) - cut]
    centre, spread = fmean(kept), stdev([kept[0]] * cut + kept + [kept[-1]] * cut)
    error = spread * math.sqrt(len(logs)) / len(kept)
    margin = float(stdtrit(len(kept) - 1, 0.975)) * error
    return math.exp(centre), (math.exp(centre - margin), math.exp(centre + margin))


def _allocator_peak(stopwatch: Stopwatch, device: torch.device) -> int | None:
    """Warm a GPU up, and ask it for the peak while the model is alone on it."""
    if device.type != "cpu":
        stopwatch.time(_GPU_WARM_UP_STEPS)
    if device.type != "cuda":
        return None
    torch.cuda.reset_peak_memory_stats(device)
    stopwatch.time(_BATCHES)
    return torch.cuda.max_memory_allocated(device)


@contextmanager
def _steady_cpu(device: torch.device) -> Iterator[None]:
    """One thread's process time does not count the waits that a busy machine imposes."""
    if device.type == "cpu":
        torch.set_num_threads(1)
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
