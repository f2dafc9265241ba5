"""A first look at the machine and the workload."""

import gc
import hashlib
import platform
import sys
from pathlib import Path
from typing import ClassVar

import torch
from torch import nn

from autoprec.core.errors import AutoprecError
from autoprec.core.records import Record
from autoprec.core.user_code import UserCodeError, is_out_of_memory, is_user_file
from autoprec.core.version import __version__
from autoprec.cost.trial_batch import describe_trial_batch
from autoprec.emulation.approximations import approximations
from autoprec.frontends.model_file.steps import BuiltModel
from autoprec.hardware.devices import Hardware
from autoprec.hardware.probe import gpu_count, probe_device
from autoprec.jobs.baseline import Versions
from autoprec.recipes.modes import Mode
from autoprec.step.updater import Updater, idle_knobs
from autoprec.step.wrappers import HALF
from autoprec.tensors.batches import batch_size, can_split, tensors_in
from autoprec.trials.context import WorkerContext
from autoprec.trials.replayable import losses_of, strict_fp32
from autoprec.trials.task import Task

_FRAMEWORKS = ("accelerate", "lightning", "peft", "pytorch_lightning", "timm", "transformers")
_ON_COST = ("optimizer", "dtype", "float64")


class Probe(Task[Hardware]):
    """Runs in a worker, so that the caller's process never starts CUDA."""

    answer_type: ClassVar = Hardware

    def execute(self, context: WorkerContext) -> Hardware:
        return context.hardware


class Twins(Record):
    devices: tuple[str, ...]


class FindTwins(Task[Twins]):
    """The GPUs of the same model as the worker's own, that one first."""

    answer_type: ClassVar = Twins

    def execute(self, context: WorkerContext) -> Twins:
        gpus = (probe_device(f"cuda:{index}") for index in range(gpu_count()))
        twins = [gpu.device for gpu in gpus if gpu.name == context.hardware.name]
        return Twins(devices=tuple(filter(None, dict.fromkeys([context.hardware.device, *twins]))))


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
    splittable: bool
    loading_ms: float
    """To get one step's batches from the user's data."""
    notes: tuple[str, ...]
    today: Mode | None = None
    """The mode that a script trains in by itself."""
    ranks: int = 1
    compiles: bool = False
    """The user's code calls `torch.compile`."""
    trial_batch: int | None = None
    """How many samples of each batch trials take, unless they take all."""


class Inspect(Task[Profile]):
    answer_type: ClassVar = Profile

    def execute(self, context: WorkerContext) -> Profile:
        # With no device named, the probe has to wait for the model file's own choice.
        hardware = context.hardware if context.setup.device else None
        if hardware and all(support == "unavailable" for support in hardware.precisions.values()):
            raise AutoprecError(" ".join(hardware.warnings))
        method, workload = context.method, context.workload
        context.load_batches(method.seed)
        first = next(workload.data.training(method.seed)).content
        trial_batch = workload.data.samples_kept
        whole = workload.data.whole_batch_size or batch_size(first)
        with context.numerics(method.own_settings):
            gc.collect()  # the model that was built to choose the thread count
            built = context.build(method.own_settings, method.seed)
            if not context.setup.only_estimates:
                _try_validation(built)
        model, updater = built.precision.model, built.precision.updater
        if any(tensor.dtype in HALF for tensor in tensors_in(first)):
            workload.notes["batch"] = (
                "The batches hold half-precision values. Each mode casts them as it does weights."
            )
        if trial_batch:
            workload.notes["trial batch"] = describe_trial_batch(model, trial_batch, whole)
        notes = (
            *workload.notes.values(),
            *(approximations(model) if context.setup.emulated else ()),
        )
        if context.setup.only_estimates:  # the others are about trials
            notes = tuple(workload.notes[topic] for topic in _ON_COST if topic in workload.notes)
        return Profile(
            hardware=context.hardware,
            versions=versions(),
            fingerprint=fingerprint_of_code(context, updater) + built.fingerprint,
            modules=module_sizes(model),
            missing_knobs=tuple(idle_knobs(model, *updater.optimizers)),
            batch_size=whole,
            splittable=can_split(first, 2),
            loading_ms=1000 * workload.data.seconds_per_batch * method.accumulate,
            notes=notes,
            compiles=workload.compiles,
            trial_batch=trial_batch,
        )


def _try_validation(built: BuiltModel) -> None:
    """One batch, so that the notes can say where the validation loss comes from."""
    first = built.workload.data.validation(built.seed)[:1]
    try:
        with strict_fp32(built.precision.model) as layout:
            losses_of(built.validation_steps(first), layout)
    except UserCodeError as error:
        if not is_out_of_memory(error.__cause__):  # trials can split the batch
            raise


def module_sizes(model: nn.Module) -> dict[str, int]:
    named = model.named_modules(remove_duplicate=False)
    sizes = {name: sum(p.numel() for p in module.parameters()) for name, module in named}
    return sizes | {"": sum(p.numel() for p in model.parameters())}


def versions() -> Versions:
    imported = {name: getattr(sys.modules.get(name), "__version__", None) for name in _FRAMEWORKS}
    return Versions(
        python=platform.python_version(),
        torch=str(torch.__version__),
        cuda=torch.version.cuda,
        libraries=tuple(f"{name}=={version}" for name, version in imported.items() if version),
        autoprec=__version__,
    )


def fingerprint_of_code(context: WorkerContext, updater: Updater) -> str:
    names = (
        getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values())
    )
    files = {Path(name) for name in names if isinstance(name, str) and is_user_file(name)}
    digest = hashlib.sha256(context.setup.pickled_workload or b"")
    for content in sorted(path.read_bytes() for path in files if path.is_file()):
        digest.update(content)
    for group in updater.groups:  # these often come from a configuration file
        digest.update(repr([item for item in group.items() if item[0] != "params"]).encode())
    if context.method.checkpoint:
        status = Path(context.method.checkpoint).stat()
        digest.update(f"{status.st_size} {status.st_mtime_ns}".encode())
    return digest.hexdigest()[:16]
