"""What one run's losses say by themselves: whether it learns, and whether it diverges."""

from itertools import pairwise
from statistics import fmean, median

from autoprec.verdict.limits import LIMITS
from autoprec.verdict.runs import Run


def learns(run: Run) -> bool:
    """Whether the loss fell by more than it wobbles, and by enough to measure a gap against."""
    start, *later = run.losses
    if not later or (run.curves and run.moving_target):  # a sum of rivals says nothing
        return False
    rises = [after - before for before, after in pairwise(later) if after > before]
    steadily = start - median(later) > fmean(rises or [0.0])
    # A loss that jumps about has learned all the same if it keeps coming back far down.
    repeatedly = sum(start - loss > run.loss_size / 2 for loss in later) > 1
    enough = run.progress > LIMITS.min_learning * run.loss_size
    return run.weights_moved and enough and (steadily or repeatedly)


def has_converged(run: Run) -> bool:
    """Whether it starts and ends far below the loss of an untrained model."""
    known = LIMITS.forgotten * (run.untrained_loss or 0.0)
    return not learns(run) and 0 <= max(run.losses[0], run.losses[-1]) < known


def loss_exploded(run: Run) -> bool:
    """Whether the training loss ended far above where it began."""
    return bool(run.train_losses) and ruinous(max(run.train_losses[-3:]), run.train_losses[0], run)


def diverged(run: Run) -> bool:
    """Whether a run that stayed finite blew up all the same."""
    if not (run.losses and run.train_losses):
        return False
    if loss_exploded(run) and ruinous(run.losses[-1], run.losses[0], run):
        return True
    # The loss may come down again, to where a network of dead units leaves it.
    usual = max(run.train_losses[0], run.loss_size, key=abs)  # one batch can be an easy one
    spiked = ruinous(max(run.train_losses), usual, run)
    return spiked and not learns(run)


def ruinous(loss: float, start: float, run: Run) -> bool:
    """Whether a loss of this run is far above `start`, and no better than knowing little."""
    if run.moving_target:
        return False
    size = max(abs(start), -min(run.train_losses, default=0.0))  # it may swing about zero
    forgotten = run.untrained_loss is None or loss > LIMITS.forgotten * run.untrained_loss
    return forgotten and loss - start > LIMITS.blow_up * size
