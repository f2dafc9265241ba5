"""A recipe's layout for a script, and one outermost call of a model under it."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from autoprec.frontends.script.models import Models
from autoprec.recipes.calls import Call
from autoprec.recipes.modes import Mode
from autoprec.step.forwards import widened
from autoprec.step.layout import BATCH_NORMS, Layout, Reach
from autoprec.step.own_form import is_reordered, left_alone, own_dtype, standing_aside
from autoprec.tensors.batches import map_tensors, tensors_in
from autoprec.torch_compat.tf32_switches import tf32_matmuls


class Handling(NamedTuple):
    """What is done with one call."""

    call: Call | None = None
    left_alone: bool = False
    autocast: torch.dtype | None = None
    """The script's own, for a call that is left alone."""


class ScriptLayout(Layout):
    """It changes only the weights of modules whose calls are reduced, and rounds nothing else.

    With half weights, inputs and buffers stay whole, and autocast rounds a value where it meets a
    weight.
    """

    model: Models
    keeps_inputs_whole = True

    def call(
        self, stock: Callable[..., Any], module: nn.Module, args: Any, kwargs: Any, how: Handling
    ) -> Any:
        """It hands back fp32, so that whatever the script computes from there on is in fp32."""
        torch.clear_autocast_cache()  # the script's own autocast may have kept it since a call
        if how.left_alone:
            return self._call_as_written(partial(stock, module), module, args, kwargs, how)
        args, kwargs = widened((args, kwargs), keep=self.storage_dtype)
        with self.weights_for(module, how), self.autocast(), self.products():
            returned = widened(stock(module, *args, **kwargs))
        return _in_default_layout(returned) if self._recipe.channels_last else returned

    def weights_for(self, module: nn.Module, how: Handling) -> AbstractContextManager[object]:
        """The context in which the module has the weights that it computes with."""
        if how.left_alone:
            return left_alone(module) if self._has_changed_weights else standing_aside()
        return self.rounded(module) if self.masters else nullcontext()

    def products(self) -> AbstractContextManager[None]:
        """The context for a reduced call or its backward pass. TF32 is on nowhere else."""
        return tf32_matmuls(allowed=True) if self.mode is Mode.TF32 else nullcontext()

    def _reach(self) -> Reach:
        buffers = {buffer for module in self.model.reduced for buffer in module.buffers()}
        norms = (module for module in self.model.modules() if isinstance(module, BATCH_NORMS))
        roundable = self.model.may_be_rounded() - {w for m in norms for w in m.parameters()}
        return Reach(self.model.reduced_weights() | buffers, roundable, set())

    def _turn_tf32_on(self) -> None:
        """Left to `products`."""

    def _call_as_written(
        self, call: Callable[..., Any], module: nn.Module, args: Any, kwargs: Any, how: Handling
    ) -> Any:
        if self._has_changed_weights and any(own_dtype(w) != w.dtype for w in module.parameters()):
            args, kwargs = widened((args, kwargs))
        with self.weights_for(module, how):
            if how.autocast is None:
                return call(*args, **kwargs)
            with torch.autocast(self.device.type, how.autocast):
                return widened(call(*args, **kwargs))

    @cached_property
    def _has_changed_weights(self) -> bool:
        return any(own_dtype(w) != w.dtype or is_reordered(w) for w in self.model.parameters())


def _in_default_layout(returned: Any) -> Any:
    """So that the script's own `view` of a result works as it did."""

    def is_channels_last(tensor: Tensor) -> bool:
        is_dense = tensor.layout == torch.strided and tensor.ndim in (4, 5)
        return is_dense and tensor.stride(1) == 1 and not tensor.is_contiguous()

    if not any(map(is_channels_last, tensors_in(returned))):
        return returned
    return map_tensors(lambda t: t.contiguous() if is_channels_last(t) else t, returned)
