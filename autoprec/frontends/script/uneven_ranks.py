"""Ranks that do not all do the same work, so that one must not wait for the others."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from autoprec.core.user_code import calling_line
from autoprec.frontends.script.script_step import ScriptPrecision
from autoprec.step import ranks
from autoprec.step.precision import Precision
from autoprec.step.scaler import Scaler
from autoprec.taping.graph import leaves_of
from autoprec.torch_compat import targets
from autoprec.torch_compat.fsdp import units
from autoprec.torch_compat.patching import Arguments, Function, Patches

_TOGETHER = nullcontext()


class LoneWork:
    """Training beside DDP and outside it, such as a probe that only the first rank fits.

    It has a loss scale of its own, since DDP's must stay the same on all ranks.
    """

    def __init__(self, precision: ScriptPrecision) -> None:
        self._precision, self._models = precision, precision.models
        self._scaler = precision.scaler and Scaler(precision.scaler.settings)
        self._is_lone: dict[object, bool] = {}

    def backward(self, loss: Tensor) -> AbstractContextManager[None]:
        if not self._models.has_replicas:
            return _TOGETHER
        # A line that has reached DDP once is not searched again.
        if self._is_lone.get(site := calling_line(), True):
            leaves = leaves_of(loss)  # reentrant checkpointing hides its weights
            is_other = not leaves.isdisjoint(self._models.stepped())
            is_other |= bool(units) and not any(unit.awaited for unit in units)
            self._is_lone[site] = is_other and not self._models.are_replicated(leaves)
        return self._alone() if self._is_lone[site] else _TOGETHER

    def step(self, optimizer: Optimizer) -> AbstractContextManager[None]:
        weights = (weight for group in optimizer.param_groups for weight in group["params"])
        is_lone = self._models.has_replicas and not self._models.are_replicated(weights)
        return self._alone() if is_lone else _TOGETHER

    @contextmanager
    def _alone(self) -> Iterator[None]:
        with Patches() as patches:
            patches.set_attribute(ranks.state, "is_alone", True)
            patches.set_attribute(
                self._precision, "scaler", self._precision.scaler and self._scaler
            )
            yield


def allow_uneven_ranks(patches: Patches, precision: Precision) -> None:
    """Within DDP's `join`, a rank that has run out of batches answers only DDP's own calls."""

    def on_enter(arguments: Arguments) -> None:
        ranks.state.are_uneven = True

    def wrap_exit(stock: Function) -> Function:
        def __exit__(join: Any, kind: Any, *error: Any) -> None:
            try:
                stock(join, kind, *error)
            finally:
                ranks.state.are_uneven = False
            # DDP averages scaled gradients, and a rank that was waiting has missed some overflows.
            if kind is None and (scaler := precision.scaler):
                own = scaler.state_dict()
                lowest = ranks.lowest(torch.tensor([*own.values()], device=precision.layout.device))
                scale, clean_steps = lowest.tolist()
                scaler.load_state_dict({"scale": scale, "clean_steps": int(clean_steps)})

        return __exit__

    patches.before(f"{targets.JOIN}.__enter__", on_enter)
    patches.wrap(f"{targets.JOIN}.__exit__", wrap_exit)
