"""A script's first step, as something to count and to time under any recipe."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from autoprec.frontends.script.discovery import unwrapped
from autoprec.frontends.script.hooks import Hooks
from autoprec.frontends.script.replayed_pass import ScriptStep
from autoprec.frontends.script.saved_calls import saved_calls
from autoprec.frontends.script.script_step import ScriptPrecision
from autoprec.frontends.script.sharding import has_shards
from autoprec.hardware.devices import Hardware
from autoprec.hardware.probe import probe_device
from autoprec.recipes.recipe import Recipe
from autoprec.step import ranks
from autoprec.step.half_base import is_half_base, quantised_tensors
from autoprec.step.own_form import in_own_form, own_dtype
from autoprec.step.saved_step import SavedStep
from autoprec.torch_compat.dtensors import is_sharded
from autoprec.trials.context import WorkerContext
from autoprec.trials.profile import Profile
from autoprec.trials.setup import Setup


@dataclass
class _Contents:
    """What the script's one set of modules and optimizers holds under one recipe."""

    tensors: dict[Tensor, Tensor]
    states: dict[Optimizer, Any]


class ScriptContext(WorkerContext):
    def __init__(self, hooks: Hooks, setup: Setup, report: Callable[[int], None]) -> None:
        super().__init__(setup, report)
        self._hooks = hooks
        self._passes: Sequence[ScriptStep] = ()
        self._originals: dict[Tensor, tuple[Tensor, torch.device]] = {}
        self._precisions = weakref.WeakValueDictionary[Recipe, ScriptPrecision]()
        self._contents = weakref.WeakKeyDictionary[ScriptPrecision, _Contents]()

    @cached_property
    def hardware(self) -> Hardware:
        """The device that the script has put its model on."""
        if (device := self._hooks.precision.layout.device).type == "cuda":
            torch.cuda.synchronize(device)  # or the script's own work would make the card look busy
        return probe_device(str(device))

    def take_over(
        self, passes: Sequence[ScriptStep], accumulated_sizes: Sequence[int], profile: Profile
    ) -> None:
        """These passes make up one of the script's steps."""
        models = self._hooks.models
        self._passes, self.counted_passes = passes, len(passes)
        self.accumulated_sizes, self._profile = accumulated_sizes, profile
        nodes = (node for step in passes for node in step.nodes if not node.handling.left_alone)
        called = (node.function for node in nodes if isinstance(node.function, nn.Module))
        # A checkpointed function hides its calls, so whatever is trained counts too.
        models.reduced = weakref.WeakSet([*map(unwrapped, called), *models.trained])

    def move_to_host(self) -> None:
        """The script will not go on. Each recipe gets copies, beside which nothing is to stay."""
        models = self._hooks.models
        for tensor in {*models.parameters(), *models.buffers()} - quantised_tensors(models):
            tensor.grad = None
            if not (is_half_base(tensor, in_fp32=False) or is_sharded(tensor)):  # shared by all
                values = in_own_form(
                    tensor, tensor.detach()
                )  # a trial's recipe may have changed it
                dtype = values.dtype if tensor.requires_grad else own_dtype(tensor)
                self._originals[tensor] = values.to("cpu", dtype), tensor.device
                tensor.data = self._originals[tensor][0] if tensor.is_cpu else _hollow(tensor)
        for optimizer in models.optimizers:
            optimizer.state.clear()

    def profile(self) -> Profile:
        return self._profile

    def agreed(self, seconds: float) -> float:
        if not has_shards(self._hooks.models):
            return seconds
        return ranks.mean(torch.tensor(seconds, device=self.device)).item()

    def saved_steps(self, saved: SavedStep, path: Path) -> Sequence[ScriptStep]:
        return saved_calls(saved, path, self.sample_steps(saved.recipe, 1)[0])

    def sample_steps(self, recipe: Recipe, count: int) -> Sequence[ScriptStep]:
        models = self._hooks.models
        # A job that needs FSDP has no room for two optimizers' states.
        for optimizer in () if has_shards(models) else models.optimizers:
            optimizer.state = defaultdict(dict)
        for tensor, (original, device) in self._originals.items():
            tensor.grad, tensor.data = None, original.to(device, copy=True)
        precision = self._precisions[recipe] = ScriptPrecision(recipe, models)
        precision.accumulate = len(self._passes)
        precision.install()
        self._contents[precision] = _Contents(
            {tensor: tensor.data for tensor in self._originals},
            {optimizer: optimizer.state for optimizer in models.optimizers},
        )
        return [replace(step, precision=precision) for step in self._passes]

    def switch_to(self, recipe: Recipe, *, strict: bool = False) -> None:
        super().switch_to(recipe, strict=strict)
        if precision := self._precisions.get(recipe):
            for tensor, data in self._contents[precision].tensors.items():
                tensor.grad, tensor.data = None, data
            for optimizer, state in self._contents[precision].states.items():
                optimizer.state = state
            precision.install()

    @contextmanager
    def numerics(self, recipe: Recipe, *, strict: bool = False) -> Iterator[None]:
        self._precisions.clear()
        with super().numerics(recipe, strict=strict):
            yield


def _hollow(tensor: Tensor) -> Tensor:
    return tensor.new_zeros(()).expand(tensor.shape) if tensor.layout == torch.strided else tensor
