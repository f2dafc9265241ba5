"""The recipes that the search starts from, what a step of each costs, and which is best."""

import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import takewhile
from typing import Literal

from autoprec.core.errors import AutoprecError
from autoprec.core.wording import size, times
from autoprec.cost.fp8_layers import ChooseFp8Layers, Fp8Layers
from autoprec.cost.performance import estimated, measured
from autoprec.jobs.results import Performance
from autoprec.process.executor import accident_in_fp32
from autoprec.process.messages import AccidentError
from autoprec.recipes.formats import BF16
from autoprec.recipes.fp8_settings import Fp8, has_torchao
from autoprec.recipes.modes import Mode
from autoprec.recipes.recipe import Recipe
from autoprec.search.candidate import Candidate, Exclusion, State
from autoprec.search.reference import open_knobs
from autoprec.search.switches import Switches
from autoprec.search.tester import RecipeTester
from autoprec.verdict.findings import Finding

logger = logging.getLogger(__name__)

NOISE = 0.05
# Switches gain about as much in one mode as in the next, so a mode this far behind stays behind.
_REACH_OF_SWITCHES = 1.3

Objective = Literal["speed", "memory"]


def merit(performance: Performance | None, objective: Objective) -> tuple[float, float, float]:
    """Higher is better: (at least, most likely, at most). What is not yet known might be best."""
    if performance is None:
        return math.inf, math.inf, math.inf
    if objective == "memory":
        value = 1 / max(1, performance.memory_bytes)
    else:
        value = performance.speedup or 1 / performance.step_ms
    low, high = (objective == "speed" and performance.speedup_interval) or (value, value)
    return low, value, high


def best(candidates: Sequence[Candidate], objective: Objective) -> Candidate | None:
    """Of those within noise of the best: fp32, else the fewest changes, else the mildest mode."""
    running = [candidate for candidate in candidates if candidate.in_the_running]
    running = [c for c in running if c.performance is None or c.performance.fits] or running
    merits = {candidate: merit(candidate.performance, objective) for candidate in running}
    if not running:
        return None
    low, value, _ = max(merits.values(), key=lambda merit: merit[1])
    level = [c for c in running if merits[c][1] * (1 + NOISE) >= value or merits[c][2] >= low]
    # A tie must not take from a script the speed or memory that it has by itself.
    own = [c for c in level if c.is_today and not (c.changes or c.state is State.FAILED)]
    to_beat = max((merits[c][1] for c in own if c.performance), default=0)
    return min(
        (c for c in level if not (c.is_plain_fp32 and merits[c][1] < to_beat)),
        key=lambda c: (
            not (objective == "speed" and _is_faster_fp32(c)),
            not c.is_plain_fp32,
            c.changes + (c.state is State.FAILED),  # it will take a change at least
            list(Mode).index(c.mode),
        ),
    )


def _is_faster_fp32(candidate: Candidate) -> bool:
    """A switch risks less than a narrower format, so any gain that timing can show is enough."""
    interval = candidate.performance and candidate.performance.speedup_interval
    is_sound = candidate.mode is Mode.FP32 and candidate.state is not State.FAILED
    return bool(is_sound and interval and interval[0] > 1)


class Ranking:
    """The candidates, the mildest first. So the first is fp32 itself."""

    def __init__(self, tester: RecipeTester, *, measures_speed: bool) -> None:
        """Without `measures_speed`, nothing is timed or estimated."""
        self.candidates: list[Candidate] = []
        self._tester, self._executor, self._measures_speed = tester, tester.executor, measures_speed
        self._method = tester.executor.method
        self._rated: set[Recipe] = set()
        self._switches = Switches(tester.executor)
        self.fp8_layers: Fp8Layers | None = None
        self.today: Candidate | None = None
        """What a script does by itself, unless that is eager fp32. It is rated, and never tried."""

    @property
    def may_compile(self) -> bool:
        return "compile" in self._switches.open

    def rank_early(self) -> None:
        """Speed needs no training, so it is known first, unless fp32 cannot take a step."""
        if not self._tester.fp32_can_be_timed:
            return
        try:
            self._performance(self._tester.reference, final=False)
        except AccidentError as accident:
            if accident.fault.kind != "out-of-memory":
                raise accident_in_fp32(accident.fault) from None
        except AutoprecError:
            pass  # the reference will raise it too, or show that divergence provoked it
        else:
            self.rank()

    def rank(self) -> None:
        """Start afresh from the reference's settings."""
        reference = self._tester.reference
        self.candidates = [
            Candidate(start, changes=len(start.repairs(reference))) for start in self.starts()
        ]
        for candidate in self.candidates:
            candidate.is_today = candidate.mode is self._executor.profile.today
            if exclusion := self._rate_or_exclude(candidate):
                candidate.state, candidate.exclusion = State.EXCLUDED, exclusion
        self._rate_today()
        self.add_switches()
        objective = self._method.objective
        ranked = sorted(self.candidates, key=lambda c: -merit(c.performance, objective)[1])
        for rank, candidate in enumerate(ranked):
            candidate.rank = rank

    def starts(self) -> Iterator[Recipe]:
        """Each mode as it is."""
        asked = self._method.precision
        for mode in (mode for mode in Mode if not asked or mode in asked or mode is Mode.FP32):
            caches = mode.autocasts and bool(open_knobs(self._executor, ["autocast_cache"]))
            start = self._tester.reference.in_mode(mode).replace(autocast_cache=caches)
            yield start.replace(fp8=self._fp8_to_start_with()) if mode.uses_fp8 else start

    def add_switches(self, *, to: Candidate | None = None) -> None:
        """To each mode that might lead with them, and `to` one that is about to be tried."""
        for candidate in list(self.candidates):
            if candidate.gains is not None or not (
                candidate.in_the_running and candidate.performance
            ):
                continue
            if candidate is not to and not self._may_lead_with_switches(candidate):
                continue
            # Plain fp32 stays as it is, to be the reference.
            switched = Candidate(candidate.start) if candidate.is_plain_fp32 else candidate
            self._switches.choose(switched)
            candidate.gains = switched.gains
            if switched.recipe.variant == Recipe(precision=candidate.mode):
                candidate.findings = switched.findings
                continue
            if switched is not candidate:
                self.candidates.insert(1, switched)
            self.rate(switched)

    def rate(self, candidate: Candidate, *, final: bool = False) -> None:
        """Find what a step of its recipe costs."""
        if not self._measures_speed or (
            candidate.is_plain_fp32 and not self._tester.fp32_runs_whole
        ):
            return
        try:
            candidate.performance = self._performance(candidate.recipe, final=final)
        except AccidentError as accident:
            if candidate.is_plain_fp32 and accident.fault.kind != "out-of-memory":
                raise accident_in_fp32(accident.fault) from None
            if accident.fault.kind == "device-error" and candidate.state is State.UNTRIED:
                return  # its trial will show where
            candidate.state, candidate.failure = State.GIVEN_UP, accident.fault.summary
            message = f"while it was timed, the process {accident}."
            candidate.findings.append(
                Finding(cause=accident.fault.cause, precision=str(candidate.mode), message=message)
            )
        except AutoprecError:  # an untried mode's trial will show where
            if candidate.is_plain_fp32 or candidate.state is not State.UNTRIED:
                raise

    def worth_trying(self) -> list[Candidate]:
        """Those that fp32 does not beat, fp32 included."""
        fp32, objective = self.candidates[:1], self._method.objective
        return [c for c in self.candidates if best([*fp32, c], objective) is c]

    def next_to_try(self) -> Candidate | None:
        """The first that is still open, and would beat fp32 and everything proven so far."""
        open_ones = (c for c in self.candidates[1:] if c.state is not State.CONFIRMED)
        return next((c for c in open_ones if self._best_of_proven(c) is c), None)

    def best_proven(self) -> Candidate | None:
        leading = self._best_of_proven()
        return leading if leading and leading.is_proven else None

    def leader(self) -> Candidate | None:
        """One that could not be judged leads only if no other is proven to beat fp32."""
        proven = self.best_proven()
        running = self.candidates
        if proven and not proven.is_plain_fp32:
            running = [c for c in running if c.is_proven or c.state is not State.CONFIRMED]
        return best(running, self._method.objective)

    def _best_of_proven(self, *challengers: Candidate) -> Candidate | None:
        proven = [c for c in self.candidates if c.is_proven or c.is_plain_fp32]
        return best([*proven, *challengers], self._method.objective)

    def _may_lead_with_switches(self, candidate: Candidate) -> bool:
        """An estimate is cheap. Timing is not, least of all where it compiles."""
        if self._executor.emulated or candidate.mode.uses_fp8:
            return True
        objective = self._method.objective
        plain = {
            c: merit(c.performance, objective)[1] / (c.gain if objective == "speed" else 1)
            for c in self.candidates
            if c.in_the_running and c.performance
        }
        has_milder_equal = any(
            c.mode.half and candidate.mode.half and plain[c] * (1 + NOISE) >= plain[candidate]
            for c in takewhile(lambda c: c is not candidate, plain)
        )
        return not has_milder_equal and plain[candidate] * _REACH_OF_SWITCHES >= max(plain.values())

    def _rate_today(self) -> None:
        mode, compiles = self._executor.profile.today, self._executor.profile.compiles
        if mode and self._executor.hardware.precisions[mode] == "unavailable":
            mode = Mode.FP32  # TF32's switch does nothing on such a card
        if mode and (compiles or mode is not Mode.FP32):
            start = self._tester.reference.in_mode(mode)
            start = start.replace(half_reduction=self._executor.profile.reduces_in_half)
            self.today = Candidate(start.replace(autocast_cache=mode.autocasts, compile=compiles))
            self.rate(self.today)

    def _fp8_to_start_with(self) -> Fp8:
        hardware = self._executor.hardware
        is_possible = has_torchao() and not self._executor.profile.is_sharded
        if hardware.precisions[Mode.FP8_MIXED] == "unavailable" or not is_possible:
            return Fp8()
        task = ChooseFp8Layers(hardware=hardware, compiled=self.may_compile)
        with suppress(AutoprecError, AccidentError):  # its trial will show where
            self.fp8_layers = self._executor.run(task)
        is_open = self.fp8_layers and open_knobs(self._executor, ["fp8"])
        return Fp8(skip=self.fp8_layers.skip) if self.fp8_layers and is_open else Fp8()

    def _rate_or_exclude(self, candidate: Candidate) -> Exclusion | None:
        hardware, asked, mode = self._executor.hardware, self._method.precision, candidate.mode
        if hardware.precisions[mode] == "unavailable":
            return Exclusion.UNAVAILABLE
        if self._executor.profile.is_sharded and not mode.can_be_sharded:
            if asked == (mode,):
                raise AutoprecError(f"{mode} does not go with FSDP; use a mixed mode")
            return Exclusion.SHARDED
        if mode.uses_fp8 and not has_torchao():
            if asked == (mode,):
                raise AutoprecError(f"{mode} {Exclusion.NEEDS_TORCHAO.value}")
            return Exclusion.NEEDS_TORCHAO
        if mode.uses_fp8 and self.fp8_layers and not self.fp8_layers.count:
            if asked == (mode,):  # it would pass, as bf16-mixed
                raise AutoprecError(f"{mode} cannot apply: there is {Exclusion.NO_FP8_LAYER.value}")
            return Exclusion.NO_FP8_LAYER
        self.rate(candidate)
        if mode is Mode.FP32 and not self._tester.fp32_runs_whole:
            return Exclusion.OUT_OF_MEMORY
        if asked:
            return None if mode in asked else Exclusion.NOT_ASKED_FOR
        # Whether updates and Adam's moments round away depends on the whole batch's gradient.
        if mode.half_optimizer and self._method.trial_batch and self._method.objective == "speed":
            return Exclusion.NEEDS_WHOLE_BATCHES
        if hardware.precisions[mode] == "accelerated" or mode is Mode.FP32:
            return None
        if mode.compute is BF16 and hardware.kind != "cpu":
            return Exclusion.NO_NATIVE_BF16
        # Not worth repairing where it cannot be faster.
        unrated = candidate.performance is None and self._method.objective == "speed"
        return Exclusion.RAISES if unrated else None

    def _performance(self, recipe: Recipe, *, final: bool) -> Performance:
        executor, tester = self._executor, self._tester
        name, is_new = recipe.label(tester.reference), recipe not in self._rated
        self._rated.add(recipe)
        if is_new or (final and not executor.emulated):
            activity = "estimating" if executor.emulated else "timing"
            executor.progress.stage(f"{activity} {name}", tester.steps_ahead)
        fp32 = tester.reference if tester.fp32_can_be_timed else None
        if target := self._method.target:
            found = estimated(
                executor, recipe, fp32 if self._tester.fp32_runs_whole else None, target
            )
        else:
            again = final and not recipe.is_plain_fp32
            found = measured(
                executor, recipe, fp32, fp32_split=tester.split, thorough=again, repeat=int(again)
            )
            # A machine's pace drifts between timings; only the ratios within one are comparable.
            if self.candidates and (first := self.candidates[0].performance) and found.speedup:
                found = found.replace(step_ms=first.step_ms / found.speedup)
        if is_new:
            speed = times(found.speedup) if found.speedup else "an unknown multiple of"
            logger.info("%s: %s fp32's speed, in %s", name, speed, size(found.memory_bytes))
        return found
