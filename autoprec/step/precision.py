"""`autoprec.apply`: the one training step, shared by trials, checks and the user's own loop."""

import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from autoprec.core.errors import AutoprecError
from autoprec.emulation.tf32 import tf32_allowed
from autoprec.recipes.modes import Mode
from autoprec.recipes.recipe import Recipe, RecipeLike, as_recipe
from autoprec.step import ranks
from autoprec.step.fp8_linear import runs_natively
from autoprec.step.guard import Guard, StepGuard
from autoprec.step.layout import Layout
from autoprec.step.own_form import scope
from autoprec.step.scaler import Scaler, StepOutcome, decide_step
from autoprec.step.updater import Updater
from autoprec.step.wrappers import unwrap
from autoprec.tensors.ops import read_all
from autoprec.torch_compat import bulk
from autoprec.torch_compat.tf32_switches import allow_tf32


class Scheduler(Protocol):
    def step(self) -> None: ...


class MissingFormatWarning(UserWarning):
    """tf32 or fp8 was asked of a device that has none."""


class Reading(NamedTuple):
    """The step in progress, as read back from the device."""

    loss: float
    gradient_norm: float
    suspect_buffers: bool
    extras: tuple[float, ...]


def apply(
    recipe: RecipeLike,
    model: nn.Module,
    optimizer: Optimizer,
    *,
    scheduler: Scheduler | None = None,
    accumulate: int = 1,
    guard: bool | Guard = False,
) -> "Precision":
    """Put a model and its optimizer under a recipe, in place.

    Call it after moving the model to its device and building the optimizer and scheduler, and
    before DistributedDataParallel, `torch.compile` and `load_state_dict`. A recipe with `compile`
    compiles the model itself.

    Args:
        recipe: A `Recipe`, its keys as a mapping, or just a mode's name.
        model: Its weights are cast and its modules wrapped. `state_dict` keys stay the same.
        optimizer: The one optimizer that trains it.
        scheduler: Stepped after each update, and not after a skipped one.
        accumulate: Batches per update.
        guard: Watch the run, and keep faulty steps from the weights. A `Guard` has its settings.

    Returns:
        The object that takes each training step.

    Example:
        >>> model = torch.nn.Linear(4, 1)
        >>> precision = autoprec.apply("bf16-mixed", model, torch.optim.AdamW(model.parameters()))
        >>> with precision.autocast():
        ...     loss = model(precision.cast(torch.randn(8, 4))).square().mean()
        >>> precision.backward(loss)
        >>> precision.step()
        True
    """
    recipe = as_recipe(recipe)
    if not isinstance(accumulate, int) or accumulate < 1:
        raise AutoprecError(f"accumulate must be a whole number from 1, not {accumulate!r}")
    if not isinstance(model, nn.Module):
        raise AutoprecError(f"the model must be a torch.nn.Module, not {type(model).__name__}")
    if scheduler is not None and not hasattr(scheduler, "step"):
        raise AutoprecError(f"the scheduler, a {type(scheduler).__name__}, has no step()")
    Updater.check(recipe, optimizer)
    layout = Layout(recipe, unwrap(model))
    layout.install()
    return Precision(
        recipe, layout, optimizer, scheduler=scheduler, accumulate=accumulate, guard=guard
    )


class Precision:
    """A training step under a recipe.

    Public: `autocast`, `cast`, `backward`, `step`, `loss_scale`, `state_dict`, `load_state_dict`.
    The rest is for trials and framework plugins, which take the step apart.
    """

    def __init__(
        self,
        recipe: Recipe,
        layout: Layout,
        *optimizers: Optimizer,
        scheduler: Scheduler | None = None,
        accumulate: int = 1,
        guard: bool | Guard = False,
    ) -> None:
        if recipe.precision is Mode.TF32 and not _has_tf32(layout.device):
            message = f"{layout.device} has no TF32, so this recipe runs as fp32"
            warnings.warn(message, MissingFormatWarning, stacklevel=3)
        if recipe.precision is not Mode.TF32 and tf32_allowed("matmul"):
            allow_tf32(matmul=False, convolution=tf32_allowed("conv"))
            message = f"TF32 matmuls are now off, as they were when {recipe.precision} was tested"
            warnings.warn(message, stacklevel=3)
        if recipe.fp8 and not runs_natively(recipe.fp8, layout.device):
            message = f"{layout.device} has no {recipe.fp8.scaling} fp8, so it is emulated, slowly"
            warnings.warn(message, MissingFormatWarning, stacklevel=3)
        self.layout = layout
        self.updater = Updater(recipe, layout, *optimizers)
        self._set_recipe(recipe, guard)
        # A plateau scheduler needs a validation result, so stepping it stays with the caller.
        self._scheduler = None if isinstance(scheduler, ReduceLROnPlateau) else scheduler
        self.accumulate = accumulate
        self.batch_share = 1.0
        """How much of each batch a trial trains on."""
        self._losses: list[Tensor] = []
        self._weights: list[Tensor] = list(layout.model.parameters())
        self._unscaled = self._in_a_block = self._trains_in_eval_mode = False
        self._overflows: list[Tensor] = []
        self._norm: Tensor | None = None
        self._reading: Reading | None = None
        self._outcome: StepOutcome | None = None

    @property
    def model(self) -> nn.Module:
        return self.layout.model

    @property
    def loss_scale(self) -> float:
        return self.scaler.scale if self.scaler else 1.0

    @property
    def scale_of_a_pass(self) -> float:
        """What makes one pass's gradients as small as they are in the real run's mean loss."""
        return self.loss_scale * self.batch_share / self.accumulate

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
            self._in_a_block = False

    @contextmanager
    def training(self) -> Iterator[None]:
        """The context for a forward pass that is known to be one of training."""
        with self.guard.forward() if self.guard else nullcontext(), self.layout.autocast():
            yield

    def cast(self, batch: Any) -> Any:
        """The batch with its floating-point tensors in the dtype of the weights."""
        if scope.left_alone:
            return batch
        if self.guard:
            self.guard.remember_batch(batch)
        return self.layout.cast(batch)

    def backward(self, loss: Tensor) -> None:
        """Backpropagate the loss, divided among the accumulated batches.

        The gradients are then at their true size, so the caller may clip or log them.
        """
        self._trains_in_eval_mode = not self.model.training
        self.backpropagate(loss, Tensor.backward)

    def step(self) -> bool:
        """Clip, step, schedule and zero the gradients.

        Returns False if no update was made: it was skipped, or batches are still accumulating.
        """
        if not self._losses:
            raise AutoprecError("step() needs a backward() through the same object first")
        if len(self._losses) < self.accumulate:
            return False
        try:
            if accepted := self.accepts():
                self.update()
        finally:  # the guard's warning may be raised, and caught
            self.clear()
        return accepted

    def state_dict(self) -> dict[str, Any]:
        """What to save beside the model, optimizer and scheduler. Loads with `weights_only`."""
        return {
            "precision": self.recipe.precision.value,
            "updater": self.updater.state_dict(),
            "scaler": self.scaler.state_dict() if self.scaler else None,
            "guard_step": self.guard.step if self.guard else None,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["precision"] != self.recipe.precision:
            raise AutoprecError(
                f"this state was saved in {state['precision']}, not {self.recipe.precision}"
            )
        self.updater.load_state_dict(state["updater"])
        if self.scaler and state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])
        if self.guard:
            self.guard.step = state.get("guard_step") or self.updater.updates + 1

    def backpropagate(
        self, loss: Tensor, backward: Callable[[Tensor], Any], others: Sequence[Tensor] = ()
    ) -> None:
        """Scale the loss for `backward`, and unscale the weights' gradients and these `others`'."""
        scale, scaled = self.loss_scale, self.scale(loss)
        leaves = {*self._weights, *self.updater.weights, *others} if self.scaler else ()
        with torch.no_grad():
            bulk.multiply_(_gradients(leaves), scale)  # those being added to
            self.updater.narrow_gradients()
        backward(scaled)
        with torch.no_grad():
            self.updater.widen_gradients()
            self._overflows = bulk.unscale_(_gradients(leaves), scale)
        self._unscaled, self._norm, self._reading = True, None, None

    def scale(self, loss: Tensor) -> Tensor:
        """Count the loss toward this step, and return what to backpropagate."""
        self._losses.append(loss.detach())
        if self.guard:
            self.guard.remember_loss(loss)
        factor = self.loss_scale / self.accumulate
        return loss if factor == 1 else loss.float() * factor

    def unscale(self) -> None:
        """For a caller of `scale`: bring the gradients to their true size, once per step."""
        if not self._unscaled:
            gradients = self.updater.gradients()
            if self.loss_scale != 1:
                bulk.multiply_(gradients, 1 / self.loss_scale)
            self._unscaled = True

    def read(self, extras: Sequence[Tensor] = ()) -> Reading:
        """The step's only synchronisation with the device. Other scalars can share it."""
        if self._reading is None:
            norm = self.gradient_norm()
            loss = torch.stack([loss.float().reshape(()) for loss in self._losses]).mean()
            # Clipping by value turns an inf into a number, so the norm may not show an overflow.
            if self._overflows:
                norm = torch.where(self._overflow() > 0, math.inf, norm.to(self.layout.device))
            suspects = self.guard.buffers.suspects() if self.guard else None
            shared = self._of_all_ranks(loss, norm, *([] if suspects is None else [suspects]))
            values = read_all([*shared, *extras])
            own, others = values[: len(shared)], tuple(values[len(shared) :])
            self._reading = Reading(own[0], own[1], any(own[2:]), others)
        return self._reading

    def update(self, step: Callable[[], Any] | None = None) -> None:
        """Clip, step and schedule, whatever the gradients hold."""
        self.unscale()
        if self.recipe.clip_norm is not None:
            shrink = self.recipe.clip_norm / (self.gradient_norm() + 1e-6)
            bulk.multiply_(self.updater.gradients(), shrink.clamp(max=1.0))
        self.updater.step(step)
        torch.clear_autocast_cache()  # the caller may still be inside `autocast`
        if self._scheduler:
            self._scheduler.step()

    def clear(self) -> None:
        """Forget the step in progress."""
        self.updater.zero_grad()
        # An inf that stayed in some other weight's gradient would look like a new overflow.
        for gradient in _gradients(self._weights if self.scaler else ()):
            if not gradient.is_sparse:
                gradient.detach().nan_to_num_(0.0, 0.0, 0.0)
        self._overflows = []
        self._forget_readings()

    def gradient_norm(self) -> Tensor:
        """The norm of the unscaled gradients before clipping, still on the device."""
        if self._norm is None:
            self.unscale()
            self._norm = bulk.total_norm(self.updater.gradients())
        return self._norm

    def forget_norm(self) -> None:
        """The gradients have been changed."""
        self._norm = None

    def outcome(self, *, heed_loss: bool) -> StepOutcome:
        """What is to become of this step. It is decided once, since deciding moves the scale."""
        if self._outcome is None:
            reading = self.read()
            loss = reading.loss if heed_loss else None
            self._outcome = decide_step(self.scaler, reading.gradient_norm, loss)
        return self._outcome

    def _set_recipe(self, recipe: Recipe, guard: bool | Guard) -> None:
        self.recipe = recipe
        self.scaler = Scaler(recipe.loss_scale) if recipe.loss_scale else None
        settings = Guard() if guard is True else guard
        self.guard = StepGuard(settings, recipe, self.layout, self.scaler) if settings else None

    def _forget_readings(self) -> None:
        self._losses.clear()
        self._unscaled, self._norm, self._reading, self._outcome = False, None, None, None

    def _overflow(self) -> Tensor:
        """Not zero if the last backward pass left an inf or a NaN."""
        zero = torch.zeros((), device=self.layout.device)
        return sum((flag.to(zero.device) for flag in self._overflows), zero)

    def _of_all_ranks(self, *scalars: Tensor) -> Sequence[Tensor]:
        """Every rank must reach the same decision, or their weights drift apart."""
        if not (ranks.is_distributed() and self._ranks_may_differ):
            return scalars
        together = torch.stack([scalar.to(self.layout.device, torch.float32) for scalar in scalars])
        return ranks.mean(together).unbind()

    @property
    def _ranks_may_differ(self) -> bool:
        """DDP gives them all the same gradients, but not the same loss."""
        return self.guard is not None

    def accepts(self) -> bool:
        """Whether the step in progress may reach the weights."""
        if self.guard:
            scale, outcome, reading = self.loss_scale, self.outcome(heed_loss=True), self.read()
            return self.guard.accepts(outcome, reading.loss, scale, reading.suspect_buffers)
        # With nothing to decide, there is no need to wait for the device.
        return self.scaler is None or self.outcome(heed_loss=False) is StepOutcome.UPDATE


def _gradients(leaves: Iterable[Tensor]) -> list[Tensor]:
    return [gradient for leaf in leaves if (gradient := leaf.grad) is not None]


def _has_tf32(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)
