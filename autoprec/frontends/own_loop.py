"""`autoprec.apply`: a recipe for a loop that makes each call itself, healed as a script's is."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from autoprec.core.errors import AutoprecError
from autoprec.frontends.script.frameworks import is_redirected
from autoprec.healing.healer import Healer
from autoprec.recipes.recipe import Recipe, RecipeLike, as_recipe
from autoprec.step import ranks
from autoprec.step.applied import Applied, Scheduler, installed_layout
from autoprec.step.guard import Guard
from autoprec.step.layout import Layout
from autoprec.step.own_form import scope
from autoprec.step.precision import Precision
from autoprec.step.updater import Updater
from autoprec.taping.graph import Node, Output, Results, Source
from autoprec.taping.handling import Handling
from autoprec.taping.tape import Tape
from autoprec.tensors.batches import tensors_in
from autoprec.torch_compat import targets
from autoprec.torch_compat.internals import is_transforming
from autoprec.torch_compat.patching import Function, Patches
from autoprec.trials.aside import model_set_aside
from autoprec.trials.replayable import StepKind
from autoprec.trials.taped_step import TapedStep, frozen_weights


def apply(
    recipe: RecipeLike,
    model: nn.Module,
    optimizer: Optimizer,
    *,
    scheduler: Scheduler | None = None,
    accumulate: int = 1,
    guard: bool | Guard | None = None,
) -> Applied:
    """Put a model and its optimizer under a recipe, in place.

    Call it after moving the model to its device and building the optimizer and scheduler, and
    before DistributedDataParallel, `torch.compile` and `load_state_dict`. A recipe with `compile`
    compiles the model itself.

    Args:
        recipe: A `Recipe`, its keys as a mapping, or just a mode's name.
        model: Its weights are cast and its modules wrapped. `state_dict` keys stay the same.
        optimizer: The one optimizer that trains it.
        scheduler: Stepped with each step, even if its update is skipped.
        accumulate: Batches per update.
        guard: Keep faulty steps from the weights, audit the run against fp32, and repair it. A
            `Guard` has its settings. By default it is on, unless there is a process group.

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
    layout = installed_layout(recipe, model, optimizer, scheduler)
    return applied(
        recipe, layout, optimizer, scheduler=scheduler, accumulate=accumulate, guard=guard
    )


def applied(
    recipe: Recipe, layout: Layout, optimizer: Optimizer, *, guard: bool | Guard | None, **rest: Any
) -> Applied:
    """A guard makes all ranks agree at each step, so it would hang one that trains alone."""
    if guard is False or (guard is None and ranks.is_distributed()):
        return Applied(recipe, layout, optimizer, **rest)
    return Healed(recipe, layout, optimizer, guard=guard, **rest)


class Healed(Applied):
    """Implements the healer's `Loop`. A pass is taped from its block to its `backward`."""

    is_tested = True

    def __init__(self, *args: Any, guard: bool | Guard | None, **kwargs: Any) -> None:
        super().__init__(*args, guard=guard or True, **kwargs)
        assert self.guard
        self.guard.spaces_out = guard is None
        self.healer = Healer(self)
        self._is_training = self._has_fallen_back = False
        self._others = weakref.WeakSet[nn.Module]()
        """Modules that the loss calls beside the model, such as a teacher."""

    @property
    def precision(self) -> Precision:
        return self

    @contextmanager
    def autocast(self) -> Iterator[None]:
        if not (self._in_a_block or torch.is_grad_enabled()):  # no `backward` has come
            self.healer.stop_recording()
        with super().autocast():
            yield

    @contextmanager
    def training(self) -> Iterator[None]:
        context = self.layout.left_alone() if self._has_fallen_back else super().training()
        self.healer.stop_recording()
        try:
            with context, Patches() as patches:
                patches.set_attribute(self, "_is_training", True)
                if torch.is_grad_enabled():
                    self.healer.start_recording()
                yield
        except BaseException:
            self.healer.stop_recording()
            raise
        if self.healer.recording:
            self.healer.recording.follow_only_the_loss()

    def cast(self, batch: Any) -> Any:
        if self.healer.is_auditing and not scope.left_alone:
            self.healer.note_batch(None, tensors_in(batch))
            if self._is_training:
                self.healer.start_recording()
        if self._has_fallen_back:
            return batch
        if not (self.healer.recording and self.layout.mode.half_weights):
            return super().cast(batch)
        tape = self.healer.recording.tape
        with tape.paused():
            cast = super().cast(batch)
            for whole, half in zip(tensors_in(batch), tensors_in(cast), strict=True):
                if half is not whole:  # an audit in fp32 must start from the unrounded values
                    tape.note_op(Layout.cast, whole, half)
        return cast

    def backpropagate(self, loss: Tensor, backward: Callable[[Tensor], Any]) -> None:
        try:
            self.healer.backward(loss, partial(super().backpropagate, loss, backward))
        finally:
            self.healer.stop_recording()

    def step(self) -> bool:
        if self.passes < self.accumulate:
            return super().step()
        with self.healer.updating(self._optimizers[0]):
            is_updated = super().step()
        self.healer.stop_recording()
        return is_updated

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"keep_fp32": list(self.recipe.keep_fp32)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        present = dict(self.model.named_modules(remove_duplicate=False))
        names = tuple(name for name in state.get("keep_fp32", ()) if name in present)
        healed = self.recipe.with_repairs_of(self.recipe.replace(keep_fp32=names))
        if healed != self.recipe:
            self.switch_to(healed)

    def new_tape(self, patches: Patches) -> Tape:
        tape = Tape({*self.model.parameters()}.__contains__, lambda: True)
        tape.device, tape.handling = self.layout.device, self._handling
        patches.replace(targets.MODULE_CALL, self._taping_calls)
        return tape

    def replayable(self, kind: StepKind, outputs: list[Output], is_loss: bool) -> TapedStep:
        frozen = frozen_weights(self.model)
        return _OwnStep(self, kind, outputs, is_loss, frozen=frozen)

    @contextmanager
    def aside(self) -> Iterator[None]:
        device, modules = self.layout.device, nn.ModuleList([self.model, *self._others])
        with model_set_aside(modules, device), torch.autocast(device.type, enabled=False):
            torch.clear_autocast_cache()
            yield

    def switch_to(self, recipe: Recipe) -> None:
        super().switch_to(recipe)
        self.layout = self.layout.under(recipe)
        self.layout.install()
        updates, self.updater = (
            self.updater.updates,
            Updater(recipe, self.layout, *self._optimizers),
        )
        self.updater.updates = updates
        if self.guard:
            self.guard.follow(recipe, self.layout)

    def fall_back(self) -> None:
        self._has_fallen_back = True
        self.drop_scale()

    def _handling(self) -> Handling:
        is_turned_off = self.layout.autocasts and not torch.is_autocast_enabled(
            self.layout.device.type
        )
        return Handling(left_alone=is_turned_off or not self._is_training)

    def _taping_calls(self, stock: Function) -> Function:
        def __call__(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            run = partial(stock, module, *args, **kwargs)
            recording = None if torch.compiler.is_compiling() else self.healer.recording
            is_ddp = isinstance(module, nn.parallel.DistributedDataParallel)
            if not recording or is_ddp or is_redirected(module) or is_transforming():
                return run()
            if recording.tape.is_on:
                self._others.add(module)
            with Patches() as patches:
                patches.set(targets.MODULE_CALL, stock)  # or compiled code would notice
                return recording.call(module, args, kwargs, self._handling(), run)

        return __call__


@dataclass(eq=False)
class _OwnStep(TapedStep):
    def forward(self, batch: Any, layout: Layout | None = None) -> Tensor:
        cast = (layout or self.precision.layout).cast  # for fp32, what the loop has cast to half
        return super().forward([cast(t) if t.itemsize == 2 else t for t in batch], layout)

    def run(self, node: Node, value_of: Callable[[Source], Tensor], layout: Layout) -> Results:
        if node.function is Layout.cast:
            node = replace(node, function=layout.cast)
        with nullcontext() if node.handling.left_alone else layout.training():
            return super().run(node, value_of, layout)
