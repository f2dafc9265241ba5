"""One model in training, and the passes that can be made over it."""

import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from autoprec.core.recipe import Recipe
from autoprec.emulation.strict import autocast_ignored
from autoprec.training.buffers import BufferSnapshot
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
    scored: bool = False
    """A call of `evaluate`. The content is then all of its batches."""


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

    def calibrate_batch_norms(self) -> None:
        """Give untrained BatchNorm layers the first batch's statistics.

        With the default ones a deep network's first validation loss can be in the thousands. That
        would count as learning, and make any gap look small.
        """
        layers: list[Any] = [
            module for module in self.model.modules() if _has_untrained_statistics(module)
        ]
        if not layers:
            return
        moment = self.moments([next(self.job.data.training(self.seed))], step=-1)[0]
        with self.in_strict_fp32() as layout, torch.no_grad():
            own = [(layer, layer.momentum) for layer in layers]
            before = BufferSnapshot(self.model)
            before.take()
            for layer in layers:
                layer.momentum = 1.0
            finite = self.loss(self.prepare(moment), layout).isfinite()
            statistics = [{n: b.clone() for n, b in layer.named_buffers()} for layer in layers]
            before.restore()
        for (layer, momentum), found in zip(own, statistics, strict=True):
            layer.momentum = momentum
            if finite:  # otherwise the first step will show the fault
                layer.load_state_dict(found, strict=False)

    def scoring(self, validation: list[Moment]) -> Moment:
        """The call of `evaluate` on these batches."""
        batches = [moment.content for moment in validation]
        return Moment(batches, None, validation[0].randomness, training=False, scored=True)

    def metric(self, scoring: Moment, layout: Layout | None = None) -> float | None:
        numerics, batches = layout or self.precision.layout, self.prepare(scoring)
        with torch.no_grad(), numerics.autocast():
            score = self.job.evaluate(self.model, [numerics.cast(batch) for batch in batches])
        self.report(0)
        return score

    def module_that_raised(self, error: BaseException) -> str | None:
        """The innermost one in the traceback: empty for the model itself, None outside it."""
        names = {id(module): name for name, module in self.model.named_modules()}
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        owners = (id(frame.f_locals.get("self")) for frame in reversed(frames))
        return next((names[owner] for owner in owners if owner in names), None)


def _has_untrained_statistics(module: nn.Module) -> bool:
    variance = getattr(module, "running_var", None)
    tracks = isinstance(variance, Tensor) and hasattr(module, "momentum")
    return tracks and bool(torch.as_tensor(variance).eq(1).all())
