"""The Optuna study that every trial belongs to."""

import math
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import optuna
from optuna.storages.journal import JournalFileBackend, JournalFileOpenLock
from optuna.trial import TrialState

from autoprec.core.files import writing
from autoprec.core.modes import Mode
from autoprec.core.recipe import Knob, LossScale, Recipe
from autoprec.core.results import TrialSummary
from autoprec.core.verdict import Verdict

# Trials are asked for this many at a time whatever the number of workers, and told in order, so
# that the sampler always sees the same history.
BATCH = 4
_RANGES: dict[str, tuple[float, float]] = {
    "eps": (1e-7, 1e-2),
    "clip_norm": (0.01, 100.0),
    "lr_scale": (0.001, 2.0),
}
_WORST_FINITE_VIOLATION = 100.0


@dataclass(frozen=True)
class Ticket:
    trial: optuna.Trial
    recipe: Recipe


class Study:
    def __init__(self, path: Path | None, modes: Sequence[Mode], *, seed: int, steps: int) -> None:
        """A resumed run replays its finished trials, so the study always starts empty."""
        self.summaries: list[TrialSummary] = []
        self._path, self._steps = path, steps
        self._modes = [mode.value for mode in modes]
        with self._quietly():
            storage = None
            if path is not None:
                for stale in path.parent.glob(f"{path.name}*"):
                    stale.unlink()
                lock = JournalFileOpenLock(str(path)) if sys.platform == "win32" else None
                storage = optuna.storages.JournalStorage(JournalFileBackend(str(path), lock))
            sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=BATCH)
            self._study = optuna.create_study(
                storage=storage, sampler=sampler, study_name="autoprec"
            )

    def enqueue(self, recipe: Recipe, start: Recipe) -> Ticket:
        """A trial of exactly this recipe. Its parameters are what differs from `start`."""
        knobs = recipe.differences(start.in_mode(recipe.precision))
        with self._quietly():
            self._study.enqueue_trial(_parameters(recipe, knobs))
            trial = self._study.ask()
            if recipe.precision in self._modes:
                trial.suggest_categorical("precision", self._modes)
            for knob in knobs:
                self._suggest(trial, knob, recipe, recipe.keep_fp32)
        return Ticket(trial, recipe)

    def explore(
        self, bases: Mapping[Mode, Recipe], knobs: Sequence[Knob], suspects: Sequence[str] = ()
    ) -> Ticket:
        """Let the sampler choose among these modes, and turn these knobs from their recipes."""
        with self._quietly():
            if len(bases) == 1:
                self._study.enqueue_trial({"precision": next(iter(bases)).value})
            trial = self._study.ask()
            recipe = next(iter(bases.values()))
            if len(bases) > 1 or recipe.precision in self._modes:
                recipe = bases.get(
                    Mode(trial.suggest_categorical("precision", self._modes)), recipe
                )
            for knob in knobs:
                if knob == "loss_scale" and recipe.precision.half != "fp16":
                    continue
                if len(knobs) == 1 or trial.suggest_categorical(f"change {knob}", [False, True]):
                    recipe = recipe.replace(**{knob: self._suggest(trial, knob, recipe, suspects)})
        return Ticket(trial, recipe)

    def tell(self, ticket: Ticket, verdict: Verdict, *, cost: float, pruned: bool) -> None:
        trial = ticket.trial
        with self._quietly():
            trial.set_user_attr("recipe", ticket.recipe.to_dict())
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
                recipe=ticket.recipe,
                status=verdict.status,
                reason=verdict.reason,
                gap=verdict.gap,
            )
        )

    def _suggest(
        self, trial: optuna.Trial, knob: Knob, recipe: Recipe, modules: Sequence[str]
    ) -> Any:
        if knob == "keep_fp32":
            chosen = [m for m in modules if trial.suggest_categorical(f"fp32 {m}", [False, True])]
            return tuple(dict.fromkeys([*recipe.keep_fp32, *chosen]))
        if knob == "loss_scale":
            return LossScale(
                init=2.0 ** trial.suggest_int("log2 loss_scale", -12, 48),
                growth_interval=trial.suggest_categorical("growth_interval", [100, 500, 2000]) or 1,
            )
        if knob == "warmup_steps":
            return trial.suggest_int(knob, 2, self._steps // 3)
        if knob == "amsgrad":
            return trial.suggest_categorical(knob, [False, True])
        return float(f"{trial.suggest_float(knob, *_RANGES[knob], log=True):.2g}")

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


def _parameters(recipe: Recipe, knobs: Sequence[Knob]) -> dict[str, Any]:
    parameters: dict[str, Any] = {"precision": recipe.precision.value}
    for knob in knobs:
        if knob == "keep_fp32":
            parameters |= {f"fp32 {module}": True for module in recipe.keep_fp32}
        elif knob == "loss_scale" and recipe.loss_scale:
            parameters["log2 loss_scale"] = round(math.log2(recipe.loss_scale.init))
            parameters["growth_interval"] = recipe.loss_scale.growth_interval
        elif getattr(recipe, knob) is not None:
            parameters[knob] = getattr(recipe, knob)
    return parameters


def _violation(verdict: Verdict) -> float:
    if verdict.status != "failed":
        return 0.0
    if not verdict.comparisons:
        return 2 * _WORST_FINITE_VIOLATION
    return min(max(verdict.excess, 1.0), _WORST_FINITE_VIOLATION)
