"""Count a step once in each mode, and cost it on each card."""

from collections.abc import Sequence

from autoprec.core.errors import AutoprecError
from autoprec.cost.mode_counts import CountedModes, has_mode
from autoprec.cost.performance import costed
from autoprec.hardware.catalogue import Gpu, all_gpus, find_gpu
from autoprec.jobs.options import EstimateOptions, Options
from autoprec.jobs.progress import Progress
from autoprec.jobs.results import Estimate, EstimateResult, NoEstimate
from autoprec.process.executor import Source, name_of, open_executor
from autoprec.recipes.modes import Mode
from autoprec.trials.setup import Purpose
from autoprec.trials.task import NeedsValues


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

    def count(purpose: Purpose) -> CountedModes:
        # Without val_data(), as little as can be is held out.
        run = Options(val_batches=1, keep=options.keep, allow_network=options.allow_network)
        card, size = newest.describe(), options.batch_size
        with open_executor(source, run, card, progress, purpose, size) as executor:
            return CountedModes(executor, possible, compile=options.compile)

    try:
        counted = count(Purpose.ESTIMATE)
    except NeedsValues as need:
        progress.tell(f"{need}, so the model runs for real")
        counted = count(Purpose.ESTIMATE_ON_WEIGHTS)
        if not any(step.notes for step in counted.steps.values()):
            counted.notes.append(f"{need}, so the model ran for real.")
    cells = [cell for gpu in gpus for cell in _row(counted, gpu, modes)]
    return EstimateResult(
        model=name_of(source),
        parameters=counted.parameters,
        batch_size=counted.fp32.counts.batch_size,
        batches_per_step=counted.fp32.batches,
        compiled=counted.compiled,
        targets=tuple(gpu.id for gpu in gpus),
        estimates=tuple(cell for cell in cells if isinstance(cell, Estimate)),
        missing=tuple(cell for cell in cells if isinstance(cell, NoEstimate)),
        notes=tuple(dict.fromkeys(counted.notes)),
    )


def _row(counted: CountedModes, gpu: Gpu, modes: Sequence[Mode]) -> list[Estimate | NoEstimate]:
    fp32, support = counted.fp32, gpu.describe().precisions
    missing = {mode: why for mode in modes if (why := counted.why_none(gpu, mode))}
    here = [mode for mode in modes if mode not in missing]
    costs = costed([counted.steps[mode].counts for mode in here], fp32.counts, gpu)
    estimates = (
        Estimate(
            target=gpu.id,
            precision=mode,
            support=support[mode],
            samples_per_second=1000 * fp32.counts.batch_size * fp32.batches / cost.step_ms,
            **dict(cost),
        )
        for mode, cost in zip(here, costs, strict=True)
    )
    return [*estimates, *missing.values()]
