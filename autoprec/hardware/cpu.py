"""The CPU's half-precision units."""

import os
import platform
import re
from pathlib import Path

import torch

from autoprec.hardware.devices import Hardware
from autoprec.hardware.support import by_mode, faster_if

_CPUINFO = Path("/proc/cpuinfo")
# Each unit by torch's name for it, with the name to print. The first two of each are x86.
_UNITS = {
    "bf16": {
        "amx_bf16": "AMX-BF16",
        "avx512_bf16": "AVX512-BF16",
        "sve_bf16": "SVE BF16",
        "bf16": "Arm BF16",
    },
    "fp16": {"amx_fp16": "AMX-FP16", "avx512_fp16": "AVX512-FP16", "fp16_arith": "Arm FP16"},
}
_TORCH_NAMES = {"svebf16": "sve_bf16", "asimdhp": "fp16_arith"}
# oneDNN's instruction sets are cumulative: a limit keeps this many of the x86 units.
_X86_UNITS = ("avx512_bf16", "avx512_fp16", "amx_bf16", "amx_fp16")
_KEPT_BY_LIMIT = {
    **dict.fromkeys(("SSE41", "AVX", "AVX2", "AVX2_VNNI", "AVX2_VNNI_2"), 0),
    **dict.fromkeys(("AVX512_CORE", "AVX512_CORE_VNNI"), 0),
    "AVX512_CORE_BF16": 1,
    **dict.fromkeys(("AVX512_CORE_FP16", "AVX10_1_512", "AVX10_2", "AVX10_2_512"), 2),
    **dict.fromkeys(("AVX512_CORE_AMX", "AVX10_1_512_AMX"), 3),
}


def describe_cpu() -> Hardware:
    name, features = _name_and_features()
    limit = os.environ.get("ONEDNN_MAX_CPU_ISA") or os.environ.get("DNNL_MAX_CPU_ISA") or ""
    hidden = set(_X86_UNITS[_KEPT_BY_LIMIT.get(limit.upper(), len(_X86_UNITS)) :])
    notes, has_units = [], {}
    for half, units in _UNITS.items():
        present = [unit for unit in units if unit in (features or ())]
        usable = [unit for unit in present if unit not in hidden]
        has_units[half] = bool(usable)
        if usable:
            notes.append(f"This CPU has {half} units ({', '.join(units[u] for u in usable)}).")
        elif present:
            notes.append(f"ONEDNN_MAX_CPU_ISA={limit} hides this CPU's {half} units.")
        elif features is None:
            notes.append(f"This torch cannot tell whether the CPU has {half} units.")
        else:
            notes.append(f"This CPU has no {half} units: {half} runs, often far slower than fp32.")
    return Hardware(
        name=name or platform.processor() or platform.machine() or "CPU",
        kind="cpu",
        label="cpu",
        precisions=by_mode(fp16=faster_if(has_units["fp16"]), bf16=faster_if(has_units["bf16"])),
        device="cpu",
        notes=tuple(notes),
    )


def _name_and_features() -> tuple[str | None, set[str] | None]:
    if hasattr(torch.cpu, "get_capabilities"):
        found = torch.cpu.get_capabilities()
        return found.get("cpu_name"), {key for key, value in found.items() if value is True}
    try:  # older versions of torch have no public way to ask
        text = _CPUINFO.read_text(errors="replace")
    except OSError:
        return None, None
    name = re.search(r"^model name\s*: *(.+)", text, re.M)
    flags = re.search(r"^(?:flags|Features)\s*:(.*)", text, re.M)
    features = {_TORCH_NAMES.get(flag, flag) for flag in flags[1].split()} if flags else None
    return name[1] if name else None, features
