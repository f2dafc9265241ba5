"""Frameworks under a recipe: their own precision is noted and turned off, and sharding refused."""

import inspect
import os
from collections.abc import Callable
from functools import partial, wraps
from types import ModuleType
from typing import Any, NoReturn

from torch import nn

from autoprec.core.errors import AutoprecError
from autoprec.frontends.script.models import sharding_refused
from autoprec.frontends.script.own_autocast import protecting
from autoprec.recipes.modes import Mode, parse_mode
from autoprec.torch_compat.import_hooks import once_imported

Arguments = dict[str, Any]

LIGHTNING_PACKAGES = ("lightning.pytorch", "pytorch_lightning")
_LIGHTNING_CONNECTORS = {
    "lightning.pytorch.trainer.connectors.accelerator_connector": "_AcceleratorConnector",
    "pytorch_lightning.trainer.connectors.accelerator_connector": "_AcceleratorConnector",
    "lightning.fabric.connector": "_Connector",
    "lightning_fabric.connector": "_Connector",
}
_SHARDERS = {"fsdp": "FSDP", "modelparallel": "FSDP", "deepspeed": "DeepSpeed"}


def is_redirected(module: nn.Module) -> bool:
    """Under DDP, Lightning runs a whole `training_step` as the module's `forward`."""
    forward = vars(module).get("forward")
    return getattr(forward, "__name__", None) == "wrapped_forward"


def accept_any_layout_in_safetensors() -> None:
    """It refuses channels-last weights, and would do so only at the script's first checkpoint."""

    def pack(arguments: Arguments) -> None:
        tensors = arguments["tensors"]
        arguments["tensors"] = {name: tensor.contiguous() for name, tensor in tensors.items()}

    for name in ("save", "save_file"):
        before("safetensors.torch", name, pack)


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

    def install(self) -> None:
        for module, name in _LIGHTNING_CONNECTORS.items():
            before(module, f"{name}.__init__", self._lightning)
        before("accelerate.state", "AcceleratorState.__init__", self._accelerate)
        before("accelerate.accelerator", "Accelerator.__init__", self._accelerate_plugins)
        once_imported("accelerate.accelerator", _honour_autocast_turned_off)
        before("transformers.training_args", "TrainingArguments.__post_init__", self._trainer)
        before("deepspeed", "initialize", lambda _: self._refuse_sharding("deepspeed"))
        for module, name in (
            ("torch.distributed.fsdp", "FullyShardedDataParallel.__init__"),
            ("torch.distributed.fsdp", "fully_shard"),
        ):
            before(module, name, lambda _: self._refuse_sharding("fsdp"))

    def _lightning(self, arguments: Arguments) -> None:
        strategy = arguments["strategy"]
        self._refuse_sharding(strategy if isinstance(strategy, str) else type(strategy).__name__)
        plugins = arguments["plugins"] or []
        plugins = list(plugins) if isinstance(plugins, list | tuple) else [plugins]
        for plugin in (plugin for plugin in plugins if hasattr(plugin, "precision")):
            self._note_name(plugin.precision)
        arguments["plugins"] = [plugin for plugin in plugins if not hasattr(plugin, "precision")]
        self._note_name(arguments["precision"])
        if not str(arguments["precision"]).startswith("64"):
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
            arguments["mixed_precision"] = "no"

    def _accelerate_plugins(self, arguments: Arguments) -> None:
        for library in ("fsdp", "deepspeed"):
            wanted = os.environ.get(f"ACCELERATE_USE_{library.upper()}", "").lower() == "true"
            if wanted or arguments.get(f"{library}_plugin") or arguments.get(f"{library}_plugins"):
                self._refuse_sharding(library)

    def _trainer(self, arguments: Arguments) -> None:
        settings = arguments["self"]
        for library in ("fsdp", "deepspeed"):
            if getattr(settings, library, None):
                self._refuse_sharding(library)
        for name in ("tf32", "fp16", "bf16"):
            if getattr(settings, name):
                self._note_name(name)
        settings.fp16 = settings.bf16 = settings.fp16_full_eval = settings.bf16_full_eval = False
        settings.tf32 = None

    def _note_name(self, name: Any) -> None:
        try:
            self._note(parse_mode(name))
        except ValueError:  # none, or one that autoprec has no mode for
            return

    def _refuse_sharding(self, strategy: str) -> None:
        for word, library in _SHARDERS.items():
            if word in strategy.lower():
                self._refuse(sharding_refused(library))


def _honour_autocast_turned_off(module: ModuleType) -> None:
    """With its own precision off, Accelerate would enter no autocast to say so."""
    stock = module.Accelerator.autocast

    @wraps(stock)
    def autocast(accelerator: Any, autocast_handler: Any = None) -> Any:
        if autocast_handler is None or autocast_handler.enabled:
            return stock(accelerator, autocast_handler)
        return protecting(accelerator.device.type)

    module.Accelerator.autocast = autocast


def before(module: str, path: str, adjust: Callable[[Arguments], None]) -> None:
    """Let `adjust` change the arguments of each call of a library's function or method."""
    once_imported(module, partial(_patch, path=path, adjust=adjust))


def _patch(module: ModuleType, path: str, adjust: Callable[[Arguments], None]) -> None:
    owner_name, _, name = path.rpartition(".")
    owner = getattr(module, owner_name, None) if owner_name else module
    if owner is None or (original := getattr(owner, name, None)) is None:
        return
    signature = inspect.signature(original)

    @wraps(original)
    def adjusted(*args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        adjust(bound.arguments)
        return original(*bound.args, **bound.kwargs)

    setattr(owner, name, adjusted)
