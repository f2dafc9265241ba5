"""What one training run is to do."""

from autoprec.core.recipe import Recipe
from autoprec.core.records import Record
from autoprec.core.runs import Run
from autoprec.core.verdict import Limits


class Plan(Record):
    recipe: Recipe
    seed: int
    steps: int
    soak: bool = False
    """Train as the user will: stock dropout, no replays, and longer while values grow."""
    strict: bool = False
    """TF32 off everywhere, as for a reference."""
    split: int = 1
    fp32_fits: bool = True
    """If not, the weights cannot be evaluated in fp32 either."""
    reference: Run | None = None
    """The run to stop early against."""
    limits: Limits = Limits()
    repeat: int = 0
    """Tells two otherwise equal runs apart."""
