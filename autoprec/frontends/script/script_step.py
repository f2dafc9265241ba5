"""The training step under a recipe, where a script makes each of its calls."""

import math
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from autoprec.frontends.script.discovery import kind_of
from autoprec.frontends.script.model_calls import ScriptLayout
from autoprec.frontends.script.models import Models
from autoprec.frontends.script.sharded_layout import layout_for
from autoprec.frontends.script.strays import Strays
from autoprec.recipes.recipe import Recipe
from autoprec.step import ranks
from autoprec.step.gradient_hooks import follow_hooks, retained
from autoprec.step.guard import Guard
from autoprec.step.own_form import open_swaps
from autoprec.step.precision import Precision, Times
from autoprec.step.statistics import Statistics
from autoprec.step.updater import Updater
from autoprec.tensors.ops import read_later
from autoprec.torch_compat import bulk
from autoprec.torch_compat.dtensors import local
from autoprec.torch_compat.fsdp import units
from autoprec.torch_compat.internals import sparse_values

# Moves no weight. Zero would make 0/0 where the script divides a gradient by its norm.
_NEGLIGIBLE = 1e-15


class ScriptPrecision(Precision):
    """A script's models come and go, and it steps its optimizers one by one.

    In replays it is an ordinary `Precision`, which steps them all as one.
    """

    layout: ScriptLayout

    def __init__(self, recipe: Recipe, models: Models, guard: bool | Guard = False) -> None:
        self.models = models
        self._kept: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._kept_by_kind: dict[object, set[str]] = {}
        super().__init__(recipe, self._layout_for(recipe), guard=guard)
        self._updaters: weakref.WeakKeyDictionary[Optimizer, Updater] = weakref.WeakKeyDictionary()
        self._updates: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()
        self.strays = Strays()
        self._last_losses: list[Tensor] = []
        self._must_wait = False
        """For the device, as the last step had to."""
        self._stepping = self._has_stepped = self._last_overflowed = self._must_forget = False

    def give_up(self) -> None:
        """Go on in plain fp32, with no guard."""
        self.recipe, self.scaler, self.guard = Recipe(), None, None
        self._kept.clear()
        self._kept_by_kind.clear()
        self.install()

    def install(self) -> None:
        """Put the models that are known so far under the recipe."""
        with torch.inference_mode(False):  # a model may first be called to validate
            self.layout = self._layout_for(self.recipe)
            self.layout.install()
            self.updater = Updater(self.recipe, self.layout, *self.models.optimizers_in_use)
        self._updaters.clear()
        self._weights, self._leaves = list(self.models.parameters()), (None, [])
        if self.scaler:
            follow_hooks(self._weights)

    def forget_dropped_models(self) -> None:
        """The garbage collector may call it at any moment, so it changes nothing in place."""
        self._must_forget = (
            bool(open_swaps) or threading.current_thread() is not threading.main_thread()
        )
        if self._must_forget:  # after the step, then
            return
        self._weights, self._leaves = list(self.models.parameters()), (None, [])
        self.layout.keep_only(set(self.models.modules()), {*self._weights, *self.models.buffers()})
        if self.guard:
            self.guard.statistics = Statistics(self.models)

    def conclude(self, step: Callable[[], Any] | None = None) -> bool:
        """Where the optimizer can skip on the device, the guard hears of a step one step later."""
        if not (guard := self.guard):
            return super().conclude(step)
        guard.catch_up()
        is_plain = self.heeds_loss and not (self.scaler or self.holds_scale)
        can_wait = is_plain and self._losses and not ranks.state.are_uneven
        can_skip = self.updater.may_skip_on_device and guard.statistics.are_constant
        self._must_wait = not can_skip and self.updater.updates > 0  # a first step always does
        if not (can_wait and can_skip):
            return super().conclude(step)
        with torch.no_grad():
            losses = self._losses
            loss = losses[0] if len(losses) == 1 else self._total(losses) / len(losses)
            flags = bulk.non_finite([*self.updater.gradients(), loss - loss])
            is_faulty, news = self._total(flags), [self._news()] if ranks.must_agree() else []
            if len(flags) > 1 or news:
                is_faulty, loss, *news = self._of_all_ranks(is_faulty, loss, *news)
                is_faulty = (is_faulty != 0).float()
        guard.hear_later(read_later([is_faulty, loss, *news]))
        self.update(step, unless=is_faulty)
        return True

    def loss_of_a_clean_step(self) -> float | None:
        """None unless the step in progress, of the only optimizer, plainly needs no decision."""
        if not self._losses or self.holds_scale or not (self.scaler or self._must_wait):
            return None
        loss, norm, suspect_buffers, _ = self.screen()
        return None if norm or suspect_buffers or not math.isfinite(loss) else loss

    def update_cleanly(self, optimizer: Optimizer, step: Callable[[], Any]) -> Any:
        """What `stepping` and `conclude` come to for such a step."""
        assert self.guard
        if self.scaler:
            self.scaler.record(overflowed=False)
        self.guard.note_clean_step()
        together, self.updater = self.updater, self._updaters[optimizer]
        try:
            return self.update(step)
        finally:
            self._end_stepping(optimizer, together)

    def backward_from(self, site: object, loss: Tensor, times: Times) -> None:
        """`site` is the script's line.

        The script may use the gradients before any step, as SAM does. So those that overflow are
        blanked at once, and the step is skipped later.
        """
        if self._losses:
            self._forget_a_dropped_pass()
        if not self.scaler:
            self._backpropagate(loss, times, ())
            return
        unpaid, self._has_stepped = [] if self._has_stepped else self._overflows, False
        strays = self.strays.of(loss, site, self._weights)
        self._backpropagate(loss, times, strays)
        glance = self._glance_at(self._overflows)
        self._last_overflowed = not math.isfinite(glance.gradient_norm)
        if not self._last_overflowed:
            self._overflows, self._glance = unpaid, None if unpaid else glance
            return
        if ranks.state.are_uneven:  # only an inf that DDP passes on can tell the others
            return
        for leaf in (*self._all_leaves(), *strays, *retained()):
            if leaf.grad is not None:
                _blank(leaf.grad)
        # No step may ever come, if the script updates these weights in a way of its own.
        if unpaid and not ranks.is_distributed() and loss.isfinite():
            self.scaler.record(overflowed=True)

    def overflowed(self) -> bool:
        """Whether the last backward pass did so on any rank."""
        own = torch.tensor(float(self._last_overflowed), device=self.layout.device)
        return bool(ranks.mean(own))

    @contextmanager
    def stepping(self, optimizer: Optimizer) -> Iterator[None]:
        """In this block, the step in progress is this one optimizer's."""
        if optimizer not in self._updaters:
            Updater.check(Recipe(), optimizer)
            self.models.note_step(optimizer)
            self.updater = Updater(self.recipe, self.layout, *self.models.optimizers_in_use)
            self._updaters[optimizer] = updater = Updater(self.recipe, self.layout, optimizer)
            updater.updates = self._updates.get(optimizer) or _updates_so_far(optimizer)
            if self.guard:
                self.guard.step = max(self.guard.step, updater.updates + 1)
        self._last_losses = self._losses[:] or self._last_losses  # two may share a backward pass
        together, self.updater = self.updater, self._updaters[optimizer]
        self._losses[:], self._stepping = self._last_losses, True
        try:
            yield
        finally:
            self._end_stepping(optimizer, together)

    def clear(self) -> None:
        """Another optimizer may share the backward pass, and must skip its update too."""
        overflows = self._overflows if self._stepping else []
        super().clear()
        self._overflows = overflows

    def _end_stepping(self, optimizer: Optimizer, together: Updater) -> None:
        self._updates[optimizer] = self.updater.updates
        self.updater, self._stepping, self._has_stepped = together, False, True
        self._forget_readings()
        if self._must_forget:
            self.forget_dropped_models()

    @property
    def _ranks_may_differ(self) -> bool:
        """Some of a script's models may be outside DDP."""
        return True

    def _layout_for(self, recipe: Recipe) -> ScriptLayout:
        """With only those of the recipe's modules that are here so far."""
        recipe = recipe.replace(keep_fp32=self._fp32_modules(recipe))
        if fp8 := recipe.fp8:
            recipe = recipe.replace(fp8=fp8.replace(skip=self.models.modules_named(fp8.skip)))
        return layout_for(recipe, self.models)

    def _fp32_modules(self, recipe: Recipe) -> tuple[str, ...]:
        """Names shift as models come and go, so a later model goes by the earlier of its kind."""
        named = self.models.modules_named(recipe.keep_fp32)
        modules = dict(self.models.named_modules(remove_duplicate=False))
        self._kept.update(modules[name] for name in named)
        for model in self.models.children():
            inside = (path for path, module in model.named_modules() if module in self._kept)
            self._kept_by_kind.setdefault(kind_of(model), set()).update(inside)
        for late in self.models.late_modules():
            if paths := self._kept_by_kind.get(kind_of(late)):
                self._kept.update(module for path, module in late.named_modules() if path in paths)
        return tuple(name for name, module in modules.items() if module in self._kept)

    def _forget_a_dropped_pass(self) -> None:
        """A script may throw away a NaN loss's gradients. The next batch is not to blame."""
        gradients = self.updater.gradients()
        # Asking waits for the device. FSDP may be keeping the gradients to itself.
        is_suspect = self._last_overflowed or not (gradients or units)
        if is_suspect and not (self.is_loss_finite() or any(local(g).any() for g in gradients)):
            self._losses.clear()
            self._overflows = []


def _blank(gradient: Tensor) -> None:
    values = sparse_values(gradient) if gradient.is_sparse else local(gradient).detach()
    if not values.isfinite().all():
        values.fill_(_NEGLIGIBLE)


def _updates_so_far(optimizer: Optimizer) -> int:
    """So that a resumed run does not warm up again."""
    states = (state for state in optimizer.state.values() if isinstance(state, dict))
    return int(next((state["step"] for state in states if "step" in state), 0))
