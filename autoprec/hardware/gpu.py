"""A real GPU: what its architecture promises, confirmed by running an op on it."""

import warnings
from importlib.util import find_spec
from typing import Any

import torch

from autoprec.hardware import nvml, support
from autoprec.hardware.catalogue import label_for
from autoprec.hardware.devices import Hardware
from autoprec.recipes.formats import BF16, FP16
from autoprec.recipes.modes import Mode

# AMD's architectures with matrix units (CDNA, and RDNA from the third generation), and with TF32.
_AMD_MATRIX_UNITS = ("gfx908", "gfx90a", "gfx94", "gfx95", "gfx11", "gfx12")
_AMD_TF32 = ("gfx94", "gfx95")
NO_KERNELS = ("no kernel image", "invalid device function", "ARCH_MISMATCH")


def describe_cuda(index: int) -> Hardware:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch's own about a missing architecture; ours says more
        card = torch.cuda.get_device_properties(index)
    common: dict[str, Any] = {
        "name": card.name,
        "label": label_for(card.name),
        "memory_gib": round(card.total_memory / 2**30, 1),
        "device": f"cuda:{index}",
    }
    if torch.version.hip:
        return _describe_rocm(card.gcnArchName.partition(":")[0], common)
    capability = card.major, card.minor
    promised = Hardware(
        kind="cuda",
        compute_capability=f"{card.major}.{card.minor}",
        tensor_cores=support.has_tensor_cores(card.name, capability),
        precisions=support.nvidia_modes(card.name, capability),
        notes=support.nvidia_notes(card.name, capability),
        warnings=tuple(nvml.load_warnings(str(card.uuid))),
        **common,
    )
    found = _confirmed(promised, wheel_advice(capability))
    return found.replace(warnings=(*found.warnings, *nvml.sharing_warnings(str(card.uuid))))


def describe_mps() -> Hardware:
    promised = Hardware(
        name="Apple GPU (MPS)",
        kind="mps",
        label="mps",
        precisions=support.by_mode(fp16="unaccelerated", bf16="unaccelerated"),
        device="mps",
        notes=(
            "MPS does not say whether half precision is faster on this chip; only timing can.",
            "It has no TF32, and bf16 needs macOS 14 or later.",
        ),
    )
    return _confirmed(promised, "Install the current torch for macOS.")


def wheel_advice(capability: support.Capability | None) -> str:
    """Which build of torch has kernels for an NVIDIA card."""
    if capability is None:
        return "Install a CUDA build: https://pytorch.org/get-started/locally/"
    if capability < (5, 0):
        return "No torch from 2.9 on has a wheel for a card this old."
    # CUDA 13 builds start at 7.5, and CUDA 12.6 builds end before Blackwell.
    requirement, build = ('"torch<2.15"', "cu126") if capability < (7, 5) else ("torch", "cu130")
    # Each of these is built for one release of torch, and stops loading beside another.
    packages = " ".join([requirement, *filter(find_spec, ("torchvision", "torchaudio"))])
    return (
        f"Install the {build} wheel: pip install --force-reinstall {packages} "
        f"--index-url https://download.pytorch.org/whl/{build}"
    )


def _describe_rocm(architecture: str, common: dict[str, Any]) -> Hardware:
    # torch reports bf16 on every AMD card, so the architecture decides.
    matrix_units = architecture.startswith(_AMD_MATRIX_UNITS)
    tf32 = architecture.startswith(_AMD_TF32)
    half = support.faster_if(matrix_units)
    formats = "fp16, bf16 and TF32" if tf32 else "fp16 and bf16, and no TF32"
    promised = Hardware(
        kind="rocm",
        tensor_cores=matrix_units,
        precisions=support.by_mode(
            fp16=half, bf16=half, tf32="accelerated" if tf32 else "unavailable"
        ),
        notes=(
            f"AMD's {architecture} has matrix units for {formats}."
            if matrix_units
            else f"AMD's {architecture} is not known to have matrix units.",
            "Load and throttling are not checked on ROCm.",
        ),
        **common,
    )
    return _confirmed(promised, f"Install a ROCm build of torch that lists {architecture}.")


def _confirmed(promised: Hardware, advice: str) -> Hardware:
    """Take back what does not run. For a missing architecture torch only warns at start-up."""
    device = str(promised.device)
    if error := _failure(device, torch.float32):
        if any(sign in error for sign in NO_KERNELS):
            problem = f"torch {torch.__version__} has no kernels for the {promised.name}. {advice}"
        else:
            problem = f"The {promised.name} cannot run a matrix product: {error}"
        return promised.replace(
            precisions=dict.fromkeys(Mode, "unavailable"), warnings=(problem, *promised.warnings)
        )
    precisions, notes = dict(promised.precisions), list(promised.notes)
    for half in (FP16, BF16):
        if error := _failure(device, getattr(torch, half.dtype)):
            precisions.update({mode: "unavailable" for mode in Mode if mode.compute is half})
            notes.append(f"A matrix product in {half} failed here: {error}")
    return promised.replace(precisions=precisions, notes=tuple(notes))


def _failure(device: str, dtype: torch.dtype) -> str | None:
    """Why one of torch's own kernels and a BLAS call do not work there, if they do not."""
    try:
        ones = torch.ones(8, 8, device=device, dtype=dtype)
        total = (ones @ ones).sum().item()
    except (RuntimeError, TypeError) as error:  # MPS refuses a dtype with TypeError
        return str(error).strip().partition("\n")[0] or type(error).__name__
    return None if total == 8**3 else f"it gave {total:g} for {8**3}"
