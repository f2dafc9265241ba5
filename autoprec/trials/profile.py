"""A first look at the machine and the workload."""

import hashlib
import platform
import sys
from pathlib import Path
from typing import Any

import torch

from autoprec.core.records import Record
from autoprec.core.user_code import is_user_file
from autoprec.core.version import __version__
from autoprec.hardware.devices import Hardware
from autoprec.jobs.baseline import Versions
from autoprec.jobs.spread import Spread
from autoprec.recipes.modes import Mode
from autoprec.step.half_base import quantised_tensors
from autoprec.step.precision import Precision
from autoprec.step.updater import Updater, idle_knobs
from autoprec.trials.blocks import repeated_blocks, weight_groups

_FRAMEWORKS = ("accelerate", "lightning", "peft", "pytorch_lightning", "timm", "transformers")


class Profile(Record):
    hardware: Hardware
    """The real device."""
    versions: Versions
    fingerprint: str
    """Of the user's code, and of the weights and batches that it gives."""
    modules: dict[str, int]
    """Each module's name, and how many parameters it holds, with its children's."""
    missing_knobs: tuple[str, ...]
    batch_size: int
    splittable: bool = False
    loading_ms: float = 0.0
    """To get one step's batches from the user's data."""
    notes: tuple[str, ...]
    sandbox_notes: tuple[str, ...] = ()
    """Those among them that say what was denied or thrown away."""
    left_out: tuple[str, ...] = ()
    """Those among them that say what the figures for speed do not cover."""
    today: Mode | None = None
    """The mode that a script trains in by itself."""
    ranks: int = 1
    spread: Spread
    is_sharded: bool = False
    reduces_in_half: bool = False
    """By the script's own policy for FSDP."""
    is_quantised: bool = False
    compiles: bool = False
    """The user's code calls `torch.compile`."""
    half_only: tuple[str, ...] = ()
    """A script's kernels that take only 16 bits."""
    trial_batch: int | None = None
    """How many samples of each batch trials take, unless they take all."""


def versions() -> Versions:
    imported = {name: getattr(sys.modules.get(name), "__version__", None) for name in _FRAMEWORKS}
    return Versions(
        python=platform.python_version(),
        torch=str(torch.__version__),
        cuda=torch.version.cuda,
        libraries=tuple(f"{name}=={version}" for name, version in imported.items() if version),
        autoprec=__version__,
    )


def profile_of(precision: Precision, hardware: Hardware, inputs: str, **facts: Any) -> Profile:
    """`inputs` is a digest of the weights, the batches and whatever else the front end knows of."""
    model, updater = precision.model, precision.updater
    named = model.named_modules(remove_duplicate=False)
    sizes = {name: sum(p.numel() for p in module.parameters()) for name, module in named}
    return Profile(
        hardware=hardware,
        versions=versions(),
        fingerprint=_fingerprint_of_code(updater, inputs),
        modules=sizes | {"": sum(p.numel() for p in model.parameters())},
        missing_knobs=tuple(idle_knobs(model, *updater.optimizers)),
        spread=Spread(groups=weight_groups(model, dict.fromkeys(repeated_blocks(model), False))),
        is_quantised=bool(quantised_tensors(model)),
        **facts,
    )


def _fingerprint_of_code(updater: Updater, inputs: str) -> str:
    names = (
        getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values())
    )
    files = {Path(name) for name in names if isinstance(name, str) and is_user_file(name)}
    digest = hashlib.sha256(inputs.encode())
    for content in sorted(path.read_bytes() for path in files if path.is_file()):
        digest.update(content)
    for group in updater.groups:  # these often come from a configuration file
        digest.update(repr([item for item in group.items() if item[0] != "params"]).encode())
    return digest.hexdigest()[:16]
