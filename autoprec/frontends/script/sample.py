"""A first look at a script: it takes a few steps in fp32, which are then replayed on request."""

from collections.abc import Callable
from functools import partial
from itertools import compress
from pathlib import Path
from typing import Any, NoReturn

from autoprec.core.records import Record
from autoprec.diagnosis.lone_step import ReplaySaved
from autoprec.emulation.approximations import approximations
from autoprec.frontends.script.capture import Capture, Pass, ScriptFailed, raise_
from autoprec.frontends.script.link import Link
from autoprec.frontends.script.saved_calls import replay_saved
from autoprec.recipes.recipe import Recipe
from autoprec.step import ranks
from autoprec.step.updater import idle_knobs
from autoprec.trials.context import fingerprint_of
from autoprec.trials.profile import Inspect, Profile, fingerprint_of_code, module_sizes, versions
from autoprec.trials.task import Task

# The first step of a GAN ends before its generator's turn.
_STEPS = 2


class _Enough(Exception):
    pass


class Sample(Capture):
    def __init__(self, link: Link) -> None:
        super().__init__(link, Recipe(), link.request.setup.method.seed, strict=False)
        self._last_step: list[Pass] = []
        self._this_step: list[Pass] = []
        self._ranks = 1

    def on_backward(self, found: Pass, backward: Callable[[], None]) -> None:
        self._this_step.append(found)
        self._ranks = ranks.count()
        backward()

    def on_step_end(self) -> None:
        self._last_step, self._this_step = self._this_step or self._last_step, []
        if self.steps == _STEPS:
            raise _Enough

    def conclude(self, error: BaseException | None) -> NoReturn:
        if self.link.rank and (error is None or isinstance(error, _Enough)):
            self.link.wait_for_the_end()
        self.link.claim()
        # Training that diverges at once is for a trial to explain.
        is_usable = error is None or isinstance(error, _Enough | ScriptFailed)
        if not (self.steps and is_usable):
            self.link.answer(partial(raise_, error or self.no_update()))
            self.link.wait_for_the_end()
        with self.aside():
            self.numerics.close()
            profile = self._profile()
            self.context.take_over([found.step for found in self._last_step], self._batch_sizes())
            task = self.link.request.task
            while True:
                self.link.answer(partial(self._perform, task, profile))
                task = self.link.next_task()

    def _batch_sizes(self) -> list[int]:
        """Of the passes that repeat the first. Those of a GAN are parts of one batch's work."""
        kinds = [(found.site, len(found.step.nodes)) for found in self._last_step]
        repeats = compress(self._last_step, (kind == kinds[0] for kind in kinds))
        return [found.step.batch_size for found in repeats]

    def _perform(self, task: Task[Any], profile: Profile) -> Record:
        if isinstance(task, Inspect):
            return profile
        if isinstance(task, ReplaySaved):
            return replay_saved(Path(task.path), self.context, self._last_step[0].step)
        answer: Record = task.execute(self.context)
        return answer

    def _profile(self) -> Profile:
        context, models, first = self.context, self.models, self._last_step[0].step
        trains = not context.setup.only_estimates
        notes = [*(approximations(models) if self.emulated and trains else ())]
        if self._ranks > 1:
            notes.append(
                f"Speed and memory are one of {self._ranks} ranks', with no communication."
            )
        code = fingerprint_of_code(context, self.precision.updater)
        return Profile(
            hardware=context.hardware,
            versions=versions(),
            fingerprint=fingerprint_of(first.batch, f"{code} {context.setup.script}"),
            modules=module_sizes(models),
            missing_knobs=tuple(idle_knobs(models, *models.optimizers)),
            batch_size=first.batch_size,
            splittable=False,
            loading_ms=0.0,
            notes=tuple(notes),
            today=self.own.mode,
            ranks=self._ranks,
            compiles=self.compiles,
        )
