"""Linear layers in fp8, through torchao. The modules stay what they are; only `forward` changes."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial, update_wrapper
from typing import Any

import torch
from torch import Tensor, nn

from autoprec.core.errors import AutoprecError
from autoprec.core.user_code import quietly
from autoprec.hardware.support import fp8_scalings
from autoprec.recipes.fp8_settings import INSTALL_TORCHAO, Fp8, Scaling, has_torchao
from autoprec.step.own_form import scope
from autoprec.torch_compat.compiler import is_counted

Product = Callable[[Tensor, Tensor], Tensor]


def runs_natively(settings: Fp8, device: torch.device) -> bool:
    if device.type != "cuda" or torch.version.hip:
        return False
    return settings.scaling in fp8_scalings(torch.cuda.get_device_capability(device))


def in_fp8(layer: nn.Linear, settings: Fp8) -> Callable[..., Any]:
    """What to put in place of the layer's `forward`."""
    if not has_torchao():
        raise AutoprecError(f"fp8-mixed needs torchao: {INSTALL_TORCHAO}")
    emulate = not runs_natively(settings, layer.weight.device)
    with quietly():  # on import, torchao warns of extensions that float8 does not use
        product = _product(settings.scaling, emulate=emulate)
    wrapper = partial(forward_in_fp8, layer.forward, layer, product, settings.alignment)
    return update_wrapper(wrapper, layer.forward, updated=())


def forward_in_fp8(
    replaced: Callable[..., Any], layer: nn.Linear, product: Product, alignment: int, input: Tensor
) -> Any:
    device = input.device.type
    if scope.left_alone or not (torch.is_autocast_enabled(device) and input.numel()):
        return replaced(input)
    rows = input.reshape(-1, input.shape[-1]).bfloat16()
    count = math.prod(input.shape[:-1])
    if count % alignment:  # the weight's gradient is a sum over the rows
        rows = nn.functional.pad(rows, (0, 0, 0, -count % alignment))
    with torch.autocast(device, enabled=False), _outside_inference_mode():
        output = product(rows, layer.weight)
    output = (output[:count] if count % alignment else output).view(*input.shape[:-1], -1)
    # torchao returns a view that may not be changed in place, as by ReLU(inplace=True).
    return output.clone() if layer.bias is None else output + layer.bias.bfloat16()


@contextmanager
def _outside_inference_mode() -> Iterator[None]:
    """In it, torchao's rowwise tensors meet ops that they do not know."""
    if torch.compiler.is_compiling() or not torch.is_inference_mode_enabled():
        yield
        return
    with torch.inference_mode(False), torch.no_grad():
        yield


@cache
def _product(scaling: Scaling, *, emulate: bool) -> Product:
    product = _mx_product(emulate) if scaling == "mxfp8" else _float8_product(scaling, emulate)
    if not emulate:
        return product
    # An estimate must see the real kernels. mxfp8's need a GPU, and cost about what rowwise's do.
    counted = _float8_product("rowwise" if scaling == "mxfp8" else scaling, emulate=False)
    return partial(_counted_or_emulated, counted, product)


def _counted_or_emulated(counted: Product, emulated: Product, *operands: Tensor) -> Tensor:
    return (counted if is_counted() else emulated)(*operands)


def _float8_product(scaling: str, emulate: bool) -> Product:
    from torchao.float8 import Float8LinearConfig
    from torchao.float8.float8_linear import Float8Linear, matmul_with_hp_or_float8_args

    config = replace(Float8LinearConfig.from_recipe_name(scaling), emulate=emulate)
    kernels = Float8Linear(1, 1, config=config, device="meta").linear_mm_config
    return partial(_float8_matmul, matmul_with_hp_or_float8_args, kernels, config)


def _float8_matmul(matmul: Any, kernels: Any, config: Any, rows: Tensor, weight: Tensor) -> Tensor:
    output: Tensor = matmul.apply(rows, weight.t(), kernels, config)
    return output


def _mx_product(emulate: bool) -> Product:
    from torchao.prototype.moe_training.mxfp8_linear import _to_mxfp8_then_scaled_mm
    from torchao.prototype.mx_formats.config import ScaleCalculationMode
    from torchao.quantization.quantize_.common import KernelPreference

    kernels = KernelPreference.EMULATED if emulate else KernelPreference.AUTO
    return partial(_mx_matmul, _to_mxfp8_then_scaled_mm, kernels, ScaleCalculationMode.RCEIL)


def _mx_matmul(matmul: Any, kernels: Any, rounding: Any, rows: Tensor, weight: Tensor) -> Tensor:
    output: Tensor = matmul(rows, weight.bfloat16(), kernels, rounding)
    return output
