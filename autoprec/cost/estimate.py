"""Count a step once in each mode, and cost it on each card."""

from collections.abc import Sequence

from autoprec.core.errors import AutoprecError
from autoprec.cost.fitting import change_that_fits
from autoprec.cost.mode_counts import CountedModes, has_mode
from autoprec.cost.performance import costed
from autoprec.hardware.catalogue import Gpu, all_gpus, find_gpu
from autoprec.jobs.options import EstimateOptions, Options
from autoprec.jobs.progress import Progress
from autoprec.jobs.results import Estimate, EstimateResult, NoEstimate, Performance
from autoprec.process.executor import Source, name_of, open_executor
from autoprec.recipes.modes import Mode
from autoprec.trials.setup import Purpose
from autoprec.trials.task import NeedsValues

_MS_IN_AN_HOUR = 3.6e6


def estimate(source: Source, options: EstimateOptions, progress: Progress) -> EstimateResult:
    gpus = list({gpu.id: gpu for gpu in map(find_gpu, options.target)}.values() or all_gpus())
    modes = [mode for mode in Mode if mode in options.precision or not options.precision]
    # The user's code sees one card, and the newest offers it the most.
    newest = max(gpus, key=lambda gpu: gpu.capability)
    if not (possible := [mode for mode in modes if has_mode(newest, mode)]):
        raise AutoprecError(
            f"the {' and the '.join(gpu.name for gpu in gpus)} cannot run {', '.join(modes)}. "
            "TF32 needs compute capability 8.0, and fp8 needs 8.9."
        )

    def answer(purpose: Purpose, need: NeedsValues | None = None) -> EstimateResult:
        # Without val_data(), as little as can be is held out.
        run = Options(val_batches=1, keep=options.keep, allow_network=options.allow_network)
        card, size = newest.describe(), options.batch_size
        with open_executor(source, run, card, progress, purpose, size) as executor:
            counted = CountedModes(executor, possible, compile=options.compile)
            cells = [cell for gpu in gpus for cell in _row(counted, gpu, modes, options)]
        if need and not any(step.notes for step in counted.steps.values()):
            counted.notes.append(f"{need}, so the model ran for real.")
        spread = counted.spread
        return EstimateResult(
            model=name_of(source),
            parameters=counted.parameters,
            batch_size=counted.fp32.counts.batch_size,
            batches_per_step=counted.fp32.batches,
            compiled=counted.compiled,
            gpus=spread.gpus,
            parallelism=spread.kind if spread.gpus > 1 else None,
            today=counted.today,
            targets=tuple(gpu.id for gpu in gpus),
            estimates=tuple(cell for cell in cells if isinstance(cell, Estimate)),
            missing=tuple(cell for cell in cells if isinstance(cell, NoEstimate)),
            notes=tuple(dict.fromkeys(counted.notes)),
        )

    try:
        return answer(Purpose.ESTIMATE)
    except NeedsValues as need:
        progress.tell(f"{need}, so the model runs for real")
        return answer(Purpose.ESTIMATE_ON_WEIGHTS, need)


def _row(
    counted: CountedModes, gpu: Gpu, modes: Sequence[Mode], options: EstimateOptions
) -> list[Estimate | NoEstimate]:
    fp32, support = counted.share(Mode.FP32), gpu.describe().precisions
    missing = {mode: why for mode in modes if (why := counted.why_none(gpu, mode))}
    here = [mode for mode in modes if mode not in missing]
    steps = [fp32 if mode is Mode.FP32 else counted.share(mode) for mode in here]

    def estimate_of(mode: Mode, cost: Performance) -> Estimate:
        samples = 1000 * fp32.batch_size * counted.fp32.batches / cost.step_ms
        hours = options.total_steps * cost.step_ms / _MS_IN_AN_HOUR if options.total_steps else None
        return Estimate(
            target=gpu.id,
            precision=mode,
            support=support[mode],
            samples_per_s=samples,
            samples_per_second=samples,
            tokens_per_s=samples * fp32.sample_tokens if fp32.sample_tokens else None,
            hours=hours,
            dollars=hours * counted.spread.gpus * options.price
            if hours and options.price
            else None,
            to_fit=None if cost.fits else change_that_fits(counted, gpu, mode),
            **dict(cost),
        )

    return [*map(estimate_of, here, costed(steps, fp32, gpu)), *missing.values()]
