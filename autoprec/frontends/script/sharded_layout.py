"""A recipe's layout for a script with FSDP: the dtype in which each weight is gathered.

The shards stay as they are stored. A mixed mode gathers them in half, and autocast rounds an input
only where it meets a weight.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from autoprec.frontends.script.model_calls import ScriptLayout
from autoprec.frontends.script.models import Models
from autoprec.frontends.script.sharding import has_shards
from autoprec.recipes.recipe import Recipe
from autoprec.step import gathered, ranks
from autoprec.step.forwards import widened
from autoprec.step.half_base import lazily_cast, recast
from autoprec.step.layout import BATCH_NORMS, weights_of
from autoprec.step.own_form import swapped
from autoprec.step.wrappers import HALF
from autoprec.taping.handling import Handling
from autoprec.tensors.batches import TRAINING_FLOATS
from autoprec.torch_compat.dtensors import as_stepped, in_place_of, is_sharded
from autoprec.torch_compat.fsdp import Policy, View, units


class ShardedLayout(ScriptLayout):
    def __init__(self, recipe: Recipe, model: Models) -> None:
        super().__init__(recipe, model)
        shards = filter(is_sharded, model.parameters())
        weights: list[Tensor] = [weight for weight in shards if weight.dtype in TRAINING_FLOATS]
        in_half = self._covered.intersection(weights if self.mode.half else ())
        in_half -= self._spared | weights_of(model, BATCH_NORMS)  # as their statistics
        self._in_half = self._in_half | in_half
        reduced = self.compute_dtype if recipe.half_reduction else torch.float32
        self._in_fp32_policy = Policy(dict.fromkeys(weights, torch.float32), torch.float32)
        dtypes = {w: self.compute_dtype if w in in_half else torch.float32 for w in weights}
        self._policy = Policy(dtypes, reduced)

    def call(
        self, stock: Callable[..., Any], module: nn.Module, args: Any, kwargs: Any, how: Handling
    ) -> Any:
        policy = self._policy_for(how)
        if how.left_alone and policy:
            args, kwargs = widened((args, kwargs))
        if gathered.state.is_replaying:
            return super().call(stock, module, args, kwargs, how)
        inside = units.inside(module)
        for unit in inside:
            unit.use(policy)
            if how.call and how.call.gradients:
                unit.awaited.append(policy)

        def under_fsdp(*given: Any, **named: Any) -> Any:
            with units.showing(View.FSDP), _with_outer_weights(module, policy):
                return stock(*given, **named)

        returned = super().call(under_fsdp, module, args, kwargs, how)
        # The result is in fp32, and a chunked loss may multiply it by the last layer's weight.
        for unit in inside:
            halves = (whole for whole in unit.wholes if policy and whole.dtype in HALF)
            unit.for_the_script = {w: in_place_of(w, lazily_cast(w, torch.float32)) for w in halves}
        return returned

    @contextmanager
    def weights_for(self, module: nn.Module, how: Handling) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(super().weights_for(module, how))
            if gathered.state.is_replaying:
                policy = self._policy_for(how) or self._in_fp32_policy
                stack.enter_context(gathered.with_wholes(module, policy.gathered))
            yield

    def differentiating(self) -> AbstractContextManager[object]:
        stack = ExitStack()
        stack.enter_context(self.products())
        if not (gathered.state.is_replaying or ranks.state.is_alone):
            for unit in (unit for unit in units if unit.awaited):
                unit.use(unit.awaited[-1])  # an evaluation may have come in between
                unit.awaited.clear()
            stack.enter_context(units.showing(View.FSDP))
        return stack

    def keep_only(self, modules: set[nn.Module], tensors: set[Tensor]) -> None:
        super().keep_only(modules, tensors)
        self._policy, self._in_fp32_policy = (
            Policy({w: to for w, to in policy.gathered.items() if w in tensors}, policy.reduced)
            for policy in (self._policy, self._in_fp32_policy)
        )

    def _policy_for(self, how: Handling) -> Policy | None:
        if not how.left_alone:
            return self._policy
        return None if how.own_policy and not gathered.state.is_replaying else self._in_fp32_policy

    @cached_property
    def _only_autocasts(self) -> bool:
        return False


def _with_outer_weights(module: nn.Module, policy: Policy | None) -> AbstractContextManager[object]:
    """Those that an enclosing unit has gathered, perhaps for another kind of call.

    Gathering them again would be a collective, and only one rank may be making this call.
    """
    outer = [unit for unit in units if unit.policy is not policy]  # those inside have it
    dtypes = {
        whole: (policy.gathered.get(shard) if policy else unit.own_policy.param_dtype)
        or shard.dtype
        for unit in outer
        for whole in unit.wholes
        if (shard := as_stepped(whole)).dtype in TRAINING_FLOATS
    }
    return swapped(module, lambda w: recast(w, dtypes.get(w, w.dtype))) if dtypes else nullcontext()


def layout_for(recipe: Recipe, models: Models) -> ScriptLayout:
    return (ShardedLayout if has_shards(models) else ScriptLayout)(recipe, models)
