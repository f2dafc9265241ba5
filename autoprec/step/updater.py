"""The optimizer's half of a recipe: eps, amsgrad, the learning rate and fusing."""

import inspect
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from operator import methodcaller
from typing import Any

from torch import Tensor, nn
from torch.optim import SGD, Adam, AdamW, Optimizer

from autoprec.core.errors import AutoprecError
from autoprec.recipes.recipe import KNOBS, OF_FSDP, Recipe
from autoprec.step.channels_last import (
    convolution_weights,
    is_channels_last,
    save_in_own_layout,
)
from autoprec.step.fused import has_faulty_kernel, prepare_for_fusing
from autoprec.step.layout import Layout
from autoprec.step.small_updates import step_in_fp32
from autoprec.torch_compat import bulk
from autoprec.torch_compat.dtensors import is_sharded
from autoprec.torch_compat.patching import Patches

Group = dict[str, Any]

_TAKE_A_FLAG = (Adam, AdamW, SGD)
_IS_FUSED = methodcaller("get", "fused")


def missing_knobs(*optimizers: Optimizer) -> list[str]:
    """The knobs that none of these optimizers has."""
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    return [name for name, knob in KNOBS.items() if not any(map(knob.fits_group, groups))]


def idle_knobs(model: nn.Module, *optimizers: Optimizer) -> list[str]:
    """Those, and the switches that have nothing left to change."""
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    has_shards = any(map(is_sharded, model.parameters()))
    idle = {
        "fused_optimizer": all(group.get("fused", True) for group in groups),
        "channels_last": has_shards or all(map(is_channels_last, convolution_weights(model))),
        "compile": has_shards,
        **dict.fromkeys(OF_FSDP, not has_shards),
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


def _match_state_to_weights(optimizer: Optimizer) -> None:
    # bitsandbytes keeps its state in dtypes of its own, whatever the weights' are.
    own = {"step", *getattr(optimizer, "non_castable_tensor_keys", ())}
    for weight in (weight for group in optimizer.param_groups for weight in group["params"]):
        state = optimizer.state.get(weight, {})
        for key, value in state.items():
            if key not in own and isinstance(value, Tensor) and value.is_floating_point():
                state[key] = value.to(weight.dtype)


def _step_unless(flag: Tensor, optimizer: Optimizer, step: Callable[[], Any]) -> None:
    if all(group.get("fused") for group in optimizer.param_groups):
        with Patches() as patches:
            patches.set_attribute(optimizer, "found_inf", flag)  # as GradScaler hands it over
            step()
    elif not flag:
        step()


class Updater:
    """Steps an optimizer, or several as one, under a recipe.

    The recipe's settings are in the parameter groups only while the optimizer steps. So a
    scheduler never sees them, and a checkpoint cannot bring them back to be applied twice.
    """

    def __init__(self, recipe: Recipe, layout: Layout, *optimizers: Optimizer) -> None:
        self.recipe = recipe
        self._optimizers = list(map(weakref.ref, optimizers))  # a script may be done with one
        self.updates = 0
        self._layout = layout
        for optimizer in map(innermost, optimizers):
            _match_state_to_weights(optimizer)
            if recipe.channels_last:
                save_in_own_layout(optimizer)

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
    def optimizers(self) -> list[Optimizer]:
        return [optimizer for reference in self._optimizers if (optimizer := reference())]

    @property
    def may_skip_on_device(self) -> bool:
        """torch's fused kernels take a flag for that. A first step has state to set up."""
        is_fused = self.recipe.fused_optimizer or all(group.get("fused") for group in self.groups)
        is_stock = all(type(optimizer) in _TAKE_A_FLAG for optimizer in self.optimizers)
        return is_fused and is_stock and self.updates > 0 and not self.recipe.small_updates

    @property
    def groups(self) -> list[Group]:
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]

    @property
    def parameters(self) -> list[Tensor]:
        alive = filter(None, map(weakref.ref.__call__, self._optimizers))
        return [p for one in alive for group in one.param_groups for p in group["params"]]

    def state_of(self, parameter: Tensor) -> dict[str, Any]:
        states = (optimizer.state.get(parameter) for optimizer in self.optimizers)
        return next(filter(None, states), {})

    def gradients(self) -> list[Tensor]:
        """The gradients that the optimizer will use."""
        gradients = []
        for parameter in self.parameters:
            if parameter.grad is not None:
                if parameter.grad.is_sparse:  # repeated rows must be summed before taking a norm
                    parameter.grad = parameter.grad.coalesce()
                gradients.append(parameter.grad)
        return gradients

    def step(self, call: Callable[[], Any] | None = None, unless: Tensor | None = None) -> Any:
        """`call` stands for the optimizer's `step`, where a script has given that arguments.

        `unless` is 1 or 0, on the device.
        """
        recipe = self.recipe
        is_warming_up = self.updates < recipe.warmup_steps
        sets = (
            recipe.fused_optimizer
            or recipe.amsgrad
            or recipe.eps is not None
            or recipe.lr_scale != 1
        )
        result = None
        for optimizer in self.optimizers:
            step = call or optimizer.step
            if sets or is_warming_up or any(map(_IS_FUSED, optimizer.param_groups)):
                with self._recipe_settings(optimizer):
                    result = self._step(optimizer, step, unless)
            else:
                result = self._step(optimizer, step, unless)
        self.updates += 1
        return result

    def zero_grad(self) -> None:
        for tensor in self.parameters:
            tensor.grad = None

    def state_dict(self) -> dict[str, Any]:
        return {"updates": self.updates}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.updates = state["updates"]
        if saved := state.get("masters"):  # format 2 kept them here, and fp16 in the model
            bulk.copy_(
                [p for p in dict.fromkeys(self.parameters) if p in self._layout.masters], saved
            )

    def _step(self, optimizer: Optimizer, step: Callable[[], Any], unless: Tensor | None) -> Any:
        if unless is not None:
            return _step_unless(unless, optimizer, step)
        if method := self.recipe.small_updates:
            compensated = method == "compensated"
            return step_in_fp32(optimizer, step, compensated=compensated, seed=self.updates)
        return step()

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
        return parameter in self._layout.masters or parameter.element_size() == 2

    def _start_amsgrad_state(self, group: Group) -> None:
        """State that was built without amsgrad lacks its running maximum."""
        for parameter in group["params"]:
            state = self.state_of(parameter)
            if "exp_avg_sq" in state and "max_exp_avg_sq" not in state:
                state["max_exp_avg_sq"] = state["exp_avg_sq"].clone()
