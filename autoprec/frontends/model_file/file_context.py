"""A worker's context for a model file, whose batches may be too large to train on here."""

import gc
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property

import torch

from autoprec.core.errors import AutoprecError
from autoprec.cost.count_step import count_flops
from autoprec.cost.placeholders import Placeholders, placeholders_in_use
from autoprec.cost.trial_batch import has_batch_norm, trial_batch_for
from autoprec.frontends.model_file.data_sources import Batch
from autoprec.frontends.model_file.resolved import ResolvedWorkload
from autoprec.recipes.recipe import Recipe
from autoprec.step.layout import Layout
from autoprec.tensors.batches import batch_size, can_split, copy_to, with_batch_size
from autoprec.trials.context import WorkerContext
from autoprec.trials.replayable import ReplayableStep

# To count on, where placeholders cannot even tell how long a step is.
_FEW_SAMPLES = 4
_STEP_OVER_FORWARD = 3


class ModelFileContext(WorkerContext):
    _sample: Batch | None = None

    @cached_property
    def workload(self) -> ResolvedWorkload:
        """Every worker cuts the batches alike, since the choice rests on counted work alone."""
        workload = super().workload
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

    @contextmanager
    def sampling(self, batch: Batch) -> Iterator[None]:
        """In this block, the step to count is on this batch."""
        self._sample = batch
        try:
            yield
        finally:
            self._sample = None

    def sample_steps(self, recipe: Recipe, count: int) -> Sequence[ReplayableStep]:
        if self._sample is None:
            return super().sample_steps(recipe, count)
        return self.build(recipe, self.method.seed).training_steps([self._sample], -1)

    def _choose_trial_batch(self, workload: ResolvedWorkload) -> int | None:
        batch = workload.data.first_whole_batch(self.method.seed).content
        if not can_split(batch, 2):
            return None
        model, _, _ = workload.build(self.method.seed)
        layout = Layout(Recipe(), model)
        layout.install()

        def loss(samples: int) -> torch.Tensor:
            own = copy_to(with_batch_size(batch, samples), self.device)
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
