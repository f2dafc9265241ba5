"""How much of each batch a CPU trains on, when it stands in for a GPU."""

from torch import nn

from autoprec.torch_compat.internals import BatchNorm

# The forward and backward passes of a step. At 100 GFLOPs, a search takes a CPU core half an hour.
_LONG_STEP_FLOPS = 100e9
_SHORT_STEP_FLOPS = 25e9
# Statistics over fewer samples make training itself erratic.
_FEWEST_FOR_BATCH_NORM = 8


def trial_batch_for(batch_size: int, flops: float, *, batch_norm: bool) -> int | None:
    """For a step of that many FLOPs. None for the whole batch."""
    if flops <= _LONG_STEP_FLOPS:
        return None
    fewest = _FEWEST_FOR_BATCH_NORM if batch_norm else 1
    samples = max(fewest, int(batch_size * _SHORT_STEP_FLOPS / flops))
    return samples if samples < batch_size else None


def has_batch_norm(model: nn.Module) -> bool:
    return any(isinstance(module, BatchNorm) for module in model.modules())


def describe_trial_batch(model: nn.Module, samples: int, whole: int) -> str:
    statistics = ", and batch norm sees other statistics" if has_batch_norm(model) else ""
    return (
        f"The numerics were tested on the first {samples:,} of each batch's {whole:,} samples, to "
        f"spare the CPU; speed, memory and underflow are for all {whole:,}. "
        f"Fewer samples were seen{statistics}. `--trial-batch {whole}` tests whole batches."
    )
