"""A recipe in the running, and how far the search has got with it."""

import math
from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple

from autoprec.jobs.results import Performance
from autoprec.recipes.fp8_settings import INSTALL_TORCHAO
from autoprec.recipes.modes import Mode
from autoprec.recipes.recipe import Recipe
from autoprec.search.tester import RecipeResult
from autoprec.verdict.findings import Diagnosis, Finding
from autoprec.verdict.runs import Compilation, Run


class State(Enum):
    UNTRIED = "untried"
    FAILED = "failed"
    PASSED = "passed"
    CONFIRMED = "confirmed"
    GIVEN_UP = "given up"
    EXCLUDED = "excluded"


class Exclusion(Enum):
    """Why a candidate is never tried."""

    UNAVAILABLE = "not on this hardware"
    OUT_OF_MEMORY = "out of memory"
    NOT_ASKED_FOR = "not asked for"
    NO_NATIVE_BF16 = "no native bf16"
    RAISES = "raises an error"
    NEEDS_TORCHAO = f"needs torchao: {INSTALL_TORCHAO}"
    NEEDS_WHOLE_BATCHES = "needs whole batches"
    SHARDED = "not with FSDP"
    NO_FP8_LAYER = "no linear layer whose sides are multiples of 16"


class Gain(NamedTuple):
    """What a speed switch adds to those before it."""

    ratio: float
    is_clear: bool
    """Beyond the noise of timing."""
    saved_ms: float
    compilation: Compilation | None = None


@dataclass(eq=False)
class Candidate:
    start: Recipe
    """The reference's settings in one mode. Repairs build on it."""
    in_trials: Recipe = field(init=False)
    """The recipe as it now is, without the `deferred` switches."""
    deferred: tuple[str, ...] = ()
    """Speed switches that are left out until the confirmation, so that repairs can see each op."""
    gains: dict[str, Gain] | None = None
    """Of each switch that was tried, kept or not. None until they have been chosen."""
    state: State = State.UNTRIED
    exclusion: Exclusion | None = None
    failure: str = ""
    """Why it last failed, in a few words."""
    changes: int = 0
    """How many knobs it turns, speed switches aside. Among equals, fewer is better."""
    is_today: bool = False
    """The script trains in this mode without autoprec."""
    performance: Performance | None = None
    trial: RecipeResult | None = None
    confirmation: RecipeResult | None = None
    soak: Run | None = None
    diagnosis: Diagnosis = field(default_factory=Diagnosis)
    """Of its latest failure."""
    findings: list[Finding] = field(default_factory=list)
    motives: dict[str, Finding] = field(default_factory=dict)
    """For each knob, the finding that first called for it."""
    seeds: list[int] = field(default_factory=list)
    """Those that the search has seen, and so must pass; a confirmation takes a new one."""
    rejected: set[Recipe] = field(default_factory=set)
    trials: int = 0
    rank: int = 0
    """Its place by the objective, from 0. The study minimises it: timings would add noise."""

    def __post_init__(self) -> None:
        self.in_trials = self.start

    def __str__(self) -> str:
        is_fp32 = self.mode is Mode.FP32
        return self.recipe.variant.label(Recipe(), " + ") if is_fp32 else str(self.mode)

    @property
    def recipe(self) -> Recipe:
        return self.in_trials.switched(*self.deferred)

    @property
    def gain(self) -> float:
        """Of all its switches together."""
        gains = (self.gains or {}).items()
        return math.prod(gain.ratio for name, gain in gains if getattr(self.recipe, name))

    @property
    def mode(self) -> Mode:
        return self.start.precision

    @property
    def is_plain_fp32(self) -> bool:
        return self.recipe.is_plain_fp32

    @property
    def is_proven(self) -> bool:
        confirmation = self.confirmation if self.state is State.CONFIRMED else None
        return confirmation is not None and confirmation.verdict.status == "passed"

    @property
    def in_the_running(self) -> bool:
        return self.state not in (State.GIVEN_UP, State.EXCLUDED)
