"""What one training run is to do."""

from autoprec.core.records import Record
from autoprec.recipes.calls import Call
from autoprec.recipes.recipe import Recipe
from autoprec.verdict.judge import Rules
from autoprec.verdict.runs import Run


class Control(Record):
    """Disturbs an fp32 run's first step, to see how far fp32 strays from itself."""

    disturbance: float
    """The most that a weight is moved, as a share of it."""
    draw: int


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
    """The fp32 run that it is paired with."""
    controls: tuple[Run, ...] = ()
    """Those of the reference, if the updates are to be judged as the run goes."""
    rules: Rules = Rules()
    settle_scale: bool = False
    """Lower the starting scale if the first step overflows."""
    prune: bool = False
    """Stop as soon as the verdict is sure to be a failure."""
    control: Control | None = None
    calls: tuple[Call, ...] | None = None
    """Those of a script that run under the recipe. None in fp32, which finds out."""
    seeks_metrics: bool = False
    """A script goes on to an evaluation after the last step."""
