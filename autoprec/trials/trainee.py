"""One model in training, and the passes that can be made over it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from autoprec.core.recipe import Recipe
from autoprec.emulation.strict import autocast_ignored
from autoprec.training.layout import Layout, allow_tf32
from autoprec.training.precision import Precision
from autoprec.workload.batches import copy_to, split
from autoprec.workload.data import Batch
from autoprec.workload.job import Job
from autoprec.workload.randomness import RandomState, seed_everything
from autoprec.workload.user_code import calling


@dataclass(frozen=True)
class Moment:
    """One forward pass, with all that it takes to make it again."""

    content: Any
    position: int | None
    randomness: int | RandomState
    training: bool


@dataclass
class Trainee:
    job: Job
    precision: Precision
    seed: int
    split: int
    fingerprint: str
    report: Callable[[int], None]

    @property
    def model(self) -> nn.Module:
        return self.precision.layout.model

    @property
    def device(self) -> torch.device:
        return self.precision.layout.device

    def moments(self, batches: list[Batch], step: int | None) -> list[Moment]:
        """The passes of a training step, or with no step those of a validation."""
        pieces = [(b.position, piece) for b in batches for piece in split(b.content, self.split)]
        return [
            Moment(piece, position, hash((self.seed, step or 0, index)) % 2**32, step is not None)
            for index, (position, piece) in enumerate(pieces)
        ]

    def prepare(self, moment: Moment) -> Any:
        """Set the generators and the model's mode for the pass; return its batch on the device."""
        if isinstance(moment.randomness, int):
            seed_everything(moment.randomness, self.device)
        else:
            moment.randomness.restore(self.device)
        if self.model.training != moment.training:
            self.model.train(moment.training)
        return copy_to(moment.content, self.device)

    def loss(self, batch: Any, layout: Layout | None = None) -> Tensor:
        """The forward pass, under the recipe or under a borrowed layout."""
        numerics = layout or self.precision
        with numerics.autocast():
            return self.job.loss(self.model, numerics.cast(batch))

    def backward(self, loss: Tensor, *, share: float = 1.0) -> None:
        try:
            with calling("the backward pass"):
                self.precision.backward(loss if share == 1 else loss * share)
        finally:
            self.report(1)

    def validation_losses(self, moments: list[Moment], layout: Layout | None = None) -> list[float]:
        with torch.no_grad():
            losses = [self.loss(self.prepare(moment), layout).float() for moment in moments]
        self.report(0)
        return torch.stack(losses).tolist()

    @contextmanager
    def in_strict_fp32(self) -> Iterator[Layout]:
        """Evaluate the weights as fp32 would, whatever they are stored in."""
        matmul, convolution = torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32
        layout = Layout(Recipe(), self.model)
        allow_tf32(matmul=False, convolution=False)
        try:
            with layout.borrowed(), autocast_ignored():
                yield layout
        finally:
            allow_tf32(matmul=matmul, convolution=convolution)

    def metric(self, moments: list[Moment], layout: Layout) -> float | None:
        self.prepare(moments[0])
        with torch.no_grad():
            return self.job.evaluate(self.model, [layout.cast(m.content) for m in moments])
