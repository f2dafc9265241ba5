"""The replayable steps of a model file."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from autoprec.core.user_code import calling_line
from autoprec.frontends.model_file.data_sources import Batch
from autoprec.frontends.model_file.resolved import ResolvedWorkload
from autoprec.step.applied import Applied
from autoprec.step.layout import Layout
from autoprec.step.precision import Precision
from autoprec.tensors.batches import copy_to, split
from autoprec.tensors.random_state import RandomState, seed_everything
from autoprec.torch_compat import targets
from autoprec.torch_compat.patching import Patches
from autoprec.trials.replayable import StepKind


@dataclass
class BuiltModel:
    """A model file's model, built on one seed and put under one recipe."""

    workload: ResolvedWorkload
    precision: Applied
    seed: int
    split: int
    fingerprint: str
    report: Callable[[int], None]
    numpy_of_bf16: str | None = None
    """The line at which `evaluate` has handed bf16 to NumPy, if it has."""

    def training_steps(self, batches: Iterable[Batch], number: int) -> list["ModelFileStep"]:
        """The passes that make up the update of this number."""
        return self._steps(StepKind.TRAINING, batches, number)

    def first_training_steps(self, count: int) -> list["ModelFileStep"]:
        """On the batches that training begins with, but with dropout draws of their own."""
        return self.training_steps(islice(self.workload.data.training(self.seed), count), -1)

    def validation_steps(self, batches: Iterable[Batch]) -> list["ModelFileStep"]:
        return self._steps(StepKind.VALIDATION, batches, 0)

    def score_step(self, validation: list["ModelFileStep"]) -> "ModelFileStep | None":
        """The call of `evaluate` on those steps' batches, if the model file defines it."""
        if not self.workload.has_evaluate:
            return None
        batches = [step.batch for step in validation]
        return ModelFileStep(self, StepKind.SCORE, batches, None, validation[0].randomness)

    def _steps(
        self, kind: StepKind, batches: Iterable[Batch], number: int
    ) -> list["ModelFileStep"]:
        pieces = [(b.position, piece) for b in batches for piece in split(b.content, self.split)]
        return [
            ModelFileStep(self, kind, piece, position, hash((self.seed, number, index)) % 2**32)
            for index, (position, piece) in enumerate(pieces)
        ]


@dataclass(frozen=True)
class ModelFileStep:
    """Implements `ReplayableStep`."""

    built: BuiltModel
    kind: StepKind
    batch: Any
    position: int | None
    randomness: int | RandomState
    """A seed, or the generators' saved state."""

    @property
    def precision(self) -> Precision:
        return self.built.precision

    def prepare(self) -> Any:
        model, device = self.precision.model, self.precision.layout.device
        if isinstance(self.randomness, int):
            seed_everything(self.randomness, device)
        else:
            self.randomness.restore(device)
        if model.training != (self.kind is StepKind.TRAINING):
            model.train(not model.training)
        return copy_to(self.batch, device)

    def forward(self, batch: Any, layout: Layout | None = None) -> Tensor:
        layout, workload = layout or self.precision.layout, self.built.workload
        wants_gradients = torch.is_grad_enabled()
        # A training loss may take a gradient, as a penalty does.
        with (
            torch.set_grad_enabled(wants_gradients or self.kind is StepKind.TRAINING),
            layout.training(),
        ):
            if self.kind is StepKind.SCORE:
                with self._widening_for_numpy():
                    score = workload.evaluate(layout.model, layout.cast(batch))
                return torch.tensor(-score, dtype=torch.float64, device="cpu")
            loss = workload.loss(layout.model, layout.cast(batch))
        return loss if wants_gradients else loss.detach()

    def report(self, passes: int) -> None:
        self.built.report(passes)

    @contextmanager
    def _widening_for_numpy(self) -> Iterator[None]:
        """NumPy has no bf16. Raising there would leave the score, and its damage, unseen."""
        numpy = Tensor.numpy

        def widened(tensor: Tensor, **options: Any) -> Any:
            if tensor.dtype == torch.bfloat16:
                self.built.numpy_of_bf16, tensor = calling_line(), tensor.float()
            return numpy(tensor, **options)

        with Patches() as patches:
            patches.set(targets.READERS["numpy"], widened)
            yield
