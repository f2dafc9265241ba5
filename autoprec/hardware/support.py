"""Which modes a device supports, and why."""

import re
from typing import get_args

from autoprec.hardware.devices import Support
from autoprec.recipes.formats import BF16, FP16, FP32, TF32, Format
from autoprec.recipes.fp8_settings import Scaling
from autoprec.recipes.modes import Mode

Capability = tuple[int, int]

# TU116 and TU117 report compute capability 7.5 like the T4, but were built without Tensor Cores.
_SMALL_TURING = re.compile(r"\b(GTX ?16\d\d|MX ?[45]50|T(400|500|550|600|1000|1200|2000))\b", re.I)


def by_mode(
    *, fp16: Support, bf16: Support, tf32: Support = "unavailable", fp8: Support = "unavailable"
) -> dict[Mode, Support]:
    """Every mode's support, from that of the formats. fp32 is the yardstick."""
    formats: dict[Format, Support] = {FP32: "unaccelerated", TF32: tf32, FP16: fp16, BF16: bf16}
    return {mode: fp8 if mode.uses_fp8 else formats[mode.compute] for mode in Mode}


def faster_if(has_units: bool) -> Support:
    return "accelerated" if has_units else "unaccelerated"


def has_tensor_cores(name: str, capability: Capability) -> bool:
    return capability >= (7, 0) and not (capability == (7, 5) and _SMALL_TURING.search(name))


def fp8_scalings(capability: Capability) -> tuple[Scaling, ...]:
    """torchao has mxfp8 kernels for data-centre Blackwell only."""
    if capability < (8, 9):
        return ()
    return tuple(one for one in get_args(Scaling) if one != "mxfp8" or capability[0] == 10)


def nvidia_modes(name: str, capability: Capability) -> dict[Mode, Support]:
    ampere = capability >= (8, 0)
    return by_mode(
        fp16=faster_if(has_tensor_cores(name, capability)),
        bf16=faster_if(ampere),
        tf32="accelerated" if ampere else "unavailable",
        fp8="accelerated" if fp8_scalings(capability) else "unavailable",
    )


def nvidia_notes(name: str, capability: Capability) -> tuple[str, ...]:
    if scalings := fp8_scalings(capability):
        mx = ", mxfp8 included" if "mxfp8" in scalings else ""
        return (f"The {name} has Tensor Cores for fp16, bf16, TF32 and fp8{mx}.",)
    if capability >= (8, 0):
        return (f"The {name} has Tensor Cores for fp16, bf16 and TF32. fp8 needs capability 8.9.",)
    before_ampere = (
        "Native bf16 and TF32 need compute capability 8.0: "
        "here bf16 arithmetic is emulated and slower than fp32, and there is no TF32."
    )
    if has_tensor_cores(name, capability):
        return f"The {name} has Tensor Cores for fp16 only.", before_ampere
    return (
        f"The {name} has no Tensor Cores, so fp16 saves memory and memory traffic "
        "but no arithmetic.",
        before_ampere,
    )
