"""The context in which a model file written for CUDA runs on the CPU unchanged."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from autoprec.hardware.devices import Hardware
from autoprec.torch_compat.cuda_on_cpu.gloo import use_gloo
from autoprec.torch_compat.cuda_on_cpu.placement import keep_on_cpu, on_cpu
from autoprec.torch_compat.cuda_on_cpu.stand_in import show_gpu
from autoprec.torch_compat.patching import Function, Patches


@contextmanager
def redirect_cuda(hardware: Hardware, is_user_file: Callable[[str], bool]) -> Iterator[None]:
    """Send what is meant for CUDA to the CPU. Open it before importing the model file.

    Code in files that satisfy `is_user_file` is told that `hardware` is present.
    """
    with Patches() as patches:
        # Compiled code would bypass the emulated kernels. This comes first because it imports
        # Dynamo, which indexes torch's functions.
        patches.enter_context(torch.compiler.set_stance("force_eager"))
        keep_on_cpu(patches)
        show_gpu(patches, hardware, is_user_file)
        use_gloo(patches)
        _share_autocast_state(patches)
        _keep_an_attention_kernel(patches)
        # Uncompiled, it has a backward pass on the CPU all the same.
        patches.set("torch.nn.attention.flex_attention:_validate_device", lambda *tensors: None)
        yield


def _share_autocast_state(patches: Patches) -> None:
    """Make CUDA's autocast state another name for the CPU's.

    `autocast`, `custom_fwd` and checkpointing all go through these accessors.
    """
    patches.callback(torch.set_autocast_dtype, "cpu", torch.get_autocast_dtype("cpu"))
    torch.set_autocast_dtype("cpu", torch.get_autocast_dtype("cuda"))
    for name in ("is_autocast_enabled", "get_autocast_dtype"):
        patches.wrap(f"torch:{name}", _getter)
    for name in ("set_autocast_enabled", "set_autocast_dtype"):
        patches.wrap(f"torch:{name}", _setter)
    patches.wrap("torch:get_autocast_gpu_dtype", lambda _: _getter(torch.get_autocast_dtype))
    patches.wrap("torch:set_autocast_gpu_dtype", lambda _: _setter(torch.set_autocast_dtype))
    patches.wrap("torch.cuda.amp.common:amp_definitely_not_available", lambda _: lambda: False)
    patches.wrap("torch.amp.autocast_mode:_cast", _device_type_second)
    patches.wrap("torch.library:register_autocast", _device_type_second)


def _getter(original: Function) -> Function:
    return lambda device_type="cuda": original(on_cpu(device_type))


def _setter(original: Function) -> Function:
    def setter(*args: Any, **kwargs: Any) -> Any:
        values = [*args, *kwargs.values()]
        device_type, value = values if len(values) > 1 else ("cuda", *values)
        return original(on_cpu(device_type), value)

    return setter


def _device_type_second(original: Function) -> Function:
    return lambda first, device_type, *args, **kwargs: original(
        first, on_cpu(device_type), *args, **kwargs
    )


def _keep_an_attention_kernel(patches: Patches) -> None:
    """`sdpa_kernel` may allow only backends that the CPU lacks."""
    patches.wrap("torch._C:_set_sdp_use_math", lambda original: lambda _: original(True))
