"""A script must not meet a NaN, or an exception, that fp32 would have spared it."""

import math
from itertools import filterfalse
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from autoprec.core.user_code import is_device_error, is_out_of_memory
from autoprec.frontends.script.real_run import RealRun
from autoprec.frontends.script.sharding import is_made_by_all_ranks
from autoprec.healing.audit import Judgement
from autoprec.healing.front_end import Loop
from autoprec.healing.healer import Healer
from autoprec.recipes.calls import Call
from autoprec.step import ranks
from autoprec.step.rounds import have_all_raised, rounds
from autoprec.taping.collectives import collectives
from autoprec.taping.graph import Output
from autoprec.taping.handling import Handling
from autoprec.tensors.batches import is_plain, tensors_in
from autoprec.tensors.ops import read_all
from autoprec.torch_compat.fsdp import units
from autoprec.torch_compat.internals import version_of
from autoprec.torch_compat.patching import Patches
from autoprec.trials.replayable import StepKind

_LONGEST_EXCUSE = 64


class _Made(NamedTuple):
    module: nn.Module
    args: Any
    kwargs: Any
    how: Handling
    versions: int | None
    """Of its arguments before the call. None without gradients."""


class CheckedCalls:
    def __init__(self, run: RealRun, loop: Loop, healer: Healer) -> None:
        self.reads_results = run.precision.scaler is not None
        """That waits for the device. fp16 does anyway, and so does a script that reads its loss."""
        self._run, self._loop, self._healer = run, loop, healer
        self._with_masks: set[Call] = set()
        self._excuses: dict[Call, tuple[int, int]] = {}
        """For a call that fails in fp32 too: the next failure to examine, and the wait for it."""
        self._failures = 0

    def call(
        self, module: nn.Module, args: Any, kwargs: Any, how: Handling, tensors: list[Tensor]
    ) -> Any:
        versions = _versions(tensors) if how.call and how.call.gradients else None
        made = _Made(module, args, kwargs, how, versions)
        if self._run.sharding.is_used and is_made_by_all_ranks(module):
            return self._on_all_ranks(made)
        try:
            returned = RealRun.call(self._run, module, args, kwargs, how)
        except Exception as error:
            if _is_accident(error) or not self._is_mended(made, math.nan):
                raise
        else:
            if not self.reads_results or math.isfinite(total := _total(returned)):
                return returned
            if not self._is_mended(made, total):
                return returned
            del returned  # with its activations
        with Patches() as patches, collectives.alone():  # the other ranks are not making it again
            if ranks.is_distributed():
                collectives.install(patches)
            return self._again(made)

    def _on_all_ranks(self, made: _Made) -> Any:
        """A sharded model's call is a collective, so all make it again if one must."""
        inside = units.inside(made.module)
        # An earlier call's graph needs the weights in the dtypes that they have now.
        may_repeat = bool(inside) and not any(unit.awaited for unit in inside)

        def is_mended(total: float) -> bool:
            with rounds.meeting() as has_any_replayed:
                if not math.isfinite(total):
                    self._is_mended(made, total)
            return has_any_replayed() and may_repeat and self._healer.share_repairs()

        try:
            returned = RealRun.call(self._run, *made[:4])
        except Exception as error:
            if _is_accident(error) or not (have_all_raised() and is_mended(math.nan)):
                raise
        else:
            if not (self._run.precision.scaler and is_mended(_total(returned))):
                return returned
            del returned
        for unit in inside:
            unit.reset()
        return self._again(made)

    def _is_mended(self, made: _Made, total: float) -> bool:
        call = made.how.call
        assert call
        if total == -math.inf and call in self._with_masks:
            return False
        judgement = self._examined(made, call)
        if judgement is Judgement.HEALTHY and total == -math.inf:
            self._with_masks.add(call)
        return judgement is Judgement.NOT_FINITE

    def _examined(self, made: _Made, call: Call) -> Judgement | None:
        healer, precision, arguments = self._healer, self._run.precision, (made.args, made.kwargs)
        assert precision.guard
        guard, (until, length) = precision.guard, self._excuses.get(call, (0, 0))
        # Made again, a call that has changed its arguments, such as a cache, would be another.
        is_intact = (
            is_plain(arguments)
            if made.versions is None
            else made.versions == _versions(tensors_in(arguments))
        )
        self._failures += 1
        if self._failures < until or not is_intact:
            healer.alert()
            return None
        if guard.statistics.spoiled():
            guard.statistics.restore()
        with Patches() as patches:
            node = self._loop.new_tape(patches).node_for(made.module, *arguments)
            node.handling, node.random = made.how, guard.random_state or node.random
            kind = StepKind.TRAINING if node.with_gradients else StepKind.VALIDATION
            collectives.install(patches)
            judgement = healer.examine_call(
                self._loop.replayable(kind, [Output(node, None)], False)
            )
        if judgement is Judgement.NOT_FINITE and precision.recipe.precision.half_optimizer:
            return None  # its repair waits for the end of the step
        if judgement is not Judgement.NOT_FINITE:
            length = min(2 * length or 1, _LONGEST_EXCUSE)
            self._excuses[call] = self._failures + length, length
        return judgement

    def _again(self, made: _Made) -> Any:
        """Under the repair."""
        module, args, kwargs, how, _ = made
        if not self._healer.is_auditing:
            how = self._run.reduction.as_written(module, how.call)
        return RealRun.call(self._run, module, args, kwargs, how)


def _is_accident(error: Exception) -> bool:
    return is_out_of_memory(error) or is_device_error(error)


def _versions(tensors: list[Tensor]) -> int:
    return sum(map(version_of, filterfalse(Tensor.is_inference, tensors)))


def _total(returned: Any) -> float:
    """Of the results that training depends on. It is finite only if they all are."""
    if type(returned) is Tensor and returned.layout == torch.strided and not returned.is_nested:
        return abs(total) if isinstance(total := returned.detach().sum().item(), complex) else total
    dense = [t for t in tensors_in(returned) if t.layout == torch.strided and not t.is_nested]
    wanted = [t for t in dense if t.requires_grad] or dense
    return sum(read_all([t.detach().sum() for t in wanted if t.is_floating_point()]))
