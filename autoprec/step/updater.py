"""The optimizer's half of a recipe: master weights, eps, amsgrad, the learning rate and fusing."""

import inspect
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from autoprec.core.errors import AutoprecError
from autoprec.recipes.recipe import KNOBS, Recipe
from autoprec.step import ranks
from autoprec.step.channels_last import (
    convolution_weights,
    is_channels_last,
    save_in_own_layout,
)
from autoprec.step.fused import has_faulty_kernel, prepare_for_fusing
from autoprec.step.layout import Layout
from autoprec.step.small_updates import step_in_fp32
from autoprec.torch_compat import bulk

Group = dict[str, Any]

# Outlives an Updater, so that a second `apply` can tell whose masters an optimizer holds.
_WEIGHTS_OF_MASTERS = weakref.WeakKeyDictionary[Optimizer, dict[Tensor, Tensor]]()


def missing_knobs(*optimizers: Optimizer) -> list[str]:
    """The knobs that none of these optimizers has."""
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    return [name for name, knob in KNOBS.items() if not any(map(knob.fits_group, groups))]


def idle_knobs(model: nn.Module, *optimizers: Optimizer) -> list[str]:
    """Those, and the switches that have nothing left to change."""
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    idle = {
        "fused_optimizer": all(group.get("fused", True) for group in groups),
        "channels_last": all(map(is_channels_last, convolution_weights(model))),
    }
    return [*missing_knobs(*optimizers), *filter(idle.get, idle)]


def needs_closure(optimizer: Optimizer) -> bool:
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    return closure is not None and closure.default is inspect.Parameter.empty


def innermost(optimizer: Optimizer) -> Optimizer:
    """The one that keeps the state, behind wrappers such as Lookahead or Accelerate's."""
    held = (value for value in vars(optimizer).values() if isinstance(value, Optimizer))
    inner = next((each for each in held if each.param_groups is optimizer.param_groups), None)
    return optimizer if inner is None or inner is optimizer else innermost(inner)


class Updater:
    """Steps an optimizer, or several as one, under a recipe.

    The recipe's settings are in the parameter groups only while the optimizer steps. So a
    scheduler never sees them, and a checkpoint cannot bring them back to be applied twice.
    """

    def __init__(self, recipe: Recipe, layout: Layout, *optimizers: Optimizer) -> None:
        self.recipe = recipe
        self.optimizers = optimizers
        self.updates = 0
        self._storage_dtype = layout.storage_dtype
        self._weights_of_masters: dict[Tensor, Tensor] = {}
        self._masters_of_weights: dict[Tensor, Tensor] = {}
        self._masters_settled = False
        earlier = {
            master: weight
            for optimizer in optimizers
            for master, weight in _WEIGHTS_OF_MASTERS.pop(optimizer, {}).items()
        }
        self._replace_parameters(earlier)
        if recipe.precision.master_weights:
            layout.originals.update({weight: master.data for master, weight in earlier.items()})
            self._switch_to_master_weights(layout)
        for parameter in self.parameters:
            state = self.state_of(parameter)
            for key, value in state.items():
                if key != "step" and isinstance(value, Tensor) and value.is_floating_point():
                    state[key] = value.to(parameter.dtype)
        for optimizer in optimizers if recipe.channels_last else ():
            save_in_own_layout(innermost(optimizer), self._weights_of_masters)

    @staticmethod
    def check(recipe: Recipe, optimizer: Optimizer) -> None:
        """Refuse a recipe that this optimizer would silently ignore."""
        name = type(optimizer).__name__
        if not (hasattr(optimizer, "step") and hasattr(optimizer, "param_groups")):
            raise AutoprecError(f"the optimizer must be one from torch.optim, not {name}")
        if needs_closure(optimizer):
            raise AutoprecError(
                f"{name} re-evaluates the loss in a closure, which is not supported"
            )
        if ignored := set(missing_knobs(optimizer)) & set(recipe.differences(Recipe())):
            raise AutoprecError(f"the recipe sets {min(ignored)}, but {name} has no such setting")

    @property
    def groups(self) -> list[Group]:
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]

    @property
    def parameters(self) -> list[Tensor]:
        return [p for group in self.groups for p in group["params"]]

    @property
    def weights(self) -> list[Tensor]:
        """The parameters as the model has them, and not their masters."""
        return [self._weights_of_masters.get(p, p) for p in self.parameters]

    def state_of(self, parameter: Tensor) -> dict[str, Any]:
        states = (optimizer.state.get(parameter) for optimizer in self.optimizers)
        return next(filter(None, states), {})

    def updated(self, weight: Tensor) -> Tensor:
        """What the optimizer steps in this weight's place: its fp32 master, or itself."""
        return self._masters_of_weights.get(weight, weight)

    def gradients(self) -> list[Tensor]:
        """The gradients that the optimizer will use."""
        self.widen_gradients()
        gradients = []
        for parameter in self.parameters:
            if parameter.grad is not None:
                if parameter.grad.is_sparse:  # repeated rows must be summed before taking a norm
                    parameter.grad = parameter.grad.coalesce()
                gradients.append(parameter.grad)
        return gradients

    def widen_gradients(self) -> None:
        """Each half weight shares an fp32 gradient with its master, so either can be clipped."""
        for master, weight in self._weights_of_masters.items():
            if (half := weight.grad) is None:  # the caller may have dropped it
                master.grad = None
            elif half.dtype == weight.dtype:
                # A new tensor, since DDP may own the old one. `data` takes any dtype.
                shared = weight.grad = half.detach()
                shared.data = half.float().coalesce() if half.is_sparse else half.float()
                master.grad = shared

    def narrow_gradients(self) -> None:
        """Before another backward pass adds to them."""
        for master, weight in self._weights_of_masters.items():
            if weight.grad is not None and weight.grad.dtype != weight.dtype:
                weight.grad = None if master.grad is None else weight.grad.to(weight.dtype)
            master.grad = None

    def step(self, call: Callable[[], Any] | None = None) -> None:
        """`call` stands for the optimizer's `step`, where a script has given that arguments."""
        if self.recipe.precision.master_weights:
            self._check_masters()
        for optimizer in self.optimizers:
            with self._recipe_settings(optimizer):
                if method := self.recipe.small_updates:
                    step_in_fp32(
                        optimizer,
                        call or optimizer.step,
                        compensated=method == "compensated",
                        seed=self.updates,
                    )
                else:
                    (call or optimizer.step)()
        self.updates += 1
        bulk.copy_(list(self._weights_of_masters.values()), list(self._weights_of_masters))

    def zero_grad(self) -> None:
        for tensor in (*self.parameters, *self._weights_of_masters.values()):
            tensor.grad = None

    def state_dict(self) -> dict[str, Any]:
        return {"updates": self.updates, "masters": [m.detach() for m in self._weights_of_masters]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.updates = state["updates"]
        bulk.copy_(list(self._weights_of_masters), state["masters"])
        self._masters_settled = True

    def _switch_to_master_weights(self, layout: Layout) -> None:
        for weight in dict.fromkeys(self.parameters):
            if weight.dtype == self._storage_dtype and weight.requires_grad:
                exact = layout.originals.get(weight, weight.data)
                master = nn.Parameter(exact.to(weight.device, torch.float32))
                self._weights_of_masters[master] = weight
                self._masters_of_weights[weight] = master
        self._replace_parameters(self._masters_of_weights)
        _WEIGHTS_OF_MASTERS.update(dict.fromkeys(self.optimizers, self._weights_of_masters))
        layout.originals.clear()
        self._follow_loaded_weights()
        layout.model.register_load_state_dict_post_hook(_LoadHook(self))

    def _replace_parameters(self, successors: dict[Tensor, Tensor]) -> None:
        for group in self.groups if successors else ():
            group["params"][:] = [successors.get(p, p) for p in group["params"]]
        for optimizer in self.optimizers:
            for old in filter(optimizer.state.__contains__, successors):
                optimizer.state[successors[old]] = optimizer.state.pop(old)

    def _check_masters(self) -> None:
        if any(p.grad is not None and p.dtype == self._storage_dtype for p in self.parameters):
            raise AutoprecError(
                "a weight was unfrozen or added after the fp16-master recipe was applied, so it "
                "has no fp32 copy; apply the recipe again after unfreezing"
            )
        if self._masters_settled:
            return
        self._masters_settled = True
        if ranks.is_distributed():
            # DDP has since broadcast rank 0's weights, but not the bits that rounding dropped.
            bulk.copy_(list(self._weights_of_masters), list(self._weights_of_masters.values()))
        else:
            self._follow_loaded_weights()

    @torch.no_grad()
    def _follow_loaded_weights(self) -> None:
        """A master that no longer rounds to its weight is stale."""
        for master, weight in self._weights_of_masters.items():
            loaded = weight.to(master.device)  # Lightning moves the model to the CPU after a fit
            master.copy_(torch.where(master.to(loaded.dtype) == loaded, master, loaded))

    @contextmanager
    def _recipe_settings(self, optimizer: Optimizer) -> Iterator[None]:
        recipe, groups = self.recipe, optimizer.param_groups
        warmed = min(1.0, (self.updates + 1) / max(1, recipe.warmup_steps))
        own: list[tuple[Group, Group]] = []
        fp32_remainders: list[Group] = []

        def override(group: Group, **settings: Any) -> None:
            own.append((group, {key: group[key] for key in settings}))
            group.update(settings)

        for group in groups:
            if recipe.lr_scale * warmed != 1 and group.get("lr") is not None:
                override(group, lr=group["lr"] * recipe.lr_scale * warmed)
            if recipe.amsgrad and "amsgrad" in group:
                override(group, amsgrad=True)
                self._start_amsgrad_state(group)
            if recipe.eps is not None and isinstance(group.get("eps"), int | float):
                half = [p for p in group["params"] if self._is_stored_in_half(p)]
                if not recipe.precision.half_weights or len(half) == len(group["params"]):
                    override(group, eps=recipe.eps)
                elif half:
                    rest = [p for p in group["params"] if not self._is_stored_in_half(p)]
                    fp32_remainders.append(group | {"params": rest})
                    override(group, eps=recipe.eps, params=half)
        for group in (*groups, *fp32_remainders):
            if not (recipe.fused_optimizer or group.get("fused")) or "fused" not in group:
                continue
            if has_faulty_kernel(group):
                override(group, fused=False)
            elif prepare_for_fusing(innermost(optimizer), group):
                override(group, fused=True, **{"foreach": False} if "foreach" in group else {})
        count = len(groups)
        groups += fp32_remainders
        try:
            yield
        finally:
            del groups[count:]
            for group, settings in own:
                group.update(settings)

    def _is_stored_in_half(self, parameter: Tensor) -> bool:
        return parameter in self._weights_of_masters or parameter.element_size() == 2

    def _start_amsgrad_state(self, group: Group) -> None:
        """State that was built without amsgrad lacks its running maximum."""
        for parameter in group["params"]:
            state = self.state_of(parameter)
            if "exp_avg_sq" in state and "max_exp_avg_sq" not in state:
                state["max_exp_avg_sq"] = state["exp_avg_sq"].clone()


class _LoadHook:
    """Tells the updater of loaded weights. A copy of the model (an EMA, a pickle) tells nobody."""

    def __init__(self, updater: Updater | None = None) -> None:
        self._updater = weakref.ref(updater) if updater else None

    def __call__(self, module: nn.Module, incompatible_keys: Any) -> None:
        if self._updater and (updater := self._updater()):
            updater._follow_loaded_weights()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(self), ()
