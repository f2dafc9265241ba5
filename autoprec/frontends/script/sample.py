"""A script's second step, kept to be replayed on request: to count it, or to time it."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from itertools import compress
from typing import NoReturn

import torch

from autoprec.core.user_code import UserCodeError, source_line
from autoprec.core.wording import counted
from autoprec.emulation.approximations import approximations
from autoprec.frontends.script.capture import Capture, Pass, ScriptFailed, raise_
from autoprec.frontends.script.discovery import live_instances
from autoprec.frontends.script.link import Link
from autoprec.frontends.script.replayed_pass import ScriptStep
from autoprec.frontends.script.sharded_tasks import ShardedTasks
from autoprec.frontends.script.sharding import spread_of
from autoprec.frontends.script.whole_job import WholeJob
from autoprec.recipes.recipe import Recipe
from autoprec.step import ranks
from autoprec.taping.graph import Constant, Node
from autoprec.trials.context import fingerprint_of
from autoprec.trials.profile import Profile, profile_of
from autoprec.trials.task import Task

# The first step of a GAN ends before its generator's turn.
STEPS = 2
_WITHOUT_ITS_HALF = (
    "If this runs without autoprec: the reference is fp32, so the script's own half precision was "
    "off. Where code needs 16 bits, cast its input there and cast its result back."
)


class Sample:
    """Any start of a script takes one, so that none is needed for this alone."""

    def __init__(self, capture: Capture) -> None:
        self.profile: Profile | None = None
        self._capture = capture
        self._last_step: list[Pass] = []
        self._this_step: list[Pass] = []
        self._calls: list[tuple[int, tuple[str, int] | None]] = []

    def note_call(self, step: ScriptStep) -> None:
        if self._capture.steps < STEPS:
            node = step.outputs[0].node
            self._calls.append((node.order, node.line))

    def note_pass(self, found: Pass) -> None:
        if self._capture.steps < STEPS:
            self._this_step.append(found)

    def note_step(self) -> None:
        if self._capture.steps <= STEPS:
            self._last_step, self._this_step = self._this_step or self._last_step, []
            self.profile, self._calls = self._profile(), []

    def serve(self, task: Task[Profile] | None = None) -> NoReturn:
        """The script will not go on."""
        capture = self._capture
        task = task or capture.link.next_task()
        assert task is not None
        passes = self._set_the_rest_aside()
        with nullcontext() if capture.sharding.is_used else capture.aside():
            capture.numerics.close()
            self._take_over(passes)
            sharded = ShardedTasks(capture, passes, self._take_over)
            while True:
                lead, execute = partial(sharded.lead, task), partial(task.execute, capture.context)
                capture.link.answer(lead if capture.sharding.is_used else execute)
                task = capture.link.next_task()

    def follow(self) -> NoReturn:
        passes = self._set_the_rest_aside()
        self._capture.numerics.close()
        ShardedTasks(self._capture, passes, self._take_over).follow()

    def _set_the_rest_aside(self) -> list[ScriptStep]:
        passes = [found.step for found in self._last_step]
        needed = {constant for step in passes for constant in step.constants}
        for constant in set(live_instances(Constant)) - needed:  # they would count as memory
            constant.value = torch.empty(0)
        self._capture.context.move_to_host()
        return passes

    def _take_over(self, passes: Sequence[ScriptStep]) -> None:
        assert self.profile is not None
        self._capture.context.take_over(passes, self._batch_sizes(), self.profile)

    def _batch_sizes(self) -> list[int]:
        """Of the passes that repeat the first. Those of a GAN are parts of one batch's work."""
        kinds = [(found.site, len(found.step.nodes)) for found in self._last_step]
        repeats = compress(self._last_step, (kind == kinds[0] for kind in kinds))
        return [found.step.batch_size for found in repeats]

    def _profile(self) -> Profile:
        capture, first, count = self._capture, self._last_step[0].step, ranks.count()
        context = capture.context
        trains = not context.setup.only_estimates
        notes = [*(approximations(capture.models) if capture.emulated and trains else ())]
        sharding = capture.sharding
        if count > 1 and trains:
            cost = "with its communication" if sharding.is_used else "with no communication"
            notes.append(f"Speed and memory are one of {count} ranks', {cost}.")
        if sharding.is_used and capture.compiles:
            notes.append("Under FSDP, trials leave the script's torch.compile out. `run` keeps it.")
        profile = profile_of(
            capture.precision,
            context.hardware,
            fingerprint_of(first.batch, str(context.setup.script)),
            batch_size=first.batch_size,
            notes=(*notes, *self._left_out()),
            left_out=self._left_out(),
            today=capture.own.mode,
            ranks=count,
            compiles=capture.compiles and not sharding.is_used,
            half_only=tuple(capture.half_only.names),
            is_sharded=sharding.is_used,
            reduces_in_half=sharding.reduces_in_half,
        )
        return profile.replace(spread=spread_of(capture.models)) if sharding.is_used else profile

    def _left_out(self) -> tuple[str, ...]:
        """Generation, as in GRPO, reaches the loss only as tokens, and may be most of a step."""
        nodes: list[Node] = [node for found in self._last_step for node in found.step.nodes]
        replayed = {node.order for node in nodes}
        lines = [line for order, line in self._calls if order not in replayed]
        if len(lines) <= sum(bool(node.modes) for node in nodes) or self._capture.steps < STEPS:
            return ()
        place = f" (as at {source_line(*lines[0])})" if lines[0] else ""
        return (
            f"Speed and memory leave out {counted(len(lines), 'call')} of a model between two "
            f"updates{place}, such as generation or a rollout. The whole run will gain less.",
        )


class _Enough(Exception):
    pass


class FirstLook(Capture):
    """A start that takes the sample in fp32, and no more."""

    def __init__(self, link: Link) -> None:
        super().__init__(link, Recipe(), link.request.setup.method.seed, strict=False)
        self._sample, self._job = Sample(self), WholeJob(self.own.note_dtype)

    def install(self) -> None:
        super().install()
        if self.context.setup.only_estimates:
            self._job.install(self.patches)

    def on_call(self, step: ScriptStep, call: Callable[[], object]) -> object:
        self._sample.note_call(step)
        return call()

    def on_backward(self, found: Pass, backward: Callable[[], None]) -> None:
        self._sample.note_pass(found)
        backward()

    def on_step_end(self) -> None:
        self._sample.note_step()
        if (profile := self._sample.profile) and self.context.setup.only_estimates:
            spread, notes = self._job.spread(self.models, profile.spread), self._job.notes
            self._sample.profile = profile.replace(spread=spread, notes=(*profile.notes, *notes))
        if self.steps == STEPS:
            raise _Enough

    def conclude(self, error: BaseException | None) -> NoReturn:
        if self.link.rank and (error is None or isinstance(error, _Enough)):
            self.link.wait_for_the_end()
        self.link.claim()
        # Training that diverges at once is for a trial to explain.
        is_usable = error is None or isinstance(error, _Enough | ScriptFailed)
        if not (self._sample.profile and is_usable):
            self.link.answer(partial(self._explain, error or self.no_update()))
            self.link.wait_for_the_end()
        self._sample.serve(self.link.request.task)

    def follow(self) -> NoReturn:
        self._sample.follow()

    def _explain(self, error: BaseException) -> NoReturn:
        try:
            raise_(error)
        except UserCodeError as failure:
            if self.own.mode.half:
                failure.args = (f"{failure}\n{_WITHOUT_ITS_HALF}",)
            raise
