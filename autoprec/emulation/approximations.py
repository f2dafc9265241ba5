"""What the emulation only approximates, and what it cannot do at all."""

import re
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FrameType

import torch
from torch import nn

from autoprec.torch_compat.compiler import compiled_call_of, without_compile_wrapper

_NAMES_SHOWN = 3
_CUDA_PACKAGES = frozenset(
    {
        *("triton", "flash_attn", "flash_attn_2_cuda", "flash_attn_interface", "xformers"),
        *("apex", "amp_C", "bitsandbytes", "cupy", "pycuda", "cuda", "transformer_engine"),
        *("mamba_ssm", "causal_conv1d", "liger_kernel", "flashinfer", "tinycudann", "spconv"),
    }
)
_NO_CUDA = re.compile(
    r"not compiled with CUDA|no NVIDIA driver|No CUDA GPUs|CUDA driver|CUDA_HOME|libcuda|nvcc"
    r"|not linked with support for cuda|without ATen_cuda|dummy base class|cudaGetDeviceCount"
    r"|must be (a|on) CUDA|Expected a cuda device|\.is_cuda\(\)|from the 'CUDA' backend"
    r"|Not implemented on (the )?CPU",
    re.IGNORECASE,
)
_NO_CPU_KERNEL = re.compile(r"Could not run '([^']+)' with arguments from the 'CPU' backend")
_REMEDY = "Give the model a plain PyTorch path, or run on a real GPU without --target."

_APPROXIMATED: tuple[tuple[Callable[[nn.Module], bool], str], ...] = (
    (
        lambda module: isinstance(module, nn.RNNBase),
        "cuDNN's RNNs are approximated ({}): inputs, weights and outputs are rounded, but the "
        "state between time steps stays in fp32, so a GPU may lose more over long sequences. "
        "As on a GPU, autocast runs them in fp16 even in bf16-mixed.",
    ),
    (
        lambda module: isinstance(module, nn.LSTMCell | nn.GRUCell),
        "CUDA's fused RNN cells are approximated ({}): each gate is rounded here, where a GPU "
        "rounds only the new state.",
    ),
    (
        lambda module: isinstance(module, torch.jit.ScriptModule),
        "TorchScript is approximated ({}): it applies autocast rules of its own, and fuses ops "
        "differently on a GPU.",
    ),
    (
        lambda module: (
            without_compile_wrapper(module) is not module or bool(compiled_call_of(module))
        ),
        "torch.compile is switched off ({}): on a GPU its fused kernels round less often.",
    ),
)


def approximations(model: nn.Module) -> list[str]:
    """A sentence for each kind of module in the model that is only approximated."""
    sentences = []
    for matches, sentence in _APPROXIMATED:
        if names := list(_outermost(model, matches, "")):
            more = len(names) - _NAMES_SHOWN
            listed = ", ".join(names[:_NAMES_SHOWN]) + (f" and {more} more" if more > 0 else "")
            sentences.append(sentence.format(listed))
    return sentences


def unsupported_kernel(error: BaseException) -> str | None:
    """What the code needed a real GPU for, or None if that is not why it failed."""
    seen = set()
    cause: BaseException | None = error
    while cause is not None and id(cause) not in seen:
        if subject := _needs_gpu(cause):
            return f"{subject} cannot be emulated on the CPU. {_REMEDY}"
        seen.add(id(cause))
        # A context counts only for imports: elsewhere it is an error that the code had handled.
        implicit = cause.__context__ if isinstance(cause, ImportError) else None
        cause = cause.__cause__ or implicit
    return None


def _outermost(module: nn.Module, matches: Callable[[nn.Module], bool], path: str) -> Iterator[str]:
    if matches(module):
        yield path or "the whole model"
        return
    for name, child in module.named_children():
        yield from _outermost(child, matches, f"{path}.{name}" if path else name)


def _needs_gpu(error: BaseException) -> str | None:
    if isinstance(error, ImportError) and error.name:
        package = error.name.partition(".")[0]
        if package in _CUDA_PACKAGES or re.search(r"(^|[._])cuda($|[._])", error.name):
            return f"The CUDA-only package '{package}'"
    if missing := _NO_CPU_KERNEL.search(str(error)):
        return f"The kernel '{missing[1]}', which has no CPU version,"
    frames = list(traceback.walk_tb(error.__traceback__))
    for frame, _ in frames:
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package == "triton":
            kernel = getattr(frame.f_locals.get("self"), "__name__", None)
            return f"The Triton kernel '{kernel}'" if kernel else "A Triton kernel"
        if package in _CUDA_PACKAGES:
            return f"The CUDA-only package '{package}'"
    return _cuda_call(frames) if _NO_CUDA.search(str(error)) else None


def _cuda_call(frames: list[tuple[FrameType, int]]) -> str:
    """Named by the first of torch's CUDA functions that it entered, or else by its line."""
    for frame, _ in frames:
        module, names = frame.f_globals.get("__name__", ""), frame.f_locals
        if module == "torch.utils.cpp_extension" and "name" in names:
            return f"The CUDA extension '{names['name']}'"
        if module.startswith("torch.cuda") and not frame.f_code.co_name.startswith("_lazy"):
            owner = names.get("cls") or (type(names["self"]) if "self" in names else None)
            return f"torch.cuda.{owner.__name__ if owner else frame.f_code.co_name}"
    for frame, line in reversed(frames):
        if frame.f_globals.get("__name__", "").partition(".")[0] not in ("torch", "autoprec"):
            return f"The CUDA call at {Path(frame.f_code.co_filename).name}:{line}"
    return "A CUDA call"
