"""A recipe's layout for a script, and one outermost call of a model under it."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from autoprec.frontends.script.models import Models
from autoprec.recipes.modes import Mode
from autoprec.recipes.recipe import Recipe
from autoprec.step.forwards import widened
from autoprec.step.half_base import distortions, is_frozen_small, is_packed
from autoprec.step.layout import BATCH_NORMS, Layout, Reach
from autoprec.step.own_form import is_reordered, left_alone, own_dtype, standing_aside
from autoprec.taping.handling import Handling
from autoprec.tensors.batches import cast_floats, map_tensors, tensors_in
from autoprec.torch_compat.tf32_switches import tf32_matmuls
from autoprec.trials.aside import activations_on_host

_NOTHING = nullcontext()


class ScriptLayout(Layout):
    """It changes only the weights of modules whose calls are reduced, and rounds nothing else.

    With half weights, inputs and buffers stay whole, and autocast rounds a value where it meets a
    weight.
    """

    model: Models
    keeps_inputs_whole = True
    offloads = False
    """In fp32, what the backward pass needs waits in host memory."""

    def call(
        self, stock: Callable[..., Any], module: nn.Module, args: Any, kwargs: Any, how: Handling
    ) -> Any:
        """It hands back fp32, so that whatever the script computes from there on is in fp32."""
        torch.clear_autocast_cache()  # the script's own autocast may have kept it since a call
        if how.left_alone:
            return self._call_as_written(partial(stock, module), module, args, kwargs, how)
        if kwargs or len(args) != 1 or type(args[0]) is not Tensor or args[0].itemsize == 2:
            args, kwargs = widened((args, kwargs), keep=self.storage_dtype)
        if self._only_autocasts and not distortions:  # the usual case, in the fewest calls
            with _autocast(self.device.type, self.compute_dtype, self.caches):
                returned = widened(stock(module, *args, **kwargs))
        else:
            offloads = self.offloads and self.mode is Mode.FP32
            saving = activations_on_host() if offloads else nullcontext()
            with self.weights_for(module, how), self.autocast(), self.products(), saving:
                returned = widened(stock(module, *args, **kwargs))
        return _in_default_layout(returned) if self._recipe.channels_last else returned

    def under(self, recipe: Recipe) -> Layout:
        """With only those of its modules that are here so far."""
        return super().under(recipe.replace(keep_fp32=self.model.modules_named(recipe.keep_fp32)))

    @cached_property
    def has_half_base(self) -> bool:
        return bool(self._bases) or any(map(is_frozen_small, self.model.parameters()))

    def weights_for(self, module: nn.Module, how: Handling) -> AbstractContextManager[object]:
        """The context in which the module has the weights that it computes with."""
        if not how.left_alone:
            return self.with_copies(module) if self.copies_weights else nullcontext()
        if how.lacks_its_autocast:
            return self._in_fp32_as_written(module)
        if self._has_changed_weights:
            return left_alone(module, narrows=self._keeps_half(module, how))
        return standing_aside()

    def products(self) -> AbstractContextManager[None]:
        """The context for a reduced call or its backward pass. TF32 is on nowhere else."""
        return tf32_matmuls(allowed=True) if self.mode is Mode.TF32 else nullcontext()

    def backward_pass(self) -> AbstractContextManager[object]:
        """The hooks hand out the copies, call by call."""
        return _NOTHING

    def differentiating(self) -> AbstractContextManager[object] | None:
        """The context for a backward pass, if it needs one."""
        return self.products() if self.mode is Mode.TF32 else None

    def _reach(self) -> Reach:
        if self.model.are_untouched:
            return Reach(set(), set(), set())
        buffers = {buffer for module in self.model.reduced for buffer in module.buffers()}
        norms = (module for module in self.model.modules() if isinstance(module, BATCH_NORMS))
        roundable = self.model.may_be_rounded() - {w for m in norms for w in m.parameters()}
        return Reach(self.model.reduced_weights() | buffers, roundable, set())

    def _turn_tf32_on(self) -> None:
        """Left to `products`."""

    def _call_as_written(
        self, call: Callable[..., Any], module: nn.Module, args: Any, kwargs: Any, how: Handling
    ) -> Any:
        if self._keeps_half(module, how):
            dtypes = {own_dtype(w) for w in module.parameters() if w.is_floating_point()}
            if len(dtypes) == 1 and not any(
                map(is_packed, module.parameters())
            ):  # its input may be a reduced call's result, which is fp32
                args, kwargs = cast_floats((args, kwargs), dtypes.pop())
        elif how.lacks_its_autocast or (
            self._has_changed_weights and any(own_dtype(w) != w.dtype for w in module.parameters())
        ):
            args, kwargs = widened((args, kwargs))
        with self.weights_for(module, how):
            if how.autocast is None:
                return call(*args, **kwargs)
            with torch.autocast(self.device.type, how.autocast):
                return widened(call(*args, **kwargs))

    def _keeps_half(self, module: nn.Module, how: Handling) -> bool:
        """With no autocast, a half base works only beside weights of the dtypes they were given."""
        is_plain = how.autocast is None and not how.lacks_its_autocast
        return is_plain and self.has_half_base and any(map(is_frozen_small, module.parameters()))

    @contextmanager
    def _in_fp32_as_written(self, module: nn.Module) -> Iterator[None]:
        with self.base_in_fp32(module), left_alone(module):
            yield

    @cached_property
    def _only_autocasts(self) -> bool:
        has_fast_path = any(isinstance(m, nn.MultiheadAttention) for m in self.model.modules())
        return self.autocasts and not (self.masters or self._recasts or has_fast_path)

    @cached_property
    def _has_changed_weights(self) -> bool:
        return any(own_dtype(w) != w.dtype or is_reordered(w) for w in self.model.parameters())


@cache
def _autocast(device_type: str, dtype: torch.dtype, caches: bool) -> torch.autocast:
    """Outermost calls do not nest, so one object serves them all."""
    return torch.autocast(device_type, dtype, cache_enabled=caches)


def _in_default_layout(returned: Any) -> Any:
    """So that the script's own `view` of a result works as it did."""

    def is_channels_last(tensor: Tensor) -> bool:
        is_dense = tensor.layout == torch.strided and tensor.ndim in (4, 5)
        return is_dense and tensor.stride(1) == 1 and not tensor.is_contiguous()

    if not any(map(is_channels_last, tensors_in(returned))):
        return returned
    return map_tensors(lambda t: t.contiguous() if is_channels_last(t) else t, returned)
