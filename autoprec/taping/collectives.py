"""What the other ranks sent during a call, kept so that one rank can make the call again alone."""

import inspect
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, distributed

from autoprec.tensors.containers import leaves, map_leaves
from autoprec.torch_compat import targets
from autoprec.torch_compat.fsdp import is_its_frame
from autoprec.torch_compat.internals import without_function_modes
from autoprec.torch_compat.patching import Arguments, Function, Patches


class Exchange(NamedTuple):
    name: str
    before: Any
    after: Any
    """What the collective writes to."""


class Collectives:
    def __init__(self) -> None:
        self._is_alone = False
        self._last_answers: dict[str, Any] = {}
        self._record: list[Exchange] | None = None
        self._unplayed: Iterator[Exchange] = iter(())

    def install(self, patches: Patches) -> None:
        if distributed.is_available():
            for name, written in targets.COLLECTIVES.items():
                patches.wrap(f"torch.distributed:{name}", partial(self._wrap, name, written))
            patches.before(targets.END_OF_GROUP, self._remember_group)

    @contextmanager
    def alone(self) -> Iterator[None]:
        """For a replay, which the other ranks are not making. The script may have left them."""
        with Patches() as patches:
            patches.set_attribute(self, "_is_alone", True)
            if self._last_answers and not distributed.is_initialized():
                for name, answer in self._last_answers.items():
                    patches.set(f"torch.distributed:{name}", partial(_always, answer))
            yield

    @contextmanager
    def of_a_call(self, record: list[Exchange]) -> Iterator[None]:
        """The script's own call fills the record, and a replay reads it."""
        earlier, self._record, self._unplayed = (self._record, self._unplayed), record, iter(record)
        try:
            yield
        finally:
            self._record, self._unplayed = earlier

    def _remember_group(self, arguments: Arguments) -> None:
        if distributed.is_initialized():
            questions = ("is_initialized", "get_rank", "get_world_size", "get_backend")
            self._last_answers = {name: getattr(distributed, name)() for name in questions}

    def _wrap(self, name: str, written: str | None, stock: Function) -> Function:
        signature = inspect.signature(stock)

        def collective(*args: Any, **kwargs: Any) -> Any:
            if (not self._is_alone and self._record is None) or is_its_frame(sys._getframe(1)):
                return stock(*args, **kwargs)
            arguments = signature.bind(*args, **kwargs).arguments
            result = arguments.get(written or "")
            if self._is_alone:
                with torch.no_grad():
                    _play(name, arguments, result, next(self._unplayed, None))
                return SimpleNamespace(wait=lambda: True) if arguments.get("async_op") else None
            before = _copy(result) if name == "all_reduce" else None
            if work := stock(*args, **kwargs):
                work.wait()
            if self._record is not None:
                self._record.append(Exchange(name, before, _copy(result)))
            return work

        return collective


collectives = Collectives()


def _always(answer: Any, *args: Any, **kwargs: Any) -> Any:
    return answer


def _copy(value: Any) -> Any:
    with without_function_modes():
        return map_leaves(lambda v: v.detach().clone() if isinstance(v, Tensor) else v, value)


def _play(name: str, arguments: Arguments, result: Any, sent: Exchange | None) -> None:
    """This rank's share is the replay's own. Where there is no record, as in a backward pass,
    every rank is taken to hold what this one does.
    """
    if sent and (sent.name, _shapes(sent.after)) != (name, _shapes(result)):
        sent = None
    group = arguments.get("group")
    count, rank = distributed.get_world_size(group), distributed.get_rank(group)
    own: Any = [*arguments.values(), None, None][1]
    if name == "all_reduce":
        op = arguments.get("op", distributed.ReduceOp.SUM)
        if op == distributed.ReduceOp.SUM:
            result.add_(sent.after - sent.before) if sent else result.mul_(count)
        elif op == distributed.ReduceOp.AVG and sent:
            result.div_(count).add_(sent.after - sent.before / count)
        elif sent:
            result.copy_(sent.after)
    elif name == "all_gather_object":
        result[:] = sent.after if sent else [own] * count
    elif name == "broadcast_object_list":
        result[:] = sent.after if sent else result
    elif sent:
        for target, received in zip(leaves(result), leaves(sent.after), strict=True):
            if target is not None:
                target.copy_(received)
    elif name == "reduce_scatter_tensor":
        result.copy_(own.reshape(count, *result.shape)[rank] * count)
    elif name == "reduce_scatter":
        result.copy_(own[rank] * count)
    elif name.startswith("all_to_all"):
        for target, source in zip(leaves(result), leaves(own), strict=True):
            target.copy_(source) if target.shape == source.shape else target.zero_()
    if name in ("all_gather", "all_gather_into_tensor"):
        shares = result if name == "all_gather" else result.view(count, *own.shape).unbind()
        for share in [shares[rank]] if sent else shares:
            share.copy_(own)


def _shapes(value: Any) -> list[torch.Size]:
    return [leaf.shape for leaf in leaves(value) if isinstance(leaf, Tensor)]
