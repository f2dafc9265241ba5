"""`autoprec run`, from inside: the user's real training under the recipe and the guard."""

from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from functools import reduce
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from autoprec.core.errors import AutoprecError, suggestion
from autoprec.emulation.numerics import cuda_numerics
from autoprec.frontends.script.compiling import keep_compiling
from autoprec.frontends.script.discovery import unwrapped
from autoprec.frontends.script.half_only import HalfOnly
from autoprec.frontends.script.hooks import Backward, Hooks
from autoprec.frontends.script.refusals import STEP_IN_BACKWARD
from autoprec.hardware.cpu import describe_cpu
from autoprec.healing.telling import tell
from autoprec.jobs.run_settings import RunSettings
from autoprec.recipes.formats import FP16
from autoprec.recipes.modes import parse_mode
from autoprec.recipes.recipe import Recipe
from autoprec.step import ranks
from autoprec.step.own_form import own_dtype
from autoprec.taping.handling import Handling
from autoprec.torch_compat import bulk
from autoprec.torch_compat.internals import is_jit_tracing
from autoprec.torch_compat.patching import Patches

_SAVED_CALLS = 16
_MOST_DUMMY_PASSES = 4


class RealRun(Hooks):
    def __init__(self, settings: RunSettings) -> None:
        self.is_for_a_gpu = settings.hardware.kind != "cpu"
        super().__init__(
            settings.healed or settings.recipe,
            settings.guard,
            compared=settings.calls,
            trial_steps=settings.trial_steps,
        )
        self.calls.on_uncompared = lambda call, line: self._tell_once(
            f"no trial compared the call at {line} with fp32, so it trains as it is written."
        )
        self._told: set[str] = set()
        self._passes_without_optimizer = count()
        self._settings = settings
        self._names: dict[int, str] = {}
        self._calls: deque[dict[str, Any]] = deque(maxlen=_SAVED_CALLS)
        self._has_stepped = self._steps_in_backward = False
        self._rank = 0
        self.models.on_dropped = self.precision.forget_dropped_models
        self._emulation: ExitStack | None = None
        if guard := self.precision.guard:
            guard.spaces_out = True
            guard.replay_command = f"autoprec diagnose --replay {{path}} -- {settings.script}"

    def install(self) -> None:
        super().install()
        HalfOnly(self._settings.half_only, discovers=False).install(self.patches)
        keep_compiling(self)
        self.watch_weight_reads()

    def close(self) -> bool:
        """At the end of the run. False if its exit status must yet be made 1."""
        if guard := self.precision.guard:
            with Patches() as patches:
                patches.set_attribute(ranks.state, "are_uneven", True)  # the others may be gone
                guard.catch_up()
        return True

    def give_up(self, reason: str) -> None:
        self._tell_once(f"{reason}, so from here on the script runs as written, with no guard.")
        self.calls.are_left_alone = True
        self.precision.give_up()

    def fall_back(self) -> None:
        """From now on every call runs as it was written, under the script's own autocast."""
        self.calls.are_left_alone = True
        if self.own.mode.compute is not FP16:
            self.precision.drop_scale()
        mode = self.precision.recipe.precision
        if mode.half_optimizer and not (self.models.has_replicas or self.own.mode.half_weights):
            self.precision.switch_to(self.precision.recipe.in_mode(parse_mode(mode.compute.name)))
            self.install_recipe()

    def before_sharding(self, *, is_first: bool) -> bool:
        if is_first:
            self._agree_on_the_recipe()
        super().before_sharding(is_first=is_first)
        recipe, settings = self.precision.recipe, self._settings
        if not settings.baseline:  # no trial has shown that fp32's wider buffers fit
            self.precision.switch_to(recipe.replace(half_reduction=self.sharding.reduces_in_half))
        return not settings.is_mode_a_guess or self.own.autocast.of_framework is not None

    def install_recipe(self) -> None:
        if self._settings.is_mode_a_guess and not self.calls.are_left_alone:
            self._spare_half_weights()
        super().install_recipe()
        self._names = {id(module): name for name, module in self.models.named_modules()}
        if self.precision.guard:
            self.precision.guard.follow(self.precision.recipe, self.precision.layout)
        if self._emulation:
            self._emulation.close()
        self._emulation = ExitStack() if self._needs_emulation() else None
        if self._emulation:
            self._emulation.enter_context(cuda_numerics(half=True, tf32=False))

    def call(self, module: nn.Module, args: Any, kwargs: Any, how: Handling) -> Any:
        is_part_of_a_step = how.call and (how.call.gradients or not how.left_alone)
        guard = None if is_jit_tracing() or not is_part_of_a_step else self.precision.guard
        if guard and (name := self._names.get(id(unwrapped(module)))) is not None:
            self._calls.append({"module": name, "args": args, "kwargs": kwargs})
        if not (guard and (watching := guard.begin_forward())):
            return super().call(module, args, kwargs, how)
        with watching:
            return super().call(module, args, kwargs, how)

    def backward(self, loss: Tensor, backward: Backward) -> None:
        if not self.models.has_optimizer:
            if next(self._passes_without_optimizer) == _MOST_DUMMY_PASSES:
                self._tell_once(
                    "no torch optimizer updates these weights, so an update could not be "
                    "skipped. The script trains without the recipe."
                )
        else:
            self.hand_over_calls()
        super().backward(loss, backward)
        if self._steps_in_backward and not self.calls.are_left_alone:
            self.give_up(STEP_IN_BACKWARD)

    def hand_over_calls(self) -> None:
        """Those of a pass are its batch, should the guard have to save it."""
        if self.precision.guard:
            self.precision.guard.remember_batch(list(self._calls))
            self._calls.clear()

    def step_in_backward(self, optimizer: Optimizer, update: Callable[[], Any]) -> Any:
        """Only in the first such pass can the recipe have spoiled a gradient."""
        self._steps_in_backward = True
        groups = () if self.calls.are_left_alone else optimizer.param_groups
        gradients = (w.grad for group in groups for w in group["params"] if w.grad is not None)
        return None if any(bulk.non_finite(gradients)) else update()

    def step(self, optimizer: Optimizer, update: Callable[[], Any]) -> None:
        if not self._has_stepped:
            self._has_stepped = True
            self._rank = ranks.rank()
            if not self.precision.passes:
                self.give_up("the optimizer steps on gradients that no call of backward() made")
            if self._is_off_its_card:
                self._tell_once("the model is not on the GPU, so the script runs as it is written.")
                self.fall_back()
            self._check_first_step()
        super().step(optimizer, update)

    def step_with_closure(self, optimizer: Optimizer, update: Callable[[], Any]) -> Any:
        """No trial got this far, and refusing now would throw the training away."""
        if self.precision.recipe != Recipe() or self.precision.guard:
            with self.hook():
                self.give_up(f"{type(optimizer).__name__} needs a closure")
        with Patches() as patches:
            patches.set_attribute(self, "replaying", True)
            return update()

    def _agree_on_the_recipe(self) -> None:
        """Machines with no shared disk may have other repairs, and must all gather alike."""
        recipes = ranks.gathered(self.precision.recipe)
        if len(modes := sorted({str(recipe.precision) for recipe in recipes})) > 1:
            problem = f"the ranks have chosen {' and '.join(modes)}; name one with --precision"
            self.refuse(AutoprecError(problem))
        self.precision.switch_to(reduce(Recipe.with_repairs_of, recipes))

    def _spare_half_weights(self) -> None:
        """A mixed mode would store them in fp32, for which there may be no room."""
        trained = self.models.stepped() or self.models.reduced_weights()
        if any(weight.requires_grad and own_dtype(weight).itemsize == 2 for weight in trained):
            self._tell_once("the script trains 16-bit weights, so it runs as it is written.")
            self.models.are_untouched = True
            self.fall_back()

    def _tell_once(self, news: str) -> None:
        if news not in self._told and ranks.rank() == 0:
            self._told.add(news)
            tell(news)

    @property
    def _is_off_its_card(self) -> bool:
        """The mode was guessed for this machine's GPU, which the script does not use."""
        card, device = self._settings.hardware, self.precision.layout.device
        return self._settings.is_mode_a_guess and bool(card.device) and device.type != card.kind

    def _needs_emulation(self) -> bool:
        """To try out a GPU's recipe on a CPU whose own half kernels are twenty times slower."""
        mode = self._settings.recipe.precision
        is_tryout = self.precision.layout.device.type == "cpu" != self._settings.hardware.kind
        is_tryout = is_tryout and not self._is_off_its_card
        return is_tryout and bool(mode.half) and describe_cpu().precisions[mode] != "accelerated"

    def _check_first_step(self) -> None:
        settings, device = self._settings, self.precision.layout.device
        present = [name for name, _ in self.models.named_modules(remove_duplicate=False)]
        for name in settings.recipe.named_modules:
            if name not in present and not self.models.may_yet_have(name):
                wider = "fp32" if name in settings.recipe.keep_fp32 else "bf16"
                raise AutoprecError(
                    f"the recipe keeps '{name}' in {wider}, but this script has no such module"
                    f"{suggestion(name, present)}; tune it again"
                )
        here = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
        if ranks.rank() == 0 and self.precision.passes and not self.calls.are_left_alone:
            tuned = settings.hardware
            same = tuned.name in here or here == tuned.kind
            here += ", with CUDA's arithmetic emulated" if self._emulation else ""
            how = "tuned" if settings.baseline else "chosen"
            elsewhere = "" if same else f" It was {how} for the {tuned.name}, and runs on {here}."
            recipe = self.precision.recipe
            tell(f"training in {recipe.label(recipe.twin, ' + ')}.{elsewhere}")
