"""Counting, timing and replaying the step of a sharded script, whose ranks each hold a part."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

from torch import Tensor

from autoprec.core.records import Record
from autoprec.cost.counting import Count
from autoprec.cost.placeholders import placeholders_in_use, without_weights
from autoprec.cost.timing import Time
from autoprec.frontends.script.capture import Capture
from autoprec.frontends.script.models import Models
from autoprec.frontends.script.replayed_pass import ScriptStep, through_fsdp
from autoprec.step.rounds import rounds
from autoprec.torch_compat.dtensors import is_sharded
from autoprec.torch_compat.fsdp import units
from autoprec.torch_compat.internals import weight_slots
from autoprec.torch_compat.patching import Patches
from autoprec.trials.task import Task

TakeOver = Callable[[Sequence[ScriptStep]], None]


class ShardedTasks:
    """All ranks time a step together, through FSDP. The first does any other task by itself."""

    def __init__(self, capture: Capture, passes: Sequence[ScriptStep], take_over: TakeOver) -> None:
        self._capture, self._passes, self._take_over = capture, passes, take_over

    def lead(self, task: Task[Any]) -> Record:
        if isinstance(task, Time):
            rounds.meet()
            return self._time(rounds.share(task))
        if not isinstance(task, Count):
            return self._alone(task, self._passes)
        with _in_one_piece(self._capture.models) as wholes:
            frozen = (frozenset(wholes.get(w, w) for w in step.frozen) for step in self._passes)
            passes = [replace(s, frozen=f) for s, f in zip(self._passes, frozen, strict=True)]
            return self._alone(task, passes)

    def follow(self) -> NoReturn:
        while True:
            rounds.meet()
            with suppress(Exception):  # the first rank meets it too, and reports it
                self._time(rounds.share(None))

    def _time(self, task: Time) -> Record:
        self._take_over(self._passes)
        for unit in units:  # the script was stopped wherever it was
            unit.reset()
        with through_fsdp(self._capture):
            return task.execute(self._capture.context)

    def _alone(self, task: Task[Any], passes: Sequence[ScriptStep]) -> Record:
        self._take_over(passes)
        with self._capture.aside():
            answer: Record = task.execute(self._capture.context)
        return answer


@contextmanager
def _in_one_piece(models: Models) -> Iterator[dict[Tensor, Tensor]]:
    """As for an estimate: the model is not sharded, and its large weights are placeholders."""
    with units.bypassed(), without_weights(), Patches() as patches:
        mode = placeholders_in_use()
        assert mode
        mode.real_step_bytes = math.inf
        shards: Iterator[Tensor] = filter(is_sharded, models.parameters())
        wholes = {w: mode.weight_like(w, partial(rounds.whole, w)) for w in shards}
        for slots in map(weight_slots, models.modules()):
            patches.callback(slots.update, dict(slots))
            slots.update({name: wholes[w] for name, w in slots.items() if w in wholes})
        for optimizer in models.optimizers:
            patches.set_attribute(optimizer, "state", defaultdict(dict))
            for weights in (group["params"] for group in optimizer.param_groups):
                patches.callback(weights.__setitem__, slice(None), list(weights))
                weights[:] = [wholes.get(weight, weight) for weight in weights]
        yield wholes
