"""Putting a script's own loop under a recipe, by hooking the three things that every loop does.

It calls a model, it calls `backward`, and it steps an optimizer. A subclass overrides `call`,
`backward` and `step` to watch them.
"""

import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial, wraps
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn
from torch.nn.modules.module import (
    register_module_module_registration_hook,
    register_module_parameter_registration_hook,
)
from torch.optim import Optimizer
from torch.utils.data import get_worker_info

from autoprec.core.errors import AutoprecError
from autoprec.core.user_code import calling_line
from autoprec.frontends.script import fastai_optimizer
from autoprec.frontends.script.compared_calls import Calls
from autoprec.frontends.script.discovery import is_wrapper, unwrapped
from autoprec.frontends.script.frameworks import (
    Frameworks,
    accept_any_layout_in_safetensors,
    is_redirected,
    let_accelerate_shard_on_cpus,
)
from autoprec.frontends.script.leaked_halves import LeakedHalves
from autoprec.frontends.script.model_calls import ScriptLayout
from autoprec.frontends.script.models import Models
from autoprec.frontends.script.optimizer_steps import after_the_closure, is_idle
from autoprec.frontends.script.own_precision import OwnPrecision
from autoprec.frontends.script.reduction import Reduction
from autoprec.frontends.script.refusals import DATA_PARALLEL, STEP_IN_BACKWARD, require_no_capture
from autoprec.frontends.script.script_step import ScriptPrecision
from autoprec.frontends.script.sharding import Sharding
from autoprec.frontends.script.uneven_ranks import LoneWork, allow_uneven_ranks
from autoprec.frontends.script.weight_reads import WeightReads
from autoprec.recipes.calls import Call
from autoprec.recipes.recipe import Recipe
from autoprec.step.forwards import reduce_without_wrappers
from autoprec.step.guard import Guard
from autoprec.step.own_form import scope
from autoprec.step.precision import scaling
from autoprec.step.updater import Updater, needs_closure
from autoprec.taping.graph import as_one_loss
from autoprec.taping.handling import Handling
from autoprec.torch_compat import targets
from autoprec.torch_compat.compiler import module_call, never_compiled
from autoprec.torch_compat.fsdp import View, units
from autoprec.torch_compat.grad_scaler import disarm_grad_scalers
from autoprec.torch_compat.internals import is_bare
from autoprec.torch_compat.patching import Function, Patches

Backward = Callable[[Tensor], None]


class _Nesting(threading.local):
    def __init__(self) -> None:
        self.in_a_model = False  # Dynamo in torch 2.9 would read a class's default in its place


class _Refusing(NamedTuple):
    refuse: Callable[[AutoprecError], NoReturn]

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, AutoprecError):
            self.refuse(error)


class Hooks:
    emulated = False
    is_for_a_gpu = False
    """Though it may be tried out on a CPU."""

    strict = False
    """TF32 off everywhere, as for a reference."""

    reduces_all = False
    """In fp32, to find out which calls feed a loss."""

    def __init__(
        self,
        recipe: Recipe,
        guard: bool | Guard = False,
        *,
        compared: Iterable[Call] | None,
        trial_steps: int,
    ) -> None:
        self.models = Models()
        self.calls = Calls(self.models, compared, trial_steps)
        self.precision = ScriptPrecision(recipe, self.models, guard)
        self.weight_reads = WeightReads(self.models.parameters)
        self.own, self.leaks = OwnPrecision(), LeakedHalves()
        self.sharding = Sharding(self.refuse)
        self.reduction = Reduction(self.precision, self.calls, self.own, self.sharding, self.strict)
        self._lone_work = LoneWork(self.precision)
        self.patches = Patches()
        self.replaying = False
        """The calls are autoprec's and not the script's."""
        self.borrowed: ScriptLayout | None = None
        """In a replay, the layout to use in place of the recipe's."""
        self.replayed = Handling()
        """In a replay, what was done with the call when the script made it."""
        self.stock_call: Function = nn.Module.__call__
        self._nesting = _Nesting()
        self._outermost = weakref.WeakKeyDictionary[nn.Module, Handling]()
        self._left_alone = weakref.WeakSet[nn.Module]()
        self._first_weights = weakref.WeakKeyDictionary[nn.Module, Tensor]()
        self._refusing = _Refusing(self.refuse)
        self._in_backward = False
        self._recomputation: ExitStack | None = None
        self.is_stepping = False

    def install(self) -> None:
        patches = self.patches
        patches.set(targets.MODULE_CALL, self._hooked_call())
        patches.set(targets.MODULE_PICKLING, reduce_without_wrappers)
        patches.wrap(targets.BACKWARD, self._hooked_backward)
        patches.wrap(targets.GRAD, self._hooked_grad)
        patches.wrap(targets.ADD_PARAM_GROUP, self._hooked_group)
        patches.wrap(targets.DDP, self._hooked_ddp)
        patches.replace(
            targets.STEP_DECORATOR,
            lambda decorate: staticmethod(lambda step: self._hooked_step(decorate(step))),
        )
        patches.enter_context(register_module_module_registration_hook(self._note_part))
        patches.enter_context(register_module_parameter_registration_hook(self._note_part))
        self.own.autocast.install(patches, self._is_in_a_model, lambda: self._layout.device.type)
        disarm_grad_scalers(patches, lambda: self.precision.scaler)
        allow_uneven_ranks(patches, self.precision)
        self.sharding.install(patches, self.before_sharding)
        fastai_optimizer.install(patches)
        if self.precision.recipe.channels_last:
            accept_any_layout_in_safetensors(patches)
        Frameworks(self.own.note_framework, self.refuse, emulated=self.emulated).install(patches)
        if self.emulated or self.is_for_a_gpu:
            let_accelerate_shard_on_cpus(patches)

    def watch_weight_reads(self) -> None:
        """After any other torch function mode has been entered, since this must be the first."""
        recipe = self.precision.recipe
        if recipe.precision.half_optimizer or recipe.channels_last:
            self.weight_reads.install(self.patches)

    def call(self, module: nn.Module, args: Any, kwargs: Any, how: Handling) -> Any:
        """The outermost call of a module with weights."""
        if how.call is None or how.call.gradients:
            self._outermost[module] = how
            if how.left_alone:
                self._left_alone.add(module)
        if self.precision.scaler and not (self.replaying or self._in_backward):
            self.precision.strays.note_arguments((*args, *kwargs.values()))
        self._nesting.in_a_model = True
        try:
            return self._layout.call(self.stock_call, module, args, kwargs, how)
        finally:
            self._nesting.in_a_model = False

    def backward(self, loss: Tensor, backward: Backward) -> None:
        if self.models.has_optimizer:
            site = self.precision.scaler and calling_line()
            self.precision.backward_from(site, loss, scaling(loss, backward))
        else:  # nothing could skip an update, so nothing has been reduced
            backward(loss)

    def step(self, optimizer: Optimizer, update: Callable[[], Any]) -> None:
        with self.precision.stepping(optimizer):
            self.precision.conclude(update)

    def step_with_closure(self, optimizer: Optimizer, update: Callable[[], Any]) -> Any:
        """For an optimizer such as LBFGS, which computes the loss many times in one step."""
        with self.hook():
            Updater.check(Recipe(), optimizer)

    def step_in_backward(self, optimizer: Optimizer, update: Callable[[], Any]) -> Any:
        raise AutoprecError(f"{STEP_IN_BACKWARD}, before the gradients can be checked")

    def adopt(self, module: nn.Module | None) -> None:
        """Put this module's model under the recipe, if it is new."""
        weight = None if module is None else self._first_weight(module)
        has_moved = weight is not None and weight.device.type != self.precision.layout.device.type
        if self.models.adopt(module) or (has_moved and self._have_models_moved()):
            self.install_recipe()

    def replicate(self, module: nn.Module) -> None:
        self.models.replicate(module)
        self.install_recipe()

    def before_sharding(self, *, is_first: bool) -> bool:
        """Before each of FSDP's groups. Whether its 16-bit weights are to be stored in fp32."""
        self.sharding.require_support(self.precision.recipe)
        self.own.note_dtype(self.sharding.own_dtype)
        self.models.note_sharding()
        return True

    def install_recipe(self) -> None:
        self._first_weights.clear()
        self.own.note_weights(self.models)
        for model in self.models.trained:
            self.own.note_base(model)
        self.own.replace_tf32(self.precision.recipe.precision, strict=self.strict)
        self.precision.install()
        self.weight_reads.weights_have_moved()

    def refuse(self, error: AutoprecError) -> NoReturn:
        """At once, since the script might catch an exception and train on."""
        sys.stdout.flush()
        print(f"autoprec: error: {error}", file=sys.stderr, flush=True)
        os._exit(2)

    def hook(self) -> AbstractContextManager[None]:
        """Around autoprec's own work within one of the script's calls."""
        is_watching = self.weight_reads.is_on or self.leaks.is_on or self.sharding.is_used
        return self._with_reads_paused() if is_watching else self._refusing

    @contextmanager
    def own_work(self) -> Iterator[None]:
        with self.leaks.paused(), self.weight_reads.paused(), units.showing(View.SHARDS):
            yield

    def is_outermost(self, module: nn.Module) -> bool:
        if self._in_backward:  # activation checkpointing is making a call again
            if not self._recomputation:
                self._recomputation = ExitStack()
                self._recomputation.enter_context(self._weights_as_in_forward())
            return module in self._outermost
        if isinstance(module, nn.DataParallel) and len(module.device_ids) > 1:
            self.refuse(AutoprecError(DATA_PARALLEL))
        if is_bare(module) or is_redirected(module) or is_wrapper(module) or get_worker_info():
            return False
        return self._first_weight(module) is not None

    def outermost_call(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        if self._in_backward:
            return Hooks.call(self, module, args, kwargs, self._outermost.get(module, Handling()))
        if self.replaying:
            return Hooks.call(self, module, args, kwargs, self.replayed)
        with self.hook():
            if torch.cuda.is_initialized() and torch.is_grad_enabled():
                require_no_capture()
            self.adopt(inner := unwrapped(module))
            arguments = [*args, *kwargs.values()]
            how = self.reduction.handling_of(module, arguments, of_all=self.reduces_all)
            if not (how.left_alone or self.models.is_reduced(inner)):
                self.reduce(inner)
                if self.calls.are_left_alone:
                    how = self.reduction.as_written(module, how.call)
            if how.left_alone:
                self.leaks.before_other_call(self.models)
            returned = self.call(module, args, kwargs, how)
            if how.call and not (self.reduces_all or self.own.autocast.protects):
                self.calls.watch(how.call, returned)
        if not how.left_alone and self.may_leak:
            self.leaks.after_reduced_call(self.models)
        return returned

    def reduce(self, module: nn.Module) -> None:
        """With the others on the list, if this is the first, so that all start out alike."""
        before, listed = self.models.reduced_weights(), self.calls.modules
        if self.reduces_all:
            self.models.reduced.update(self.models.children())
        elif not self.models.reduced:
            self.models.reduced.update(m for n, m in self.models.named_modules() if n in listed)
        self.models.reduced.update(self.models.lasting_parts(module))
        self.leaks.note_model(self.models)
        if self.models.reduced_weights() != before:
            self.install_recipe()

    @property
    def _layout(self) -> ScriptLayout:
        return self.borrowed or self.precision.layout

    @property
    def may_leak(self) -> bool:
        layout = self.precision.layout
        return layout.computes_in_half and not (self.own.has_half or layout.has_half_base)

    @property
    def is_between_calls(self) -> bool:
        """The script itself is running, and has changed no model or optimizer of late."""
        is_inside = self._nesting.in_a_model or self._in_backward or self.is_stepping
        return not (is_inside or self.replaying or self.models.are_out_of_date)

    def _first_weight(self, module: nn.Module) -> Tensor | None:
        """Looking for it again on each call would take as long as a small layer does."""
        if (weight := self._first_weights.get(module)) is None:
            weight = next(module.parameters(), None)
            if type(weight) is nn.Parameter and not self.replaying:
                self._first_weights[module] = weight
        return weight

    @contextmanager
    def _weights_as_in_forward(self) -> Iterator[None]:
        """For checkpointed layers inside a model, which are called again without it."""
        with ExitStack() as stack:
            for module, how in self._outermost.items():
                stack.enter_context(self._layout.weights_for(module, how))
            # With calls of both kinds, the recipe's wrappers stay at work for the reduced ones.
            scope.left_alone = all(how.left_alone for how in self._outermost.values())
            stack.callback(setattr, scope, "left_alone", False)
            yield

    def _note_part(self, owner: nn.Module, name: str, part: nn.Module | Tensor | None) -> None:
        """A script may give a model a new head, or a new weight, at any step."""
        if torch.compiler.is_compiling() or self.replaying or not self.models.may_hold(owner):
            return
        self.precision.strays.look_again()
        if isinstance(part, nn.Module) and not self._is_in_a_model():
            self.models.are_out_of_date |= self.models.is_new(part)

    def _widen_idle_weights(self, optimizer: Optimizer) -> None:
        if self.models.note_gradients(optimizer) and self.precision.recipe.precision.half_weights:
            self.install_recipe()

    def after_update(self) -> None:
        self.calls.updates += 1
        self.weight_reads.weights_have_moved()
        while self._left_alone:
            if (how := self._outermost.get(module := self._left_alone.pop())) and how.left_alone:
                del self._outermost[module]

    def _have_models_moved(self) -> bool:
        return next(self.models.parameters()).device.type != self.precision.layout.device.type

    def _is_in_a_model(self) -> bool:
        return self._nesting.in_a_model or self._in_backward or get_worker_info() is not None

    def _hooked_call(self) -> Function:
        stock, nesting = self.stock_call, self._nesting

        def from_the_script(module: nn.Module, args: Any, kwargs: Any) -> Any:
            if self.is_outermost(module):
                return self.outermost_call(module, args, kwargs)
            return stock(module, *args, **kwargs)

        self.from_the_script = from_the_script

        return module_call(stock, nesting, self)

    @contextmanager
    def _with_reads_paused(self) -> Iterator[None]:
        with self._refusing, self.own_work():
            yield

    def differentiate(self, stock: Function, /, *args: Any, **kwargs: Any) -> Any:
        self._in_backward = True
        try:
            if (context := self._layout.differentiating()) is None:
                return stock(*args, **kwargs)
            with context:
                return stock(*args, **kwargs)
        finally:
            recomputation, self._recomputation, self._in_backward = self._recomputation, None, False
            if recomputation:
                recomputation.close()

    def _hooked_grad(self, stock: Function) -> Function:
        """As for a gradient penalty. Checkpointed layers are called again in it too."""

        @never_compiled
        def grad(*args: Any, **kwargs: Any) -> Any:
            if self._is_in_a_model():
                return stock(*args, **kwargs)
            return self.differentiate(stock, *args, **kwargs)

        return grad

    def _hooked_backward(self, stock: Function) -> Function:
        @never_compiled
        def backward(tensors: Any, grad_tensors: Any = None, *args: Any, **kwargs: Any) -> None:
            if self._is_in_a_model():
                stock(tensors, grad_tensors, *args, **kwargs)
                return

            def run(loss: Any, weights: Any = None) -> None:
                self.differentiate(stock, loss, weights, *args, **kwargs)

            if self.replaying or (loss := as_one_loss(tensors, grad_tensors)) is None:
                run(tensors, grad_tensors)
                return
            with self.hook():
                if self.models.are_out_of_date:
                    self.adopt(None)
                with self._lone_work.backward(loss):
                    self.backward(loss, run)

        return backward

    def _hooked_step(self, stock: Function) -> Function:
        @wraps(stock)
        @never_compiled
        def step(optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> Any:
            if self.is_stepping or self.replaying:  # one optimizer may wrap another
                return stock(optimizer, *args, **kwargs)
            if self._in_backward:
                with self._refusing:
                    return self.step_in_backward(
                        optimizer, partial(stock, optimizer, *args, **kwargs)
                    )
            if (args or kwargs) and needs_closure(optimizer):
                return self.step_with_closure(optimizer, partial(stock, optimizer, *args, **kwargs))
            result, args, kwargs = after_the_closure(args, kwargs)

            def update() -> None:
                nonlocal result
                result = stock(optimizer, *args, **kwargs)

            self.is_stepping = True
            try:
                if is_idle(optimizer, has_passes=bool(self.precision.passes)):
                    update()
                    return result
                with self.hook():
                    if self.models.are_out_of_date:
                        self.adopt(None)
                    if not self.models.has_stepped(optimizer):
                        self._widen_idle_weights(optimizer)
                    with self._lone_work.step(optimizer):
                        self.step(optimizer, update)
                self.after_update()
            finally:
                self.is_stepping = False
            return result

        return step

    def _hooked_group(self, stock: Function) -> Function:
        def add_param_group(optimizer: Optimizer, group: dict[str, Any]) -> None:
            stock(optimizer, group)
            if not self.replaying:
                self.models.add_optimizer(optimizer)

        return add_param_group

    def _hooked_ddp(self, stock: Function) -> Function:
        def __init__(wrapper: Any, module: nn.Module, *args: Any, **kwargs: Any) -> None:
            with self.hook():
                self.adopt(unwrapped(module))
                self.replicate(module)
            with self.weight_reads.paused():
                stock(wrapper, module, *args, **kwargs)

        return __init__
