"""How each weight is stored, and which modules run in fp32, in fp8 or compiled."""

import weakref
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial, update_wrapper
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from autoprec.core.errors import AutoprecError, suggestion
from autoprec.recipes.fp8_settings import Fp8
from autoprec.recipes.modes import Mode
from autoprec.recipes.recipe import Recipe
from autoprec.step.channels_last import convolution_weights, in_own_layout, to_channels_last
from autoprec.step.compiled import compiled_call, entry_points, own_compiled_call
from autoprec.step.forwards import (
    forward_in_fp32,
    forward_in_half,
    forward_on_half_inputs,
    is_replaced,
    own_forward,
    widen_arguments,
)
from autoprec.step.fp8_linear import in_fp8
from autoprec.step.half_base import distortions, is_half_base, quantised_tensors, recast
from autoprec.step.own_form import (
    is_reordered,
    left_alone,
    own_dtype,
    scope,
    store_as,
    swapped,
)
from autoprec.step.wrappers import moving_averages
from autoprec.tensors.batches import TRAINING_FLOATS, cast_floats
from autoprec.torch_compat.compiler import (
    COMPILED_CALL,
    backward_without_autocast,
    compiled_call_of,
)
from autoprec.torch_compat.dtensors import is_sharded
from autoprec.torch_compat.fsdp import is_unit
from autoprec.torch_compat.internals import without_fast_path
from autoprec.torch_compat.patching import Patches
from autoprec.torch_compat.tf32_switches import allow_tf32, tf32_allowed, tf32_matmuls

# These take half inputs with fp32 weights by themselves, so they need no casts around them.
BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


class Reach(NamedTuple):
    """The tensors that a recipe may change."""

    covered: set[Tensor]
    roundable: set[Tensor]
    """With half weights, these compute in half."""
    followers: set[Tensor]
    """Among those, the weights that may be a moving average, whose small steps need fp32."""


class Layout:
    """The model's half of a recipe. It can be installed before there is an optimizer.

    In fp16-master the model's weights stay in fp32, and each pass gets fp16 copies. So
    clipping, moving averages and checkpoints all see fp32.
    """

    keeps_inputs_whole = False
    """With half weights, autocast then rounds a value only where it meets a weight."""

    def __init__(self, recipe: Recipe, model: nn.Module) -> None:
        self.mode = recipe.precision
        self.model = model
        self.autocasts = self.mode.autocasts or (self.keeps_inputs_whole and self.mode.half_weights)
        self.computes_in_half = self.mode.half is not None
        self.caches = recipe.autocast_cache
        self.compute_dtype: torch.dtype = getattr(torch, self.mode.compute.dtype)
        self.storage_dtype: torch.dtype = getattr(torch, self.mode.weights.dtype)
        self.device = next(model.parameters(), torch.empty(0)).device
        self._recipe, self._had_tf32 = recipe, tf32_allowed("matmul")
        self._kept = weakref.WeakSet(self._modules_in_fp32(recipe.keep_fp32))
        self.fp8_layers: list[nn.Linear] = []
        if recipe.fp8:
            spared = {*self._kept} | self._modules_named(recipe.fp8.skip, "fp8.skip")
            self.fp8_layers = fp8_layers(model, recipe.fp8, spared)
        self._spared = {tensor for module in self._kept for tensor in _own_tensors(module)}
        self._covered, roundable, followers = self._reach()
        bases = {t for t in self._covered if is_half_base(t, in_fp32=self.mode is Mode.FP32)}
        self._bases = bases - self._spared - weights_of(model, BATCH_NORMS)  # as their statistics
        # A CPU's autocast, unlike CUDA's, hands these their weights as they are.
        self._norms = weights_of(
            model, (nn.LayerNorm, nn.GroupNorm) if self.device.type == "cpu" else ()
        )
        sharded = set(filter(is_sharded, model.parameters()))
        self._untouched = self._bases | sharded | quantised_tensors(model)
        floats = {t for t in roundable - self._spared if t.dtype in TRAINING_FLOATS}
        self._in_half = floats - self._untouched if self.mode.half_weights else set()
        weights = self._in_half & {*model.parameters()}
        self.masters = weights if self.mode.master_weights else weights & followers
        """They stay in fp32, and each pass gets half copies."""
        self._recasts = any(weight.dtype != self._cast_of(weight) for weight in self._bases)
        # What an fp32 module hands on. Under autocast, a cast would bring an overflow back.
        stores_half = self.mode.half_optimizer and not self.autocasts
        self._handed_on = SimpleNamespace(dtype=self.storage_dtype if stores_half else None)
        self._copies: dict[Tensor, Tensor] = {}
        self._holding = ExitStack()

    @property
    def copies_weights(self) -> bool:
        """Whether a pass computes with something other than the stored weights."""
        return bool(self.masters or self._recasts or distortions)

    def keep_only(self, modules: set[nn.Module], tensors: set[Tensor]) -> None:
        """The user has dropped the others, and they must not stay in memory."""
        self.fp8_layers = [layer for layer in self.fp8_layers if layer in modules]
        for name in (
            "_spared",
            "_covered",
            "_bases",
            "_norms",
            "_untouched",
            "_in_half",
            "masters",
        ):
            setattr(self, name, getattr(self, name) & tensors)

    def under(self, recipe: Recipe) -> "Layout":
        """The same kind of layout for the same model, under another recipe."""
        return type(self)(recipe, self.model)

    def install(self) -> None:
        """Cast the weights and wrap the fp32 modules, in place. `state_dict` keys stay the same."""
        self._turn_tf32_on()
        if self._recipe.channels_last:
            to_channels_last(w for w in convolution_weights(self.model) if w in self._covered)
        for tensor, dtype in self._casts():
            store_as(tensor, dtype)
        self._wrap_calls(setattr)
        for module in self.model.modules():
            if isinstance(module, nn.RNNBase):
                module.flatten_parameters()

    @contextmanager
    def borrowed(self) -> Iterator[None]:
        """Install the layout for one block, then put back whatever was there."""
        with ExitStack() as undo:

            def replace(owner: Any, name: str, value: Any) -> None:
                undo.callback(setattr, owner, name, getattr(owner, name))
                setattr(owner, name, value)

            for tensor, dtype in self._casts():
                undo.callback(setattr, tensor, "grad", None)
                tensor.grad = None
                replace(tensor, "data", tensor.data.to(dtype))
            for weight in () if self._recipe.channels_last else self.model.parameters():
                if is_reordered(weight):
                    undo.callback(setattr, weight, "grad", None)
                    replace(weight, "data", in_own_layout(weight, weight.data))
            self._wrap_calls(replace)
            yield

    @contextmanager
    def training(self) -> Iterator[None]:
        """The context for a forward pass of training."""
        before, scope.is_training = scope.is_training, True
        try:
            with self._holding, self.autocast():
                self.hold_copies()
                yield
        finally:
            scope.is_training = before

    def hold_copies(self) -> None:
        """Until `training` ends or a backward pass begins, the masters' copies are in the model."""
        self._holding.close()
        if self.copies_weights:
            self.drop_copies()
            copies = self._holding.enter_context(self.with_copies(self.model))
            self._holding.enter_context(self._handing_on_half())
            self._copies = copies if torch.is_grad_enabled() else {}

    def drop_copies(self) -> None:
        self._copies = {}

    def with_copies(self, module: nn.Module) -> AbstractContextManager[dict[Tensor, Tensor]]:
        """For one block, the module holds half copies of its masters, and casts of its base."""

        def copy_of(weight: Tensor) -> Tensor:
            if weight in self._bases:
                return recast(weight, self._cast_of(weight))
            return weight.to(self.storage_dtype) if weight in self.masters else weight

        return swapped(module, copy_of)

    def base_in_fp32(self, module: nn.Module) -> AbstractContextManager[object]:
        return swapped(module, lambda w: recast(w, torch.float32) if is_half_base(w) else w)

    def backward_pass(self) -> AbstractContextManager[object]:
        """Activation checkpointing calls modules again, and they need the same copies."""
        self._holding.close()
        return self._with_the_same_copies() if self._copies else nullcontext()

    @contextmanager
    def autocast(self) -> Iterator[None]:
        with without_fast_path() if self.mode.half else nullcontext():
            if not self.autocasts:
                yield
                return
            with torch.autocast(self.device.type, self.compute_dtype, cache_enabled=self.caches):
                yield

    @contextmanager
    def left_alone(self) -> Iterator[None]:
        """The context for any other pass, such as an evaluation: the model as it was built."""
        weights = list(self.model.parameters())
        with ExitStack() as stack:
            if self.autocasts and any(weight.dtype == self.compute_dtype for weight in weights):
                # A frozen half base beside fp32 adapters runs in no other way.
                stack.enter_context(torch.autocast(self.device.type, self.compute_dtype))
            elif self.masters or any(own_dtype(weight) != weight.dtype for weight in weights):
                for module in entry_points(self.model):  # the batch may have been cast already
                    stack.enter_context(
                        module.register_forward_pre_hook(widen_arguments, with_kwargs=True)
                    )
            if any(weight.dtype != self.compute_dtype for weight in self._bases):
                stack.enter_context(self.base_in_fp32(self.model))
            elif self._recasts:
                stack.enter_context(
                    swapped(self.model, lambda w: w.float() if w in self._norms else w)
                )
            if self.mode is Mode.TF32:
                stack.enter_context(tf32_matmuls(allowed=self._had_tf32))
            stack.enter_context(left_alone(self.model))
            yield

    def cast(self, batch: Any) -> Any:
        """The batch with its floating-point tensors in the dtype of the weights."""
        return cast_floats(batch, self.storage_dtype)

    def _cast_of(self, base: Tensor) -> torch.dtype:
        is_as_wanted = base.dtype == self.compute_dtype and base not in self._norms
        is_left_to_autocast = self.autocasts and base.ndim < 2 and not is_as_wanted
        return torch.float32 if is_left_to_autocast else self.compute_dtype

    def _turn_tf32_on(self) -> None:
        if self.mode is Mode.TF32:
            allow_tf32(matmul=True, convolution=True)

    def _reach(self) -> Reach:
        tensors = {*self.model.parameters(), *self.model.buffers()}
        return Reach(
            tensors, tensors, moving_averages(self.model) if self.mode.half_optimizer else set()
        )

    def _wrap_calls(self, replace: Callable[[Any, str, Any], None]) -> None:
        for module in self.model.modules():  # those of an earlier layout
            if is_replaced(module.forward):
                replace(module, "forward", own_forward(module))
            if (own := own_compiled_call(module)) is not compiled_call_of(module):
                replace(module, COMPILED_CALL, own)
        if self.autocasts:
            backward_without_autocast()
        for module in self._kept_needing_casts():
            replace(module, "forward", self._in_fp32(module.forward))
        if self.autocasts and self._in_half:
            for module in filter(is_norm_layer, self.model.modules()):
                if not self._in_half.isdisjoint(module.parameters()):
                    wrapper = partial(
                        forward_in_half, module.forward, self.device.type, self.compute_dtype
                    )
                    replace(module, "forward", update_wrapper(wrapper, module.forward, updated=()))
        for module in filter(is_unit, self.model.modules()) if self._recipe.cast_inputs else ():
            if self.mode.half and module not in self._kept and not is_replaced(module.forward):
                wrapper = partial(forward_on_half_inputs, module.forward, self.compute_dtype)
                replace(module, "forward", update_wrapper(wrapper, module.forward, updated=()))
        if settings := self._recipe.fp8:
            for layer in self.fp8_layers:
                replace(layer, "forward", in_fp8(layer, settings))
        for module in set(entry_points(self.model)) if self._recipe.compile else ():
            replace(module, COMPILED_CALL, compiled_call(module))

    def _modules_named(self, names: Iterable[str], key: str) -> set[nn.Module]:
        """With all that is inside them."""
        modules = dict(self.model.named_modules(remove_duplicate=False))
        for name in names:
            if name not in modules:
                raise AutoprecError(
                    f"{key} names '{name}', which is not a module of this model"
                    + suggestion(name, modules)
                )
        return {inner for name in names for inner in modules[name].modules()}

    def _modules_in_fp32(self, names: Iterable[str]) -> set[nn.Module]:
        kept, modules = self._modules_named(names, "keep_fp32"), list(self.model.modules())
        if self.mode.master_weights:
            # A sparse gradient cannot pass through a cast, and such a table is too large to copy.
            kept.update(
                m for m in modules if is_norm_layer(m) or getattr(m, "sparse", None) is True
            )
        # A tied weight has one dtype, so all its owners must compute in it.
        has_half_weights = self.mode.half_weights or any(map(is_unit, modules))
        while has_half_weights and (owners := _other_owners(kept, modules)):
            kept.update(inner for owner in owners for inner in owner.modules())
        return kept

    def _kept_needing_casts(self) -> Iterator[nn.Module]:
        """The outermost fp32 modules that are ever called."""

        def search(module: nn.Module) -> Iterator[nn.Module]:
            is_container = isinstance(module, nn.ModuleList | nn.ModuleDict)
            if module not in self._kept or is_container:
                for child in module.children():
                    yield from search(child)
            elif self.mode.autocasts or type(module) not in BATCH_NORMS:
                yield module

        return iter(dict.fromkeys(search(self.model)) if self.mode.half else ())

    def _casts(self) -> list[tuple[Tensor, torch.dtype]]:
        def dtype_for(tensor: Tensor) -> torch.dtype:
            if tensor in self._spared or tensor in self.masters:
                return torch.float32
            if tensor in self._in_half:
                return self.storage_dtype
            is_as_wanted = own_dtype(tensor) == tensor.dtype == self.compute_dtype
            is_table = not tensor.requires_grad and tensor.ndim > 1  # a buffer
            stays = is_as_wanted and (is_table or self.mode.half_optimizer)
            return tensor.dtype if stays else torch.float32

        tensors = (
            t
            for t in (self._covered | self._spared) - self._untouched
            if t.dtype in TRAINING_FLOATS
        )
        return [(t, dtype) for t in tensors if (dtype := dtype_for(t)) != t.dtype]

    @contextmanager
    def _with_the_same_copies(self) -> Iterator[None]:
        with swapped(self.model, lambda w: self._copies.get(w, w)), self._handing_on_half():
            yield

    def _handing_on_half(self) -> Patches:
        patches = Patches()
        if self.masters:
            patches.set_attribute(self._handed_on, "dtype", self.storage_dtype)
        return patches

    def _in_fp32(self, forward: Callable[..., Any]) -> Callable[..., Any]:
        wrapper = partial(forward_in_fp32, forward, self.device.type, self._handed_on)
        return update_wrapper(wrapper, forward, updated=())


def fp8_layers(model: nn.Module, settings: Fp8, spared: Collection[nn.Module]) -> list[nn.Linear]:
    """The plain linear layers whose shapes fp8's kernels take, except the `spared`."""
    return [
        module
        for module in model.modules()
        if isinstance(module, nn.Linear)
        and getattr(own_forward(module), "__func__", None) is nn.Linear.forward
        and module not in spared
        and module.weight.dtype in (torch.float32, torch.bfloat16)
        and all(side and side % settings.alignment == 0 for side in module.weight.shape)
    ]


def weights_of(model: nn.Module, kinds: tuple[type, ...]) -> set[Tensor]:
    return {
        w for module in model.modules() if isinstance(module, kinds) for w in module.parameters()
    }


def _own_tensors(module: nn.Module) -> list[Tensor]:
    return [*module.parameters(recurse=False), *module.buffers(recurse=False)]


def _other_owners(kept: set[nn.Module], modules: Iterable[nn.Module]) -> list[nn.Module]:
    tensors = {tensor for module in kept for tensor in _own_tensors(module)}
    return [m for m in modules if m not in kept and not tensors.isdisjoint(_own_tensors(m))]


def is_norm_layer(module: nn.Module) -> bool:
    """By class name, since libraries define their own (T5LayerNorm, LlamaRMSNorm)."""
    is_leaf = next(module.children(), None) is None
    names = (kind.__name__.rstrip("123d") for kind in type(module).__mro__)
    return is_leaf and any(name.endswith("Norm") for name in names)
