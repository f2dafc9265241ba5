"""Deciding whether one of a script's calls runs under the recipe, and how it runs if not."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from autoprec.frontends.script.compared_calls import Calls
from autoprec.frontends.script.own_precision import OwnPrecision
from autoprec.frontends.script.script_step import ScriptPrecision
from autoprec.frontends.script.sharding import Sharding, has_shards
from autoprec.recipes.calls import Call
from autoprec.taping.handling import Handling


@dataclass
class Reduction:
    precision: ScriptPrecision
    calls: Calls
    own: OwnPrecision
    sharding: Sharding
    strict: bool
    """As for a reference, which has none of the script's own half precision."""

    def handling_of(self, module: nn.Module, arguments: list[Any], *, of_all: bool) -> Handling:
        """With `of_all`, every call is reduced that the script does not protect."""
        call = self.calls.identify(module) if self.precision.models.has_optimizer else None
        if self.own.autocast.protects:
            return Handling(call, left_alone=True)
        if call and call.gradients and has_shards(module):
            self.calls.add(call)  # one backward pass cannot gather a weight in two dtypes
        if of_all or (call and self.calls.is_compared(call, arguments)):
            return Handling(call)
        return self.as_written(module, call)

    def as_written(self, module: nn.Module, call: Call | None) -> Handling:
        own, models, layout = self.own.autocast, self.precision.models, self.precision.layout
        dtype = own.dtype
        # A framework's own format may be what failed, and it covers only the models that it trains.
        is_tested = own.of_framework == layout.compute_dtype
        if not dtype and is_tested and not set(models.stepped()).isdisjoint(module.parameters()):
            dtype = own.of_framework
        dtype = None if self._underflows(dtype) else dtype
        if has_shards(module):
            return self._with_shards(module, call, dtype)
        is_withheld = dtype is None and bool(own.dtype or own.of_framework)
        return Handling(call, True, dtype, is_withheld and layout.has_half_base)

    def _with_shards(
        self, module: nn.Module, call: Call | None, dtype: torch.dtype | None
    ) -> Handling:
        """A policy of the script's own would round inputs that the model has learned whole."""
        own, reduced = self.sharding.own_dtype, self.precision.models.reduced_weights()
        if self.calls.are_left_alone or reduced.isdisjoint(module.parameters()):
            keeps_policy = not (self.strict or self._underflows(own))
            return Handling(call, True, dtype, own_policy=keeps_policy)
        if call and (dtype or own) == self.precision.layout.compute_dtype:
            return Handling(call)
        is_bf16 = own == torch.bfloat16 and not self.strict
        return Handling(call, True, dtype or (own if is_bf16 else None))

    def _underflows(self, dtype: torch.dtype | None) -> bool:
        """Its gradients would, since the script's GradScaler is off."""
        is_scaled = self.precision.models.has_optimizer and self.precision.scaler is not None
        return dtype == torch.float16 and torch.is_grad_enabled() and not is_scaled
