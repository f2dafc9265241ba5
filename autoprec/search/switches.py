"""Choosing a candidate's speed switches: one at a time, each against the best so far."""

import logging
import re

from autoprec.core.errors import AutoprecError
from autoprec.cost.performance import estimated
from autoprec.cost.timing import Time
from autoprec.process.executor import Executor
from autoprec.process.messages import AccidentError
from autoprec.recipes.recipe import KNOBS, SWITCHES, Recipe
from autoprec.search.candidate import Candidate, Gain, State
from autoprec.search.reference import open_knobs
from autoprec.verdict.findings import Finding

logger = logging.getLogger(__name__)

# Timing can tell this from nothing within seconds, and leaving out less costs little.
LEAST_GAIN = 1.03
_LOCATED = re.compile(r"(\S.*?:\d+): (.*)")


class Switches:
    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        self._broken: dict[str, Finding] = {}
        self._gains: dict[tuple[str, Recipe], Gain] = {}

    @property
    def open(self) -> list[str]:
        """Those that the user allows, and that would change something."""
        executor = self._executor
        allowed = open_knobs(executor, SWITCHES)
        if not executor.method.compile and "compile" in allowed:
            allowed.remove("compile")
        return [name for name in SWITCHES if name in allowed or self._is_the_users(name)]

    def choose(self, candidate: Candidate) -> None:
        candidate.gains = {}
        for name in (name for name in self.open if KNOBS[name].applies(candidate.mode)):
            if (gain := self._gain_unless_broken(candidate, name)) is None:
                candidate.findings.append(self._broken[name])
                continue
            candidate.gains[name] = gain
            if not (gain.is_clear or self._is_the_users(name)):
                continue
            # In fp32 a fused step is the same arithmetic, so the first trial can cover it too.
            is_harmless = name == "fused_optimizer" and not candidate.mode.half_optimizer
            if is_harmless and candidate.state is State.UNTRIED:
                candidate.start = candidate.in_trials = candidate.start.switched(name)
            else:
                candidate.deferred += (name,)

    def _is_the_users(self, name: str) -> bool:
        """Their code will compile whatever the recipe says, so that is what must be judged."""
        return name == "compile" and self._executor.profile.compiles

    def _gain_unless_broken(self, candidate: Candidate, name: str) -> Gain | None:
        if name not in self._broken:
            try:
                return self._gain(name, candidate.recipe)
            except AccidentError as accident:
                self._broken[name] = lost_switch(name, f"the process {accident}")
            except AutoprecError as error:
                self._broken[name] = lost_switch(name, str(error))
        return None

    def _gain(self, name: str, before: Recipe) -> Gain:
        recipe = before.switched(name)
        if (name, before) not in self._gains:
            subject = f"the gain of {recipe.describe(name)} in {recipe.precision}"
            activity = "estimating" if self._executor.emulated else "timing"
            self._executor.progress.stage(f"{activity} {subject}", 0)
            gain = self._gains[name, before] = self._measure(recipe, before)
            logger.info("%s is %.2fx", subject, gain.ratio)
        return self._gains[name, before]

    def _measure(self, recipe: Recipe, before: Recipe) -> Gain:
        if target := self._executor.method.target:
            cost = estimated(self._executor, recipe, before, target)
            ratio = cost.speedup or 1.0
            return Gain(ratio, ratio >= LEAST_GAIN, cost.step_ms * (ratio - 1))
        timing = self._executor.run(Time(recipe=recipe, against=before, decides_at=LEAST_GAIN))
        ratio, (low, _) = timing.speedup or 1.0, timing.interval or (1.0, 1.0)
        is_clear = ratio >= LEAST_GAIN and low > 1
        return Gain(ratio, is_clear, timing.step_ms * (ratio - 1), timing.compilation)


def lost_switch(name: str, error: str, source: str | None = None) -> Finding:
    """`error` may begin with the user's line, as one from their code does."""
    problem = error.partition("\n")[0]
    if located := _LOCATED.fullmatch(problem):
        source, problem = located.groups()
    switch = Recipe().switched(name).describe(name)
    is_a_view = name == "channels_last" and "view" in problem
    return Finding(
        cause="unsupported",
        source=source,
        message=f"{switch} is left out, since with it: {problem.rstrip('.')}.",
        remedy="Write `.reshape` for `.view`, and tune again." if is_a_view else None,
    )
