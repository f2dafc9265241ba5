"""A script's learning curve: its training loss in fp32, averaged between a trial's checkpoints.

Each loss is taken before the update that learns from it, so it stands in for a validation loss.
"""

from collections.abc import Sequence
from statistics import fmean

from autoprec.trials.course import checkpoints

_FIRST_STEPS = 3


def curve(losses: Sequence[float], steps: int) -> tuple[tuple[int, float], ...]:
    """(step, loss) from step 0, for as much of a run of `steps` as there are losses."""
    if not losses:
        return ()
    ends = checkpoints(steps)
    first = fmean(losses[: max(1, min(_FIRST_STEPS, ends[0] // 2))])
    windows = zip([0, *ends], ends, strict=False)
    later = [(b, fmean(losses[min(a, b - 1) : b])) for a, b in windows if b <= len(losses)]
    return ((0, first), *later)
