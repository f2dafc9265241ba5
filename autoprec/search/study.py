"""The Optuna study that every trial belongs to."""

import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import optuna
from optuna.storages.journal import JournalFileBackend, JournalFileOpenLock
from optuna.trial import TrialState

from autoprec.core.files import writing
from autoprec.jobs.results import TrialSummary
from autoprec.recipes.fp8_settings import Fp8
from autoprec.recipes.knobs import (
    Choice,
    Effect,
    Fp8Scalings,
    LogRange,
    Modules,
    ScaleRange,
    StepRange,
    Switch,
)
from autoprec.recipes.loss_scaling import LossScale
from autoprec.recipes.recipe import KNOBS, Recipe
from autoprec.verdict.judge import Verdict

# Trials are asked for this many at a time whatever the number of workers, and told in order, so
# that the sampler always sees the same history.
BATCH = 4
_WORST_FINITE_VIOLATION = 100.0


@dataclass(frozen=True)
class PendingTrial:
    trial: optuna.Trial
    recipe: Recipe


class Study:
    def __init__(
        self, path: Path | None, starts: Sequence[Recipe], *, seed: int, steps: int
    ) -> None:
        """A resumed run replays its finished trials, so the study always starts empty."""
        self.summaries: list[TrialSummary] = []
        self._path, self._steps = path, steps
        self._variants = [_variant(start) for start in starts]
        with self._quietly():
            storage = None
            if path is not None:
                for stale in path.parent.glob(f"{path.name}*"):
                    stale.unlink()
                lock = JournalFileOpenLock(str(path))  # the default needs symlinks
                storage = optuna.storages.JournalStorage(JournalFileBackend(str(path), lock))
            sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=BATCH)
            self._study = optuna.create_study(
                storage=storage, sampler=sampler, study_name="autoprec"
            )

    def enqueue(self, recipe: Recipe, start: Recipe) -> PendingTrial:
        """A trial of exactly this recipe. Its parameters are what differs from `start`."""
        changed = recipe.differences(start.in_mode(recipe.precision))
        knobs = [name for name in changed if KNOBS[name].effect is not Effect.SPEED]
        with self._quietly():
            self._study.enqueue_trial(_parameters(recipe, knobs))
            trial = self._study.ask()
            if _variant(recipe) in self._variants:
                trial.suggest_categorical("precision", self._variants)
            for knob in knobs:
                self._suggest(trial, knob, recipe, recipe.keep_fp32)
        return PendingTrial(trial, recipe)

    def explore(
        self, bases: Sequence[Recipe], knobs: Sequence[str], suspects: Sequence[str] = ()
    ) -> PendingTrial:
        """Let the sampler choose among these recipes, and turn these knobs."""
        with self._quietly():
            recipe = bases[0]
            if len(bases) == 1:
                self._study.enqueue_trial({"precision": _variant(recipe)})
            trial = self._study.ask()
            if len(bases) > 1 or _variant(recipe) in self._variants:
                chosen = trial.suggest_categorical("precision", self._variants)
                recipe = next((base for base in bases if _variant(base) == chosen), recipe)
            for knob in knobs:
                if not KNOBS[knob].applies(recipe.precision):
                    continue
                if len(knobs) == 1 or trial.suggest_categorical(f"change {knob}", [False, True]):
                    recipe = recipe.replace(**{knob: self._suggest(trial, knob, recipe, suspects)})
        return PendingTrial(trial, recipe)

    def tell(self, pending: PendingTrial, verdict: Verdict, *, cost: float, pruned: bool) -> None:
        trial = pending.trial
        with self._quietly():
            trial.set_user_attr("recipe", pending.recipe.to_dict())
            trial.set_user_attr("verdict", f"{verdict.status}: {verdict.reason}")
            # Finite even for a NaN: Optuna learns nothing from a trial that it is told failed.
            trial.set_constraint("verdict", _violation(verdict))
            if pruned:
                self._study.tell(trial, state=TrialState.PRUNED)
            else:
                self._study.tell(trial, cost)
        self.summaries.append(
            TrialSummary(
                number=trial.number,
                recipe=pending.recipe,
                status=verdict.status,
                reason=verdict.reason,
                gap=verdict.gap,
            )
        )

    def _suggest(
        self, trial: optuna.Trial, knob: str, recipe: Recipe, modules: Sequence[str]
    ) -> Any:
        match KNOBS[knob].values:
            case Modules():
                kept = [m for m in modules if trial.suggest_categorical(f"fp32 {m}", [False, True])]
                return tuple(dict.fromkeys([*getattr(recipe, knob), *kept]))
            case ScaleRange(exponents, intervals):
                return LossScale(
                    init=2.0 ** trial.suggest_int(f"log2 {knob}", *exponents),
                    growth_interval=trial.suggest_categorical("growth_interval", intervals) or 1,
                )
            case StepRange(low):
                return trial.suggest_int(knob, low, self._steps // 3)
            case Choice(options):
                return trial.suggest_categorical(knob, options)
            case Fp8Scalings(options):
                return (recipe.fp8 or Fp8()).replace(
                    scaling=trial.suggest_categorical(knob, options)
                )
            case Switch():
                return trial.suggest_categorical(knob, [False, True])
            case LogRange(low, high):
                tidy = float(f"{trial.suggest_float(knob, low, high, log=True):.2g}")
                return min(max(tidy, low), high)

    @contextmanager
    def _quietly(self) -> Iterator[None]:
        verbosity = optuna.logging.get_verbosity()
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        try:
            with writing(self._path or Path()), warnings.catch_warnings():
                warnings.simplefilter("ignore")  # a remedy may lie outside the sampler's range
                yield
        finally:
            optuna.logging.set_verbosity(verbosity)


def _variant(recipe: Recipe) -> str:
    return recipe.variant.label(Recipe())


def _parameters(recipe: Recipe, knobs: Sequence[str]) -> dict[str, Any]:
    parameters: dict[str, Any] = {"precision": _variant(recipe)}
    for knob in knobs:
        value = getattr(recipe, knob)
        if isinstance(KNOBS[knob].values, Modules):
            parameters |= {f"fp32 {module}": True for module in value}
        elif isinstance(value, LossScale):
            parameters[f"log2 {knob}"] = round(math.log2(value.init))
            parameters["growth_interval"] = value.growth_interval
        elif isinstance(value, Fp8):
            parameters[knob] = value.scaling
        elif value is not None:
            parameters[knob] = value
    return parameters


def _violation(verdict: Verdict) -> float:
    if verdict.status != "failed":
        return 0.0
    if not verdict.comparisons:
        return 2 * _WORST_FINITE_VIOLATION
    return min(max(verdict.excess, 1.0), _WORST_FINITE_VIOLATION)
