"""Frameworks under a recipe: their own precision is noted, and turned off."""

import os
import sys
import traceback
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import nn

from autoprec.core.errors import AutoprecError
from autoprec.frontends.script.own_autocast import protecting
from autoprec.frontends.script.refusals import sharding_refused
from autoprec.recipes.modes import Mode, parse_mode
from autoprec.torch_compat import targets
from autoprec.torch_compat.patching import Arguments, Function, Patches

LIGHTNING_PACKAGES = ("lightning.pytorch", "pytorch_lightning")
_LIGHTNING_CONNECTORS = {
    "lightning.pytorch.trainer.connectors.accelerator_connector": "_AcceleratorConnector",
    "pytorch_lightning.trainer.connectors.accelerator_connector": "_AcceleratorConnector",
    "lightning.fabric.connector": "_Connector",
    "lightning_fabric.connector": "_Connector",
}
_SHARDERS = {"fsdp": "FSDP1", "deepspeed": "DeepSpeed"}


def is_redirected(module: nn.Module) -> bool:
    """Under DDP, Lightning runs a whole `training_step` as the module's `forward`."""
    forward = vars(module).get("forward")
    return getattr(forward, "__name__", None) == "wrapped_forward"


def accept_any_layout_in_safetensors(patches: Patches) -> None:
    """It refuses channels-last weights, and would do so only at the script's first checkpoint."""

    def pack(arguments: Arguments) -> None:
        tensors = arguments["tensors"]
        arguments["tensors"] = {name: tensor.contiguous() for name, tensor in tensors.items()}

    for name in ("save", "save_file"):
        patches.before(f"safetensors.torch:{name}", pack)


def let_accelerate_shard_on_cpus(patches: Patches) -> None:
    """Given CPUs, its ranks would each train alone, which is another job than the GPUs'."""

    def join_the_others(arguments: Arguments) -> None:
        arguments["cpu"] |= not torch.accelerator.is_available()

    def wrap(stock: Function) -> Function:
        def __init__(state: Any, *args: Any, **kwargs: Any) -> None:
            stock(state, *args, **kwargs)
            if (plugin := kwargs.get("fsdp_plugin")) and state.distributed_type == "MULTI_CPU":
                state.fsdp_plugin, sharded = plugin, type(state.distributed_type).FSDP
                for shared in (state, sys.modules["accelerate.state"].PartialState()):
                    shared.distributed_type = sharded

        return __init__

    patches.before("accelerate.state:PartialState._prepare_backend", join_the_others)
    patches.wrap("accelerate.state:AcceleratorState.__init__", wrap)


class Frameworks:
    def __init__(
        self,
        note: Callable[[Mode], None],
        refuse: Callable[[AutoprecError], NoReturn],
        *,
        emulated: bool,
    ) -> None:
        """With `emulated`, a framework that is asked for a GPU gets the CPU."""
        self._note, self._refuse, self._emulated = note, refuse, emulated
        self._asked_of_accelerate: str | None = None
        self._asked_of_trainer: str | None = None

    def install(self, patches: Patches) -> None:
        for module, name in _LIGHTNING_CONNECTORS.items():
            patches.before(f"{module}:{name}.__init__", self._lightning)
        patches.before("accelerate.state:AcceleratorState.__init__", self._accelerate)
        patches.before("accelerate.accelerator:Accelerator.__init__", self._accelerate_plugins)
        patches.wrap("accelerate.accelerator:Accelerator.autocast", _honouring_turned_off)
        patches.replace("accelerate.state:AcceleratorState.mixed_precision", self._as_asked)
        patches.wrap("transformers.training_args:TrainingArguments.__post_init__", self._trainer)
        patches.before("deepspeed:initialize", lambda _: self._refuse_sharding("deepspeed"))
        patches.before(
            targets.TENSOR_PARALLEL, lambda _: self._refuse(sharding_refused("Tensor parallelism"))
        )
        patches.before(targets.FSDP1, lambda _: self._refuse_sharding("fsdp"))

    def _lightning(self, arguments: Arguments) -> None:
        strategy = arguments["strategy"]
        self._refuse_sharding(strategy if isinstance(strategy, str) else type(strategy).__name__)
        plugins = arguments["plugins"] or []
        plugins = list(plugins) if isinstance(plugins, list | tuple) else [plugins]
        for plugin in (plugin for plugin in plugins if hasattr(plugin, "precision")):
            self._note_name(plugin.precision)
        # Quantising a frozen base is part of the model, and no choice of precision.
        quantisers = [p for p in plugins if type(p).__name__ == "BitsandbytesPrecision"]
        arguments["plugins"] = [
            p for p in plugins if p in quantisers or not hasattr(p, "precision")
        ]
        self._note_name(arguments["precision"])
        if not quantisers and not str(arguments["precision"]).startswith("64"):
            arguments["precision"] = "32-true"
        if self._emulated and arguments["accelerator"] in ("gpu", "cuda", "auto"):
            devices = arguments["devices"]
            count = len(devices) if isinstance(devices, list) else len(str(devices).split(","))
            arguments["accelerator"] = "cpu"
            arguments["devices"] = int(devices) if str(devices).isdigit() else count

    def _accelerate(self, arguments: Arguments) -> None:
        self._note_name(os.environ.get("ACCELERATE_MIXED_PRECISION"))
        self._note_name(arguments["mixed_precision"])
        if arguments["mixed_precision"] or arguments["_from_accelerator"]:
            asked = arguments["mixed_precision"] or os.environ.get("ACCELERATE_MIXED_PRECISION")
            self._asked_of_accelerate = str(asked) if asked else self._asked_of_accelerate
            arguments["mixed_precision"] = "no"
        if plugin := arguments["fsdp_plugin"]:
            if getattr(plugin, "fsdp_version", 1) != 2:
                self._refuse_sharding("fsdp")
            if (half := self._asked_of_trainer or self._asked_of_accelerate) in ("bf16", "fp16"):
                plugin.set_mixed_precision(half)  # as the script's own policy

    def _as_asked(self, stock: property) -> property:
        """A script chooses its frozen weights' dtype by it. Only Accelerate is to see "no"."""

        def mixed_precision(state: Any) -> Any:
            frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
            reader = next(f for f in frames if f.f_code.co_name != "mixed_precision")
            is_inside = reader.f_globals.get("__name__", "").startswith("accelerate.")
            return (not is_inside and self._asked_of_accelerate) or stock.__get__(state)

        return property(mixed_precision)

    def _accelerate_plugins(self, arguments: Arguments) -> None:
        wanted = os.environ.get("ACCELERATE_USE_DEEPSPEED", "").lower() == "true"
        if wanted or arguments.get("deepspeed_plugin") or arguments.get("deepspeed_plugins"):
            self._refuse_sharding("deepspeed")

    def _trainer(self, stock: Function) -> Function:
        def __post_init__(settings: Any) -> None:
            if getattr(settings, "deepspeed", None):
                self._refuse_sharding("deepspeed")
            for name in ("tf32", "fp16", "bf16"):
                if getattr(settings, name):
                    self._note_name(name)
            asked = settings.fp16, settings.bf16
            self._asked_of_trainer = "fp16" if settings.fp16 else "bf16" if settings.bf16 else None
            settings.fp16 = settings.bf16 = settings.fp16_full_eval = settings.bf16_full_eval = (
                False
            )
            settings.tf32 = None
            stock(settings)
            settings.fp16, settings.bf16 = asked  # a script may load its base in that dtype

        return __post_init__

    def _note_name(self, name: Any) -> None:
        try:
            self._note(parse_mode(name))
        except ValueError:  # none, or one that autoprec has no mode for
            return

    def _refuse_sharding(self, strategy: str) -> None:
        for word, library in _SHARDERS.items():
            if word in strategy.lower():
                self._refuse(sharding_refused(library))


def _honouring_turned_off(stock: Function) -> Function:
    """With its own precision off, Accelerate would enter no autocast to say so."""

    def autocast(accelerator: Any, autocast_handler: Any = None) -> Any:
        if autocast_handler is None or autocast_handler.enabled:
            return stock(accelerator, autocast_handler)
        return protecting(accelerator.device.type)

    return autocast
