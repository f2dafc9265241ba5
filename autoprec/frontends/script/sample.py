"""A first look at a script: it takes a few steps in fp32, which are then replayed on request."""

from collections.abc import Callable
from functools import partial
from itertools import compress
from typing import NoReturn

from autoprec.emulation.approximations import approximations
from autoprec.frontends.script.capture import Capture, Pass, ScriptFailed, raise_
from autoprec.frontends.script.link import Link
from autoprec.recipes.recipe import Recipe
from autoprec.step import ranks
from autoprec.trials.context import fingerprint_of
from autoprec.trials.profile import Profile, profile_of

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
        profile = self._profile()
        self.context.move_to_host()
        with self.aside():
            self.numerics.close()
            passes = [found.step for found in self._last_step]
            self.context.take_over(passes, self._batch_sizes(), profile)
            task = self.link.request.task
            while True:
                self.link.answer(partial(task.execute, self.context))
                task = self.link.next_task()

    def _batch_sizes(self) -> list[int]:
        """Of the passes that repeat the first. Those of a GAN are parts of one batch's work."""
        kinds = [(found.site, len(found.step.nodes)) for found in self._last_step]
        repeats = compress(self._last_step, (kind == kinds[0] for kind in kinds))
        return [found.step.batch_size for found in repeats]

    def _profile(self) -> Profile:
        context, models, first = self.context, self.models, self._last_step[0].step
        trains = not context.setup.only_estimates
        notes = [*(approximations(models) if self.emulated and trains else ())]
        if self._ranks > 1:
            notes.append(
                f"Speed and memory are one of {self._ranks} ranks', with no communication."
            )
        return profile_of(
            self.precision,
            context.hardware,
            fingerprint_of(first.batch, str(context.setup.script)),
            batch_size=first.batch_size,
            notes=tuple(notes),
            today=self.own.mode,
            ranks=self._ranks,
            compiles=self.compiles,
            half_only=tuple(self.half_only.names),
        )
