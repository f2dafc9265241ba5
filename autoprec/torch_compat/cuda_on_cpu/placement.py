"""Whatever is sent to CUDA stays on the CPU."""

from functools import wraps
from typing import Any

import torch
from torch import Tensor
from torch.utils import _device
from torch.utils.data import DataLoader

from autoprec.torch_compat.patching import Function, Patches

_CPU = torch.device("cpu")
_FACTORIES = (
    *("tensor", "as_tensor", "asarray", "scalar_tensor", "from_file", "eye", "full", "ones"),
    *("zeros", "empty", "empty_strided", "empty_permuted", "arange", "range", "linspace"),
    *("logspace", "rand", "randn", "randint", "randperm", "normal", "tril_indices"),
    *("triu_indices", "bartlett_window", "blackman_window", "hamming_window", "hann_window"),
    *("kaiser_window", "sparse_coo_tensor", "sparse_csr_tensor", "sparse_csc_tensor"),
    *("sparse_bsr_tensor", "sparse_bsc_tensor", "sparse_compressed_tensor", "empty_like"),
    *("full_like", "ones_like", "zeros_like", "rand_like", "randn_like", "randint_like"),
)
_METHODS = ("new_empty", "new_empty_strided", "new_full", "new_ones", "new_tensor", "new_zeros")
_TENSOR_TYPES = ("BFloat16", "Bool", "Byte", "Char", "Double", "Float", "Half", "Int", "Long")


def keep_on_cpu(patches: Patches) -> None:
    # `with torch.device(...)` caches the factories that it knows, and must find the originals.
    _device._device_constructors()
    for owner, names in (("torch", _FACTORIES), ("torch.fft", ("fftfreq", "rfftfreq"))):
        for name in names:
            patches.wrap(f"{owner}:{name}", _factory)
    for name in _METHODS:
        patches.wrap(f"torch:Tensor.{name}", _factory)
    for kind in _TENSOR_TYPES:
        patches.set(f"torch.cuda:{kind}Tensor", getattr(torch, f"{kind}Tensor"))
    patches.wrap("torch:Tensor.to", _device_after_self)
    patches.wrap("torch:Tensor.type", _type)
    patches.wrap("torch:Tensor.cuda", lambda _: _cuda())
    # A lazy weight knows the few methods that it allows by identity.
    lazy = torch.nn.parameter.UninitializedTensorMixin  # type: ignore[attr-defined]
    patches.set(
        "torch.nn.parameter:UninitializedTensorMixin._allowed_methods",
        [*lazy._allowed_methods, Tensor.to, Tensor.cuda],
    )
    for name in ("pin_memory", "record_stream"):
        patches.wrap(f"torch:Tensor.{name}", _unchanged)
    patches.wrap("torch:UntypedStorage.cuda", _unchanged)
    patches.wrap("torch:Generator", lambda real: lambda device="cpu": real(on_cpu(device)))
    patches.wrap("torch.utils._device:DeviceContext.__init__", _device_after_self)
    patches.wrap("torch.serialization:default_restore_location", _device_after_self)
    patches.wrap("torch.utils.data:DataLoader.__init__", _without_pinning)
    patches.replace("transformers.modeling_utils:PreTrainedModel.from_pretrained", _loading_on_cpu)


def on_cpu(device: Any) -> Any:
    """The CPU for any way of naming a CUDA device. Anything else is returned as it is."""
    kind = type(device)
    if kind is torch.device:
        return _CPU if device.type == "cuda" else device
    if kind is int or (isinstance(device, str) and device.partition(":")[0] == "cuda"):
        return "cpu"
    return device


def _factory(original: Function) -> Function:
    def factory(*args: Any, **kwargs: Any) -> Any:
        if "device" in kwargs:
            kwargs["device"] = on_cpu(kwargs["device"])
        kwargs.pop("pin_memory", None)
        return original(*args, **kwargs)

    return factory


def _device_after_self(original: Function) -> Function:
    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if args:
            return original(self, on_cpu(args[0]), *args[1:], **kwargs)
        if "device" in kwargs:
            kwargs["device"] = on_cpu(kwargs["device"])
        return original(self, **kwargs)

    return method


def _type(original: Function) -> Function:
    def type_(self: Tensor, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
        if isinstance(dtype, str):
            dtype = dtype.replace("torch.cuda.", "torch.")
        return original(self, dtype, *args, **kwargs)

    return type_


def _cuda() -> Function:
    def cuda(
        self: Tensor,
        device: Any = None,
        non_blocking: bool = False,
        memory_format: torch.memory_format = torch.preserve_format,
    ) -> Tensor:
        return self.to(device=_CPU, memory_format=memory_format)

    return cuda


def _unchanged(_original: Function) -> Function:
    return lambda self, *_args, **_kwargs: self


def _without_pinning(original: Function) -> Function:
    def init(self: DataLoader[Any], *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        self.pin_memory = False

    return init


def _loading_on_cpu(method: Any) -> Any:
    """Given a CUDA `device_map`, transformers would question the driver."""
    original = method.__func__

    @wraps(original)
    def from_pretrained(*args: Any, **kwargs: Any) -> Any:
        places = kwargs.get("device_map")
        if isinstance(places, dict):
            kwargs["device_map"] = {name: on_cpu(place) for name, place in places.items()}
        elif places is not None:
            kwargs["device_map"] = on_cpu(places)
        return original(*args, **kwargs)

    return classmethod(from_pretrained)
