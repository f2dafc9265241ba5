"""What lives in a worker between tasks: the workload, its data and the device. Never a model."""

import hashlib
import os
import secrets
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from autoprec.core.user_code import UserCodeError, is_out_of_memory, is_user_file
from autoprec.cost.count_step import count_flops
from autoprec.emulation.numerics import cuda_numerics
from autoprec.emulation.tf32 import tf32_allowed
from autoprec.frontends.model_file.loading import import_workload, unpickle_workload
from autoprec.frontends.model_file.packing import accept_lengths_anywhere
from autoprec.frontends.model_file.resolved import ResolvedWorkload
from autoprec.frontends.model_file.steps import BuiltModel
from autoprec.hardware.devices import Hardware
from autoprec.hardware.probe import probe_device
from autoprec.jobs.workload import Workload
from autoprec.recipes.modes import Mode
from autoprec.recipes.recipe import Recipe
from autoprec.step.compiled import only_recipes_compile
from autoprec.step.layout import Layout
from autoprec.step.precision import MissingFormatWarning, apply
from autoprec.tensors.batches import copy_to
from autoprec.tensors.ops import sample_of
from autoprec.tensors.random_state import CPU, seed_everything
from autoprec.torch_compat.autocast_blocks import autocast_ignored
from autoprec.torch_compat.cuda_on_cpu.cuda_api import redirect_cuda
from autoprec.torch_compat.patching import Patches
from autoprec.torch_compat.tf32_switches import allow_tf32
from autoprec.trials.replayable import ReplayableStep
from autoprec.trials.setup import Setup
from autoprec.trials.unrounded import remember_unrounded

# Below this a forward pass is faster on one thread, and far faster when other cores are busy.
_FLOPS_WORTH_THREADS = 5e8
_VISIBLE = "CUDA_VISIBLE_DEVICES"


class WorkerContext:
    counted_passes = 1
    """How many of `sample_steps` are counted as one step."""
    accumulated_sizes: Sequence[int] = ()
    """For a script, the size of each batch that it accumulates in that step."""

    def __init__(self, setup: Setup, report: Callable[[int], None] = lambda passes: None) -> None:
        self.setup, self.method = setup, setup.method
        self.report = report
        """Called with the passes done since the last call; 0 is just a sign of life."""
        self.lifetime = ExitStack()
        self._convolutions_in_tf32 = True

    @cached_property
    def hardware(self) -> Hardware:
        """The real device."""
        return probe_device("cpu" if self.setup.emulated else self.setup.device)

    @cached_property
    def device(self) -> torch.device:
        device = torch.device(self.hardware.device or "cpu")
        if device.type == "cuda":
            torch.cuda.set_device(device)
        return device

    @property
    def has_tf32(self) -> bool:
        return (self.setup.emulated or self.hardware).precisions[Mode.TF32] != "unavailable"

    @cached_property
    def workload(self) -> ResolvedWorkload:
        # "cuda" must mean the device that was asked for. If none was, the file may choose one,
        # which it can do only before CUDA starts.
        early = self.device if self.setup.device else None
        visible = os.environ.get(_VISIBLE)
        definition, notes = self._imported(early), dict[str, str]()
        if early and early.type == "cuda" and os.environ.get(_VISIBLE) != visible:
            notes["visible"] = f"Trials run on {early}, whatever the file sets {_VISIBLE} to."
        self._take_over_tf32(notes)
        workload = ResolvedWorkload(definition, self.method, self.device)
        workload.notes.update(notes)
        accept_lengths_anywhere(self.lifetime.enter_context(Patches()).wrap, workload.notes)
        return workload

    def _imported(self, device: torch.device | None) -> Workload:
        warnings.filterwarnings("ignore", category=MissingFormatWarning)
        if self.setup.emulated:
            self.lifetime.enter_context(redirect_cuda(self.setup.emulated, is_user_file))
        self.lifetime.enter_context(only_recipes_compile())
        # For data that is made on import. torch's own call waits for CUDA to start.
        torch.manual_seed(self.method.seed)
        seed_everything(self.method.seed, device or CPU)
        if self.setup.model_path:
            return import_workload(Path(self.setup.model_path))
        return unpickle_workload(self.setup.pickled_workload or b"")

    def _take_over_tf32(self, notes: dict[str, str]) -> None:
        if tf32_allowed("matmul"):
            notes["tf32"] = "Your code turns TF32 matmuls on. Only the tf32 mode leaves them on."
        allow_tf32(matmul=False, convolution=self._convolutions_in_tf32)

    @cached_property
    def threads(self) -> int:
        """CPU threads for a trial. It depends on the model alone, so that results repeat."""
        share = max(1, torch.get_num_threads() // self.setup.neighbours)
        try:
            model, _, _ = self.workload.build(self.method.seed)
            self._take_over_tf32(self.workload.notes)
            batch = copy_to(
                next(self.workload.data.training(self.method.seed)).content, self.device
            )
            layout = Layout(Recipe(), model)
            layout.install()
            flops = count_flops(model, lambda: self.workload.loss(model, layout.cast(batch)))
        except UserCodeError as error:
            if not is_out_of_memory(error.__cause__):
                raise
            return share
        return share if flops > _FLOPS_WORTH_THREADS else 1

    @contextmanager
    def numerics(self, recipe: Recipe, *, strict: bool = False) -> Iterator[None]:
        """The arithmetic that a run under this recipe sees; with `strict`, fp32 throughout."""
        torch.set_num_threads(self.threads)
        self.switch_to(recipe, strict=strict)
        with self.arithmetic(strict=strict):
            yield

    @contextmanager
    def arithmetic(self, *, strict: bool) -> Iterator[None]:
        emulates = self.setup.emulated is not None and not strict
        with (
            cuda_numerics(half=emulates, tf32=emulates and self.has_tf32),
            autocast_ignored() if strict else nullcontext(),
        ):
            yield

    def switch_to(self, recipe: Recipe, *, strict: bool = False) -> None:
        """Set what recipes that take turns have to share."""
        self._convolutions_in_tf32 = not strict
        allow_tf32(matmul=recipe.precision is Mode.TF32, convolution=not strict)

    def build(self, recipe: Recipe, seed: int, *, split: int = 1) -> BuiltModel:
        """A fresh model under the recipe. `split` trains on each batch in that many pieces."""
        batches = self.load_batches(seed)
        allow_tf32(matmul=False, convolution=self._convolutions_in_tf32)
        model, optimizer, schedule = self.workload.build(seed)
        self._take_over_tf32(self.workload.notes)
        fingerprint = fingerprint_of((*model.parameters(), *model.buffers()), batches)
        warmup = min(recipe.warmup_steps, self.method.steps // 3)  # so that trials reach the peak
        if recipe.precision.half_weights:
            remember_unrounded(model)
        precision = apply(
            recipe.replace(warmup_steps=warmup),
            model,
            optimizer,
            scheduler=schedule,
            accumulate=self.method.accumulate,
        )
        data = self.workload.data
        if data.samples_kept and data.whole_batch_size:
            precision.batch_share = data.samples_kept / data.whole_batch_size
        slips = data.slips

        def report(passes: int) -> None:
            # A run that met other batches than its seed first gave is paired with no other run.
            if self.workload.data.slips != slips and (running := reference()):
                running.fingerprint = secrets.token_hex(8)
            self.report(passes)

        built = BuiltModel(self.workload, precision, seed, split, fingerprint, report)
        reference = weakref.ref(built)  # a cycle would keep the model on the device
        self.report(0)
        return built

    def sample_steps(self, recipe: Recipe, count: int) -> Sequence[ReplayableStep]:
        """Training steps of a fresh model, to count and to time."""
        return self.build(recipe, self.method.seed).first_training_steps(count)

    def load_batches(self, seed: int) -> str:
        """Read a trial's batches, unless that has been done, and return their fingerprint."""
        count = self.method.steps * self.method.accumulate
        return self.workload.data.fingerprint(seed, count, lambda: self.report(0))


def fingerprint_of(tensors: Iterable[Tensor], earlier: str) -> str:
    digest = hashlib.sha256(earlier.encode())
    for tensor in tensors:
        if tensor.layout == torch.strided:
            digest.update(repr(sample_of(tensor, 64).tolist()).encode())
    return digest.hexdigest()[:16]
