"""FSDP2's insides: changing the dtypes in which it gathers and reduces, while it runs.

Its own policy is fixed when a module is sharded, and is one for a whole group. Here each weight has
its own dtype, so a module can go to fp32 in mid-run, and at no cost to the rest of its group.
"""

import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from enum import Enum, auto
from itertools import count
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from autoprec.torch_compat.dtensors import WHOLE_OF
from autoprec.torch_compat.internals import forward_hooks, forward_pre_hooks
from autoprec.torch_compat.patching import Arguments, Function, Patches

_PACKAGE = "torch.distributed.fsdp._fully_shard"
_GROUP = f"{_PACKAGE}._fsdp_param_group"


@dataclass(frozen=True, eq=False)
class Policy:
    gathered: Mapping[Tensor, torch.dtype]
    """By sharded weight. Any other is gathered as it is stored."""
    reduced: torch.dtype


class View(Enum):
    """What a module holds in place of a weight that is gathered."""

    SCRIPT = auto()
    FSDP = auto()
    SHARDS = auto()
    """What the optimizer knows."""


class Unit:
    """What one call of `fully_shard` has made."""

    def __init__(self, state: Any) -> None:
        self.modules: tuple[nn.Module, ...] = state._modules
        self.own_policy: Any = state._mp_policy
        self.policy: Policy | None = None
        """None for the script's own."""
        self.awaited: list[Policy | None] = []
        """Those of the calls whose backward pass is still to come."""
        self.for_the_script: dict[Tensor, Tensor] = {}
        """Stand-ins for gathered weights, between calls."""
        self.groups: list[Any] = []
        self._state = state

    @property
    def stays_gathered(self) -> bool:
        return all(group.post_forward_mesh_info is None for group in self.groups)

    def use(self, policy: Policy | None) -> None:
        """All ranks must do so together, since it may free gathered weights."""
        if policy is self.policy:
            return
        self.policy = policy
        self._state._mp_policy = type(self.own_policy)() if policy else self.own_policy
        for group in self.groups:
            group.wait_for_unshard()
            before = {p: _dtype(p) for p in group.fsdp_params if hasattr(p, "orig_dtype")}
            group._init_mp_dtypes()
            for weight in (weight for weight in before if before[weight] != _dtype(weight)):
                group._to_sharded()
                _change_buffers(weight, before[weight])

    def set_dtypes(self, group: Any) -> None:
        """After FSDP has set them by the script's policy."""
        if policy := self.policy:
            group._reduce_dtype = policy.reduced
            for weight in group.fsdp_params:
                dtype = policy.gathered.get(weight.sharded_param, weight.orig_dtype)
                weight.param_dtype = None if dtype == weight.orig_dtype else dtype
                weight.reduce_dtype = None if dtype == policy.reduced else policy.reduced

    @property
    def wholes(self) -> list[Tensor]:
        """The weights that are gathered now."""
        groups = (group for group in self.groups if group.is_unsharded)
        return [weight._unsharded_param for group in groups for weight in group.fsdp_params]

    def show(self, view: View) -> None:
        for group in (group for group in self.groups if not group.is_sharded):
            name = "_unsharded_param" if group.is_unsharded else "_sharded_post_forward_param"
            for weight in group.fsdp_params:
                shown = weight.sharded_param if view is View.SHARDS else getattr(weight, name)
                shown = self.for_the_script.get(shown, shown) if view is View.SCRIPT else shown
                weight._setattr_on_modules(shown)

    def reset(self) -> None:
        """After a forward pass that raised, or that will get no backward pass."""
        state, idle = self._state, type(self._state._training_state).IDLE
        state._training_state, state._state_ctx.iter_forward_root = idle, None
        state._modules_to_run_forward.clear()
        self.awaited.clear()
        for group in self.groups:
            group._training_state = idle
            group.wait_for_unshard()
            group._to_sharded()


class Units:
    """All that the script has made, in the order that every rank has made them."""

    def __init__(self) -> None:
        self.weights: Any = weakref.WeakValueDictionary()
        """FSDP's record of each, by a number that is the same on all ranks."""
        self._units: list[weakref.ref[Unit]] = []
        self._numbers = count()
        self._view = View.SCRIPT

    def __iter__(self) -> Iterator[Unit]:
        return (unit for reference in self._units if (unit := reference()))

    def __bool__(self) -> bool:
        return bool(self._units)

    def inside(self, module: nn.Module) -> list[Unit]:
        parts = set(module.modules())
        return [unit for unit in self if not parts.isdisjoint(unit.modules)]

    def install(self, patches: Patches, on_group: Callable[[Unit, Arguments], None]) -> None:
        """`on_group` is told before each group of weights is sharded."""

        def wrap_state(stock: Function) -> Function:
            def init(state: Any, *args: Any, **kwargs: Any) -> None:
                stock(state, *args, **kwargs)
                state.unit = Unit(state)
                self._units.append(weakref.ref(state.unit))

            return init

        def before_group(arguments: Arguments) -> None:
            *_, unit = self
            on_group(unit, arguments)
            arguments["self"].unit, arguments["mp_policy"] = unit, unit.own_policy
            unit.groups.append(arguments["self"])

        def number(arguments: Arguments) -> None:
            self.weights[next(self._numbers)] = arguments["self"]

        patches.wrap(f"{_PACKAGE}._fsdp_state:FSDPState.init", wrap_state)
        patches.before(f"{_GROUP}:FSDPParamGroup.__init__", before_group)
        patches.before(f"{_PACKAGE}._fsdp_param:FSDPParam.__init__", number)
        patches.wrap(f"{_PACKAGE}._fsdp_param:FSDPParam.init_unsharded_param", _marking_wholes)
        patches.wrap(f"{_GROUP}:FSDPParamGroup._init_mp_dtypes", _with_the_unit_s_dtypes)
        patches.wrap(f"{_GROUP}:foreach_reduce", _reducing_mixed_dtypes)
        patches.wrap(f"{_PACKAGE}._fsdp_collectives:_get_param_all_gather_inputs", _by_dtype)

    @contextmanager
    def showing(self, view: View) -> Iterator[None]:
        before = self._view
        self._show(view)
        try:
            yield
        finally:
            self._show(before)

    @contextmanager
    def bypassed(self) -> Iterator[None]:
        """FSDP hears of no call in this block, so it can be in the middle of a step."""
        modules = (module for unit in self for module in unit.modules)
        tables = [hooks(m) for m in modules for hooks in (forward_pre_hooks, forward_hooks)]
        with self.showing(View.SHARDS), ExitStack() as undo:
            for table in tables:
                undo.callback(table.update, before := dict(table))
                undo.callback(table.clear)
                for key in (key for key, hook in before.items() if is_its_hook(hook)):
                    del table[key]
            yield

    def _show(self, view: View) -> None:
        if view is not self._view:
            self._view = view
            for unit in self:
                unit.show(view)


units = Units()


def is_its_hook(hook: Any) -> bool:
    return str(getattr(hook, "__module__", "")).startswith(_PACKAGE)


def is_its_frame(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith(_PACKAGE)


def is_unit(module: nn.Module) -> bool:
    return hasattr(type(module), "_get_fsdp_state")


def _dtype(weight: Any) -> torch.dtype:
    found: torch.dtype = weight.param_dtype or weight.orig_dtype
    return found


def _change_buffers(weight: Any, old: torch.dtype) -> None:
    """The old ones are kept, empty: a graph may hold them, and FSDP will fill them again for it."""
    kept = vars(weight).setdefault("buffers_by_dtype", {})
    whole = vars(weight).pop("_unsharded_param", None)
    kept[old] = weight.all_gather_outputs, whole
    if whole is not None and whole.grad is not None:  # accumulated, and not yet reduced
        weight.unsharded_accumulated_grad, whole.grad = whole.grad, None
    weight.all_gather_outputs, whole = kept.pop(_dtype(weight), ([], None))
    if whole is not None:
        weight._unsharded_param = whole


def _marking_wholes(stock: Function) -> Function:
    def init_unsharded_param(weight: Any) -> None:
        stock(weight)
        setattr(weight._unsharded_param, WHOLE_OF, weight.sharded_param)

    return init_unsharded_param


def _with_the_unit_s_dtypes(stock: Function) -> Function:
    def _init_mp_dtypes(group: Any) -> None:
        group.mp_policy = group.unit.own_policy
        stock(group)
        group.unit.set_dtypes(group)

    return _init_mp_dtypes


def _reducing_mixed_dtypes(stock: Function) -> Function:
    def foreach_reduce(weights: Any, gradients: list[Tensor], *args: Any, **kwargs: Any) -> Any:
        if len({gradient.dtype for gradient in gradients}) > 1:
            for index, weight in enumerate(weights):  # one at a time, which frees the original
                gradients[index] = gradients[index].to(weight.reduce_dtype or _dtype(weight))
        return stock(weights, gradients, *args, **kwargs)

    return foreach_reduce


def _by_dtype(stock: Function) -> Function:
    """It would cast all of a group's weights to the first one's dtype."""

    def inputs(weights: list[Any]) -> Any:
        found: dict[Any, Any] = {}
        for dtype in {weight.param_dtype for weight in weights}:
            alike = [weight for weight in weights if weight.param_dtype == dtype]
            found |= zip(alike, stock(alike), strict=True)
        return [found[weight] for weight in weights]

    return inputs
