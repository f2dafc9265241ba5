"""For an estimate: noting how a script spreads its job over GPUs, without spreading it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from autoprec.jobs.spread import Spread
from autoprec.step import ranks
from autoprec.taping.collectives import collectives
from autoprec.torch_compat import targets
from autoprec.torch_compat.fake_world import (
    is_fake_world,
    join_fake_world,
    launch_one_rank,
    let_tensors_pass_for_shards,
)
from autoprec.torch_compat.patching import Arguments, Patches
from autoprec.trials.blocks import weight_groups


class WholeJob:
    """The weights are placeholders, so one process can hold them all."""

    def __init__(self, note_dtype: Callable[[torch.dtype | None], None]) -> None:
        self.notes: list[str] = []
        self._note_dtype = note_dtype
        self._units: dict[nn.Module, bool] = {}
        self._facts: dict[str, Any] = {}

    def install(self, patches: Patches) -> None:
        if not torch.distributed.is_available():
            return
        launch_one_rank(patches)
        if is_fake_world():
            join_fake_world(patches)
            patches.enter_context(collectives.alone())
        patches.set(targets.FULLY_SHARD, partial(self._fully_shard, patches))
        patches.before(targets.DDP, self._note_ddp)

    def spread(self, models: nn.Module, unsharded: Spread) -> Spread:
        gpus = ranks.count()
        per_machine = ranks.count_on_this_machine()
        spread = unsharded.replace(gpus=gpus, gpus_per_machine=per_machine, **self._facts)
        if not self._units:
            return spread
        inner = {part for unit in self._units for part in unit.modules() if part is not unit}
        # FSDP keeps a root gathered, since its backward pass comes next.
        units = {unit: stays or unit not in inner for unit, stays in self._units.items()}
        return spread.replace(groups=weight_groups(models, units))

    def _note_ddp(self, arguments: Arguments) -> None:
        self._facts["copies_gradients"] = not arguments["gradient_as_bucket_view"]

    def _fully_shard(self, patches: Patches, /, module: Any, **options: Any) -> Any:
        from torch.distributed import fsdp

        if not self._units:
            let_tensors_pass_for_shards(patches)
        mesh, policy = options.get("mesh"), options.get("mp_policy") or fsdp.MixedPrecisionPolicy()
        self._facts["shards"] = mesh.shape[-1] if mesh else ranks.count()
        if policy.reduce_dtype:
            self._facts["reduced_bytes"] = policy.reduce_dtype.itemsize
        self._note_dtype(policy.param_dtype)
        if isinstance(options.get("offload_policy"), fsdp.CPUOffloadPolicy):
            self.notes = ["Offloading to the host is left out: the job is smaller, and slower."]
        for unit in module if isinstance(module, list) else [module]:
            self._units[unit] = options.get("reshard_after_forward") is False
            for name in vars(fsdp.FSDPModule):
                if not name.startswith("_"):
                    setattr(unit, name, _nothing)
        return module


def _nothing(*args: Any, **kwargs: Any) -> None:
    pass
