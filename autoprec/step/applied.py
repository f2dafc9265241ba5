"""The step, for a loop that makes each call itself."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from autoprec.core.errors import AutoprecError
from autoprec.recipes.modes import Mode
from autoprec.recipes.recipe import Recipe
from autoprec.step.fp8_linear import runs_natively
from autoprec.step.guard import Guard
from autoprec.step.layout import Layout
from autoprec.step.own_form import scope
from autoprec.step.precision import Precision
from autoprec.step.updater import Updater
from autoprec.step.wrappers import unwrap
from autoprec.torch_compat.tf32_switches import allow_tf32, tf32_allowed


class Scheduler(Protocol):
    def step(self) -> None: ...


class MissingFormatWarning(UserWarning):
    """tf32 or fp8 was asked of a device that has none."""


def installed_layout(
    recipe: Recipe, model: nn.Module, optimizer: Optimizer, scheduler: Scheduler | None
) -> Layout:
    if not isinstance(model, nn.Module):
        raise AutoprecError(f"the model must be a torch.nn.Module, not {type(model).__name__}")
    if scheduler is not None and not hasattr(scheduler, "step"):
        raise AutoprecError(f"the scheduler, a {type(scheduler).__name__}, has no step()")
    Updater.check(recipe, optimizer)  # before the model is changed
    layout = Layout(recipe, unwrap(model))
    layout.install()
    return layout


class Applied(Precision):
    """Public: `autocast`, `cast`, `backward`, `step`, `loss_scale` and the state dict's pair."""

    def __init__(
        self,
        recipe: Recipe,
        layout: Layout,
        optimizer: Optimizer,
        *,
        scheduler: Scheduler | None = None,
        accumulate: int = 1,
        guard: bool | Guard = False,
    ) -> None:
        _fit_to_device(recipe, layout.device)
        super().__init__(recipe, layout, optimizer, guard=guard)
        self.accumulate = accumulate
        # A plateau scheduler needs a validation result, so stepping it stays with the caller.
        self._scheduler = None if isinstance(scheduler, ReduceLROnPlateau) else scheduler
        self._in_a_block = self._block_is_interrupted = self._trains_in_eval_mode = False

    @contextmanager
    def autocast(self) -> Iterator[None]:
        """The context for the forward pass and the loss.

        Only training is reduced. Without gradients, or in eval mode, the block runs as written.
        """
        is_training = torch.is_grad_enabled() and (self.model.training or self._trains_in_eval_mode)
        if self._in_a_block:  # such as a teacher's pass, within the step
            yield
            return
        context = self.training() if is_training else self.layout.left_alone()
        self._in_a_block = True
        try:
            with context:
                yield
        finally:
            self._in_a_block = self._block_is_interrupted = False

    @contextmanager
    def training(self) -> Iterator[None]:
        """The context for a forward pass that is known to be one of training."""
        with (self.guard and self.guard.begin_forward()) or nullcontext(), self.layout.training():
            yield

    def cast(self, batch: Any) -> Any:
        """The batch with its floating-point tensors in the dtype of the weights."""
        if scope.left_alone:
            return batch
        if self._block_is_interrupted:  # by an earlier pass in the same block
            self._block_is_interrupted = False
            self.layout.hold_copies()
        if self.guard:
            self.guard.remember_batch(batch)
        return self.layout.cast(batch)

    def backward(self, loss: Tensor) -> None:
        """Backpropagate the loss, divided among the accumulated batches.

        The gradients are then at their true size, so the caller may clip or log them.
        """
        self._trains_in_eval_mode = not self.model.training
        self.backpropagate(loss, Tensor.backward)
        self._block_is_interrupted = self._in_a_block

    def step(self) -> bool:
        """Clip, step, schedule and zero the gradients.

        Returns False if no update was made: it was skipped, or batches are still accumulating.
        """
        if not self._losses:
            raise AutoprecError("step() needs a backward() through the same object first")
        if len(self._losses) < self.accumulate:
            return False
        trained = (weight for weight in self.updater.parameters if weight.grad is not None)
        if self.layout.mode.master_weights and any(w.element_size() == 2 for w in trained):
            raise AutoprecError(
                "a half weight was unfrozen or added after the fp16-master recipe was applied, so "
                "it has no fp32 copy; apply the recipe again after unfreezing"
            )
        try:
            return self.conclude()
        finally:
            self.clear()
            self.advance_schedule()

    def advance_schedule(self) -> None:
        if self._scheduler and self.updater.updates:
            self._scheduler.step()
        elif self._scheduler:
            with warnings.catch_warnings():  # torch warns that no update has come first
                warnings.filterwarnings("ignore", ".*lr_scheduler.step")
                self._scheduler.step()


def _fit_to_device(recipe: Recipe, device: torch.device) -> None:
    has_tf32 = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)
    if recipe.precision is Mode.TF32 and not has_tf32:
        message = f"{device} has no TF32, so this recipe runs as fp32"
        warnings.warn(message, MissingFormatWarning, stacklevel=4)
    if recipe.precision is not Mode.TF32 and tf32_allowed("matmul"):
        allow_tf32(matmul=False, convolution=tf32_allowed("conv"))
        message = f"TF32 matmuls are now off, as they were when {recipe.precision} was tested"
        warnings.warn(message, stacklevel=4)
    if recipe.fp8 and not runs_natively(recipe.fp8, device):
        message = f"{device} has no {recipe.fp8.scaling} fp8, so it is emulated, slowly"
        warnings.warn(message, MissingFormatWarning, stacklevel=4)
