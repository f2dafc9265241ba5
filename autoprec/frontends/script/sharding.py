"""Following a script's calls of `fully_shard`: its own policy, and what cannot be supported."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NoReturn

import torch
from torch import nn

from autoprec.core.errors import AutoprecError
from autoprec.frontends.script.refusals import not_with_fsdp, sharding_refused
from autoprec.jobs.spread import Spread
from autoprec.recipes.recipe import Recipe
from autoprec.step import ranks
from autoprec.step.wrappers import HALF
from autoprec.torch_compat.dtensors import is_sharded, shard_count
from autoprec.torch_compat.fsdp import Unit, units
from autoprec.torch_compat.patching import Arguments, Patches
from autoprec.trials.blocks import weight_groups


class Sharding:
    def __init__(self, refuse: Callable[[AutoprecError], NoReturn]) -> None:
        self.is_used = False
        self.own_dtype: torch.dtype | None = None
        """The half dtype that the script's own policy gathers in, if it does."""
        self.reduces_in_half = False
        """By that policy."""
        self._refuse = refuse

    @property
    def needs_meetings(self) -> bool:
        """Unless this rank is working alone."""
        return self.is_used and ranks.is_distributed()

    def install(self, patches: Patches, on_group: Callable[..., bool]) -> None:
        """`on_group` says whether weights that train in 16 bits are to be stored in fp32."""

        def before_group(unit: Unit, arguments: Arguments) -> None:
            if obstacle := _obstacle(arguments):
                self._refuse(obstacle)
            is_first, self.is_used, policy = not self.is_used, True, unit.own_policy
            if policy.param_dtype in HALF:
                self.own_dtype = policy.param_dtype
                self.reduces_in_half = (policy.reduce_dtype or policy.param_dtype) in HALF
            halves = [w for w in arguments["params"] if w.requires_grad and w.dtype in HALF]
            if on_group(is_first=is_first) and halves:
                unit.own_policy = replace(policy, param_dtype=policy.param_dtype or halves[0].dtype)
                for weight in halves:
                    weight.data = weight.data.float()

        units.install(patches, before_group)

    def require_support(self, recipe: Recipe) -> None:
        if not (mode := recipe.precision).can_be_sharded:
            self._refuse(AutoprecError(f"{mode} does not go with FSDP; use a mixed mode"))


def has_shards(module: nn.Module) -> bool:
    return bool(units) and any(map(is_sharded, module.parameters()))


def is_made_by_all_ranks(module: nn.Module) -> bool:
    """A call that gathers weights, or leads to a backward pass that reduces their gradients."""
    return has_shards(module) and (torch.is_grad_enabled() or bool(units.inside(module)))


def spread_of(models: nn.Module) -> Spread:
    stays = {module: unit.stays_gathered for unit in units for module in unit.modules}
    return Spread(
        groups=weight_groups(models, stays),
        gpus=ranks.count(),
        gpus_per_machine=ranks.count_on_this_machine(),
        shards=max(map(shard_count, models.parameters())),
    )


def _obstacle(arguments: Arguments) -> AutoprecError | None:
    weights: list[Any] = arguments["params"]
    if any(map(is_sharded, weights)):
        return sharding_refused("Tensor parallelism")
    if arguments["mesh_info"].mesh.size() != ranks.count():
        return not_with_fsdp("a mesh that leaves out some ranks, as in pipeline parallelism")
    if type(arguments["offload_policy"]).__name__ == "CPUOffloadPolicy":
        return not_with_fsdp("offloading to the host")
    if any(type(weight) is not nn.Parameter for weight in weights):
        return not_with_fsdp("quantised or fp8 weights")
    return None
