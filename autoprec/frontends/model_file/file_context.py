"""A model file's context: the workload, its data and the device, but never a model."""

import gc
import os
import secrets
import warnings
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

import torch

from autoprec.core.errors import AutoprecError
from autoprec.core.user_code import UserCodeError, is_out_of_memory, is_user_file
from autoprec.cost.count_step import count_flops
from autoprec.cost.placeholders import Placeholders, placeholders_in_use
from autoprec.cost.trial_batch import describe_trial_batch, has_batch_norm, trial_batch_for
from autoprec.emulation.approximations import approximations
from autoprec.frontends.model_file.checkpoints import Checkpoint
from autoprec.frontends.model_file.data_sources import Batch
from autoprec.frontends.model_file.loading import import_workload, unpickle_workload
from autoprec.frontends.model_file.loop import ModelFileLoop
from autoprec.frontends.model_file.packing import accept_lengths_anywhere
from autoprec.frontends.model_file.resolved import ResolvedWorkload
from autoprec.frontends.model_file.steps import BuiltModel, ModelFileStep
from autoprec.jobs.workload import Workload
from autoprec.process import inputs
from autoprec.recipes.recipe import Recipe
from autoprec.step.applied import Applied, MissingFormatWarning, installed_layout
from autoprec.step.compiled import only_recipes_compile
from autoprec.step.layout import Layout
from autoprec.step.saved_step import SavedStep, retyped
from autoprec.step.wrappers import HALF
from autoprec.tensors.batches import batch_size, can_split, copy_to, tensors_in, with_batch_size
from autoprec.tensors.random_state import CPU, seed_everything
from autoprec.torch_compat.cuda_on_cpu.cuda_api import redirect_cuda
from autoprec.torch_compat.patching import Patches
from autoprec.torch_compat.tf32_switches import allow_tf32, tf32_allowed
from autoprec.trials.context import WorkerContext, fingerprint_of
from autoprec.trials.course import conditions_of, recipe_for
from autoprec.trials.plan import Plan
from autoprec.trials.profile import Profile, profile_of
from autoprec.trials.replayable import ReplayableStep, StepKind, losses_of, strict_fp32
from autoprec.trials.unrounded import remember_unrounded
from autoprec.verdict.runs import Run

# To count on, where placeholders cannot even tell how long a step is.
_FEW_SAMPLES = 4
_STEP_OVER_FORWARD = 3
# Below this a forward pass is faster on one thread, and far faster when other cores are busy.
_FLOPS_WORTH_THREADS = 5e8
_VISIBLE = "CUDA_VISIBLE_DEVICES"
_ON_COST = ("optimizer", "dtype", "float64")


class ModelFileContext(WorkerContext):
    _is_at_full_size = False

    @cached_property
    def workload(self) -> ResolvedWorkload:
        """Every worker cuts the batches alike, since the choice rests on counted work alone."""
        workload = self._resolved()
        samples = self.method.trial_batch
        if samples is None and self.setup.chooses_trial_batch:
            samples = self._choose_trial_batch(workload)
            gc.collect()  # its model must go before the next is built
        if samples:
            workload.data.keep_first(samples, self.method.seed)
        return workload

    @cached_property
    def whole_batch(self) -> Batch:
        """One of the size that speed and memory are estimated for, if it can be made so."""
        batch, size = self.workload.data.first_whole_batch(self.method.seed), self.setup.batch_size
        if not (size and can_split(batch.content, 1)):
            return batch
        with (placeholders_in_use() or Placeholders()).counting():
            return batch._replace(content=with_batch_size(batch.content, size))

    def profile(self) -> Profile:
        # With no device named, the probe has to wait for the model file's own choice.
        hardware = self.hardware if self.setup.device else None
        if hardware and all(support == "unavailable" for support in hardware.precisions.values()):
            raise AutoprecError(" ".join(hardware.warnings))
        method, workload = self.method, self.workload
        self.load_batches(method.seed)
        first = next(workload.data.training(method.seed)).content
        trial_batch = workload.data.samples_kept
        whole = workload.data.whole_batch_size or batch_size(first)
        with self.numerics(method.own_settings):
            gc.collect()  # the model that was built to choose the thread count
            built = self.build(method.own_settings, method.seed)
            if not self.setup.only_estimates:
                _try_validation(built)
        model = built.precision.model
        if any(tensor.dtype in HALF for tensor in tensors_in(first)):
            workload.notes["batch"] = (
                "The batches hold half-precision values. Each mode casts them as it does weights."
            )
        if trial_batch:
            workload.notes["trial batch"] = describe_trial_batch(model, trial_batch, whole)
        notes = (
            *workload.notes.values(),
            *(approximations(model) if self.setup.emulated else ()),
        )
        if self.setup.only_estimates:  # the others are about trials
            notes = tuple(workload.notes[topic] for topic in _ON_COST if topic in workload.notes)
        checkpoint = method.checkpoint and inputs.digest(Path(method.checkpoint))
        return profile_of(
            built.precision,
            self.hardware,
            repr([built.fingerprint, self.setup.pickled_workload, checkpoint]),
            batch_size=whole,
            splittable=can_split(first, 2),
            loading_ms=1000 * workload.data.seconds_per_batch * method.accumulate,
            notes=notes,
            compiles=workload.compiles,
            trial_batch=trial_batch,
        )

    def train(self, plan: Plan) -> Run:
        with self.numerics(plan.recipe, strict=plan.strict):
            built = self.build(recipe_for(plan, self.method), plan.seed, split=plan.split)
            with conditions_of(plan, built.precision):
                return ModelFileLoop(built, plan).run()

    def sample_steps(self, recipe: Recipe, count: int) -> Sequence[ReplayableStep]:
        built = self.build(recipe, self.method.seed)
        if self._is_at_full_size:
            return built.training_steps([self.whole_batch], -1)
        return built.first_training_steps(count)

    def saved_steps(self, saved: SavedStep, path: Path) -> Sequence[ReplayableStep]:
        built = self.build(saved.recipe, self.method.seed)
        Checkpoint(path, saved.weights).load_weights(built.precision.model)
        batch = retyped(saved.batch, next(self.workload.data.training(self.method.seed)).content)
        return [ModelFileStep(built, StepKind.TRAINING, batch, None, saved.random_state)]

    @contextmanager
    def at_full_size(self) -> Iterator[None]:
        with Patches() as patches:
            patches.set_attribute(self, "_is_at_full_size", bool(self.whole_batch))
            yield

    @property
    def full_batch_size(self) -> int | None:
        batch = self.whole_batch.content
        return batch_size(batch) if can_split(batch, 2) else None

    def _resolved(self) -> ResolvedWorkload:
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
        accept_lengths_anywhere(self.lifetime.enter_context(Patches()), workload.notes)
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
        share = super().threads
        try:
            model, _, _ = self.workload.build(self.method.seed)
            self._take_over_tf32(self.workload.notes)
            batch = copy_to(
                next(self.workload.data.training(self.method.seed)).content, self.device
            )
            layout = Layout(Recipe(), model)
            layout.install()
            with layout.training():
                flops = count_flops(model, lambda: self.workload.loss(model, layout.cast(batch)))
        except UserCodeError as error:
            if not is_out_of_memory(error.__cause__):
                raise
            return share
        return share if flops > _FLOPS_WORTH_THREADS else 1

    def build(self, recipe: Recipe, seed: int, *, split: int = 1) -> BuiltModel:
        """A fresh model under the recipe. `split` trains on each batch in that many pieces."""
        batches = self.load_batches(seed)
        allow_tf32(matmul=False, convolution=self._convolutions_in_tf32)
        model, optimizer, schedule = self.workload.build(seed)
        self._take_over_tf32(self.workload.notes)
        fingerprint = fingerprint_of((*model.parameters(), *model.buffers()), batches)
        if recipe.precision.half_weights:
            remember_unrounded(model)
        precision = Applied(
            recipe,
            installed_layout(recipe, model, optimizer, schedule),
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

    def load_batches(self, seed: int) -> str:
        """Read a trial's batches, unless that has been done, and return their fingerprint."""
        count = self.method.steps * self.method.accumulate
        return self.workload.data.fingerprint(seed, count, lambda: self.report(0))

    def _choose_trial_batch(self, workload: ResolvedWorkload) -> int | None:
        batch = workload.data.first_whole_batch(self.method.seed).content
        if not can_split(batch, 2):
            return None
        model, _, _ = workload.build(self.method.seed)
        layout = Layout(Recipe(), model)
        layout.install()

        def loss(samples: int) -> torch.Tensor:
            own = copy_to(with_batch_size(batch, samples), self.device)
            with layout.training():
                return workload.loss(model, layout.cast(own))

        try:
            with Placeholders().counting():
                size = batch_size(batch)
                flops = _STEP_OVER_FORWARD * count_flops(model, lambda: loss(size))
                if samples := trial_batch_for(size, flops, batch_norm=has_batch_norm(model)):
                    loss(samples)  # the code may rely on the batch's size
        except AutoprecError:  # if the fault is the user's, it raises again on real values
            return _FEW_SAMPLES if self.setup.only_estimates else None
        return samples


class EstimateContext(ModelFileContext):
    """Nothing trains, so one batch is all that it reads."""

    @cached_property
    def threads(self) -> int:
        return torch.get_num_threads()

    def load_batches(self, seed: int) -> str:
        return ""


def _try_validation(built: BuiltModel) -> None:
    """One batch, so that the notes can say where the validation loss comes from."""
    first = built.workload.data.validation(built.seed)[:1]
    try:
        with strict_fp32(built.precision.model) as layout:
            losses_of(built.validation_steps(first), layout)
    except UserCodeError as error:
        if not is_out_of_memory(error.__cause__):  # trials can split the batch
            raise
