"""The one training step: scale the loss, unscale the gradients, decide, and update or skip."""

import math
from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from autoprec.core.errors import AutoprecError
from autoprec.recipes.recipe import Recipe
from autoprec.step import ranks
from autoprec.step.gradient_hooks import follow_hooks, retained, scaled_by
from autoprec.step.guard import Guard, StepGuard
from autoprec.step.layout import Layout
from autoprec.step.scaler import Scaler, StepOutcome, decide_step
from autoprec.step.updater import Updater
from autoprec.tensors.ops import read_all
from autoprec.torch_compat import bulk
from autoprec.torch_compat.dtensors import is_sharded, local, shard_count
from autoprec.torch_compat.fsdp import units
from autoprec.torch_compat.internals import version_of

_GRADIENT = attrgetter("grad")

Times = Callable[[float], Any]
"""Makes the backward pass of a loss, times this factor."""


class Reading(NamedTuple):
    """The step in progress, as read back from the device."""

    loss: float
    gradient_norm: float
    suspect_buffers: bool
    extras: tuple[float, ...]


class Precision:
    """A training step under a recipe. A front end calls `backpropagate`, and then `conclude`.

    Between those, gradients are at their true size. A skipped step changes no weight and no
    optimizer state. Schedules follow the batches, so they advance on it as they would in fp32.
    """

    def __init__(
        self, recipe: Recipe, layout: Layout, *optimizers: Optimizer, guard: bool | Guard = False
    ) -> None:
        self.recipe, self.layout = recipe, layout
        self.updater, self._optimizers = Updater(recipe, layout, *optimizers), optimizers
        self.scaler = Scaler(recipe.loss_scale) if recipe.loss_scale else None
        settings = Guard() if guard is True else guard
        self.guard = StepGuard(settings, recipe, layout, self.scaler) if settings else None
        self.accumulate = 1
        self.batch_share = 1.0
        """How much of each batch a trial trains on."""
        self.holds_scale = False
        """fp32's gradients are not finite either. They are left for the caller to mend, or not."""
        self.heeds_loss = True
        """Until a loss is seen that is NaN in fp32 too, with finite gradients."""
        self._losses: list[Tensor] = []
        self._weights: list[Tensor] = list(layout.model.parameters())
        if self.scaler:
            follow_hooks(self._weights)
        self._overflows: list[Tensor] = []
        self._leaves: tuple[object, list[Tensor]] = None, []
        self._unscaled: object = None
        """The gradients as they were when `_overflows` was found."""
        self._glance: Reading | None = None
        """Taken right after the backward pass, by a front end that has to know by then."""
        self._screened = Reading(math.nan, math.nan, False, ())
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

    def switch_to(self, recipe: Recipe) -> None:
        """A repaired one, which needs a new layout."""
        self.recipe = recipe
        if self.scaler and recipe.loss_scale:
            self.scaler.settings = recipe.loss_scale

    def drop_scale(self) -> None:
        """For a run that no longer computes in fp16."""
        self.scaler = None
        if self.guard:
            self.guard.comeback = None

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

    def backpropagate(self, loss: Tensor, backward: Callable[[Tensor], Any]) -> None:
        """Scale the loss for `backward`, and unscale the weights' gradients."""
        self._backpropagate(loss, scaling(loss, backward), ())

    def _backpropagate(self, loss: Tensor, times: Times, others: Sequence[Tensor]) -> None:
        """These `others` get a gradient too."""
        self._losses.append(loss.detach().reshape(()) if loss.ndim else loss.detach())
        if self.guard:
            self.guard.remember_loss(self._losses[-1])
        scale = self.loss_scale
        leaves = self._all_leaves() if self.scaler else []
        if self.scaler and (more := [*others, *retained()]):
            leaves = list(dict.fromkeys([*leaves, *more]))  # none may be unscaled twice
        if earlier := _gradients(leaves):
            with torch.no_grad():
                bulk.multiply_(earlier, scale)
        with self.layout.backward_pass(), scaled_by(scale):
            times(scale / self.accumulate)
        gradients = _gradients(leaves)
        self._overflows = bulk.unscale_(gradients, scale) if gradients else []
        self._unscaled = _editions(gradients) if gradients else None
        self._norm = self._reading = self._glance = None
        if self.holds_scale:
            self._overflows, self._unscaled = [], None

    @property
    def passes(self) -> int:
        """Of the step in progress."""
        return len(self._losses)

    def is_loss_finite(self) -> bool:
        return not self.heeds_loss or bool(self._losses[-1].isfinite())

    def has_pass_failed(self) -> bool:
        """Whether the latest loss, or a gradient, is not finite."""
        flags = self._overflows if self._unscaled else bulk.non_finite(_gradients(self._weights))
        return not self.is_loss_finite() or any(read_all(flags))

    def replace_pass(self, loss: float, gradients: dict[str, Tensor]) -> None:
        """The step's only one, with a better. A loss of NaN makes the guard skip the update."""
        self._losses[-1] = torch.full_like(self._losses[-1], loss)
        self._norm = self._reading = self._glance = None
        if gradients:
            self.set_gradients({n: g / self.accumulate for n, g in gradients.items()}, {})

    def set_gradients(self, gradients: dict[str, Tensor], earlier: dict[str, Tensor]) -> None:
        """In place of those of a pass that failed. `earlier` are what it was adding to."""
        for name, weight in self.model.named_parameters():
            if weight.grad is not None:
                found = gradients.get(name, torch.zeros(weight.shape)).to(weight)
                found = ranks.mean(found + earlier[name] if name in earlier else found)
                is_sparse = weight.grad.is_sparse
                weight.grad = found.to_sparse(1) if is_sparse else weight.grad.copy_(found)
        self._overflows, self._glance = [], None

    def conclude(self, step: Callable[[], Any] | None = None) -> bool:
        """Update the weights, or drop the gradients. Returns whether it updated."""
        accepted = False
        try:
            accepted = self._accepts()
        finally:  # the guard's warning may be raised, and caught
            if not accepted:
                self.clear()
        if accepted:
            self.update(step)
        return accepted

    def read(self, extras: Sequence[Tensor] = ()) -> Reading:
        """With one synchronisation with the device. Other scalars can share it."""
        if self._reading is None:
            norm = self.gradient_norm()
            loss = torch.stack([loss.float() for loss in self._losses]).mean()
            suspects = [self._total(self._suspects())] if self.guard else []
            shared = self._of_all_ranks(loss, norm, self._total(self._overflows), *suspects)
            values = read_all([*shared, *extras])
            own, others = values[: len(shared)], tuple(values[len(shared) :])
            # Clipping by value turns an inf into a number, so the norm may not show an overflow.
            self._reading = Reading(own[0], math.inf if own[2] else own[1], any(own[3:]), others)
        return self._reading

    def screen(self) -> Reading:
        """As `read`, where the norm itself is of no interest. It is then 0 or inf."""
        if self._norm is not None or self._reading:
            return self.read()
        is_checked = self.scaler and self._unscaled == _editions(_gradients(self._leaves[1]))
        if is_checked and not self._ranks_must_agree:
            return self._glance or self._glance_at(self._overflows)
        found = [] if is_checked else bulk.non_finite(self.updater.gradients())
        return self._glance_at([*self._overflows, *found], shared=True)

    def update(self, step: Callable[[], Any] | None = None, unless: Tensor | None = None) -> Any:
        """Clip and step, whatever the gradients hold. `step` stands for the optimizer's."""
        self.layout.drop_copies()
        if self.recipe.clip_norm is not None:
            shrink = self.recipe.clip_norm / (self.gradient_norm() + 1e-6)
            bulk.multiply_(self.updater.gradients(), shrink.clamp(max=1.0))
        result = self.updater.step(step, unless)
        torch.clear_autocast_cache()  # the caller may still be inside `autocast`
        return result

    def clear(self) -> None:
        """Forget the step in progress."""
        self.updater.zero_grad()
        # An inf that stayed in some other weight's gradient would look like a new overflow.
        for gradient in _gradients(self._weights if self.scaler else ()):
            if not gradient.is_sparse:
                local(gradient).detach().nan_to_num_(0.0, 0.0, 0.0)
        self._overflows = []
        self._forget_readings()

    def gradient_norm(self) -> Tensor:
        """The norm of the unscaled gradients before clipping, still on the device."""
        if self._norm is None:
            self._norm = _global_norm(self.updater.gradients())
        return self._norm

    def outcome(self, *, heed_loss: bool) -> StepOutcome:
        """What is to become of this step. It is decided once, since deciding moves the scale."""
        if self._outcome is None:
            reading = self._screened = self.screen()
            loss = reading.loss if heed_loss else None
            scaler = None if self.holds_scale else self.scaler
            self._outcome = decide_step(scaler, reading.gradient_norm, loss)
        return self._outcome

    def _forget_readings(self) -> None:
        self._losses.clear()
        self._norm = self._reading = self._outcome = self._glance = None

    def _all_leaves(self) -> list[Tensor]:
        """The model's weights, and any other that an optimizer steps."""
        stepped = self.updater.parameters
        if self._leaves[0] != (identities := list(map(id, stepped))):
            self._leaves = identities, list(dict.fromkeys([*self._weights, *stepped]))
        return self._leaves[1]

    def _glance_at(self, overflows: list[Tensor], *, shared: bool = False) -> Reading:
        suspects = self._suspects()
        losses = self._losses
        if shared and self._ranks_must_agree:
            totals = (
                self._total(overflows),
                self._total(suspects),
                self._total(losses) / len(losses),
            )
            overflows, suspects, losses = ([value] for value in self._of_all_ranks(*totals))
        values = read_all([*overflows, *suspects, *losses])
        first, second = len(overflows), len(overflows) + len(suspects)
        norm = math.inf if any(values[:first]) else 0.0
        return Reading(sum(values[second:]) / len(losses), norm, any(values[first:second]), ())

    def _suspects(self) -> list[Tensor]:
        if not self.guard:
            return []
        suspects = self.guard.statistics.suspects()
        return [*suspects, self._news()] if ranks.must_agree() else suspects

    def _news(self) -> Tensor:
        has_news = bool(self.guard and self.guard.has_news)
        return torch.full((), float(has_news), device=self.layout.device)

    def _total(self, scalars: list[Tensor]) -> Tensor:
        device = self.layout.device
        moved = [scalar.to(device, torch.float32) for scalar in scalars]
        return sum(moved[1:], moved[0]) if moved else torch.zeros((), device=device)

    def _of_all_ranks(self, *scalars: Tensor) -> Sequence[Tensor]:
        """Every rank must reach the same decision, or their weights drift apart."""
        if not self._ranks_must_agree:
            return scalars
        together = torch.stack([scalar.to(self.layout.device, torch.float32) for scalar in scalars])
        return ranks.mean(together).unbind()

    @property
    def _ranks_must_agree(self) -> bool:
        return ranks.is_distributed() and self._ranks_may_differ

    @property
    def _ranks_may_differ(self) -> bool:
        """DDP gives them all the same gradients, but not the same loss."""
        return self.guard is not None

    def _accepts(self) -> bool:
        """Whether the step in progress may reach the weights."""
        if self.guard:
            is_shared = not ranks.state.are_uneven  # or a loss and a buffer are one rank's alone
            scale, outcome = (
                self.loss_scale,
                self.outcome(heed_loss=is_shared and self.heeds_loss and not self.holds_scale),
            )
            reading = self._screened
            suspect_buffers = is_shared and reading.suspect_buffers
            return self.guard.accepts(outcome, reading.loss, scale, suspect_buffers)
        # With nothing to decide, there is no need to wait for the device.
        return self.scaler is None or self.outcome(heed_loss=False) is StepOutcome.UPDATE


def scaling(loss: Tensor, backward: Callable[[Tensor], Any]) -> Times:
    return lambda factor: backward(loss if factor == 1 else loss.float() * factor)


def _gradients(leaves: Iterable[Tensor]) -> list[Tensor]:
    return [gradient for gradient in map(_GRADIENT, leaves) if gradient is not None]


def _global_norm(gradients: list[Tensor]) -> Tensor:
    """If some are sharded, all ranks must ask together."""
    if not (units and any(map(is_sharded, gradients))):
        return bulk.total_norm(gradients)
    counts = dict.fromkeys(map(shard_count, gradients))
    squares = [
        count * bulk.total_norm(g for g in gradients if shard_count(g) == count).square()
        for count in counts
    ]
    return ranks.mean(torch.stack(squares).sum()).sqrt()


def _editions(tensors: list[Tensor]) -> object:
    """Other once any of them has been replaced, or written to."""
    return list(map(id, tensors)), sum(map(version_of, tensors))
