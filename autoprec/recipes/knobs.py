"""How a knob is declared. The knobs themselves are the fields of `Recipe`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import Enum
from typing import Any

from autoprec.recipes.modes import Mode


class Effect(Enum):
    ARITHMETIC = "arithmetic"
    """It repairs one mode's arithmetic, and means nothing in fp32."""
    OPTIMIZER = "optimizer"
    """It changes training in fp32 too, so the recipe is also held against fp32 with it."""
    SPEED = "speed"
    """A switch for speed alone. It is kept where it is timed, or estimated, to gain."""


class Problem(Enum):
    """A kind of fault, told apart by which knobs can reach it."""

    IN_A_MODULE = "a module needs more range or precision"
    GRADIENT_RANGE = "the gradients as a whole are too large or too small"
    SECOND_MOMENT_UNDERFLOW = "the optimizer's second moment underflows"
    SECOND_MOMENT_OVERFLOW = "the optimizer's second moment overflows"
    DIVERGENCE = "training diverges"
    LOST_UPDATES = "updates are too small for bf16 weights"
    AUTOCAST_CACHE = "autocast's cache changes the result"
    FP8_ROUNDING = "a linear layer needs more than fp8 gives it"


@dataclass(frozen=True)
class LogRange:
    low: float
    high: float


@dataclass(frozen=True)
class StepRange:
    """A number of steps, up to a third of a trial."""

    low: int


@dataclass(frozen=True)
class ScaleRange:
    """A loss scale: where it starts, as a power of two, and how soon it grows."""

    exponents: tuple[int, int]
    growth_intervals: tuple[int, ...]


@dataclass(frozen=True)
class Switch:
    """On or off."""


@dataclass(frozen=True)
class Choice:
    options: tuple[str, ...]
    """The cheapest first."""


@dataclass(frozen=True)
class Modules:
    """Any of the modules that a diagnosis suspects."""


@dataclass(frozen=True)
class Fp8Scalings:
    """One of fp8's scalings. A diagnosis chooses it, and the layers to skip."""

    options: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class Knob:
    effect: Effect
    values: LogRange | StepRange | ScaleRange | Switch | Choice | Modules | Fp8Scalings
    """What the search may set it to."""
    shown: Callable[[Any], str]
    """Its value in a few words, for a table."""
    reaches: tuple[Problem, ...] = ()
    alias: str | None = None
    """A shorter name for `--pin`."""
    applies: Callable[[Mode], bool] = lambda mode: True
    """Whether it means anything in a mode."""
    fits_group: Callable[[Mapping[str, Any]], bool] = lambda group: True
    """Whether an optimizer's parameter group has what it sets. One group must."""


def has_scalar(key: str) -> Callable[[Mapping[str, Any]], bool]:
    """For `fits_group`. Adafactor, for one, has a pair for its eps and may have None for a rate."""
    return lambda group: hasattr(group.get(key), "__float__")
