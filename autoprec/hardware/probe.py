"""Choosing a real device and describing it. Call this in a worker process: it starts CUDA."""

import os
import re
import warnings

import torch

from autoprec.core.errors import AutoprecError
from autoprec.hardware import nvml
from autoprec.hardware.cpu import describe_cpu
from autoprec.hardware.devices import Hardware
from autoprec.hardware.gpu import describe_cuda, describe_mps, wheel_advice
from autoprec.recipes.modes import Mode


def gpu_count() -> int:
    """The CUDA or ROCm devices that this process can see."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # a driver that is too old; `probe_device` explains it
        return torch.cuda.device_count() if torch.cuda.is_available() else 0


def probe_device(device: str | None = None) -> Hardware:
    """What a device supports; by default, the best one that works."""
    if device is None:
        return _best_device()
    named = re.fullmatch(r"(cpu|cuda|mps)(?::(\d+))?", str(device).strip().lower())
    if not named or (named[1] != "cuda" and int(named[2] or 0)):
        raise AutoprecError(
            f"'{device}' is not a device; choose cpu, cuda, cuda:N or mps "
            "(to answer for a GPU by its name, use --target)"
        )
    if named[1] == "cpu":
        return describe_cpu()
    if named[1] == "mps":
        if not torch.backends.mps.is_available():
            raise AutoprecError("there is no mps device: it needs a Mac and a torch built for it")
        return describe_mps()
    index, count = int(named[2] or 0), gpu_count()
    if index >= count:
        raise AutoprecError(f"there is no device '{device}'. {_why_absent(count)}")
    return _describe_started(index)


def _best_device() -> Hardware:
    problems: list[str] = []
    count = gpu_count()
    for index in range(count):  # CUDA lists the fastest card first
        try:
            found = _describe_started(index)
        except AutoprecError as error:
            problems.append(str(error))
            continue
        if _works(found):
            return _also_warning(found, problems)
        problems.append(found.warnings[0])
    if not count and (problem := _unusable_card()):
        problems.append(problem)
    if torch.backends.mps.is_available():
        if _works(found := describe_mps()):
            return _also_warning(found, problems)
        problems.append(found.warnings[0])
    return _also_warning(describe_cpu(), problems)


def _describe_started(index: int) -> Hardware:
    try:
        return describe_cuda(index)
    except (RuntimeError, torch.cuda.DeferredCudaCallError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise AutoprecError(f"CUDA could not start on cuda:{index}: {cause}") from error


def _works(hardware: Hardware) -> bool:
    return hardware.precisions[Mode.FP32] != "unavailable"


def _also_warning(hardware: Hardware, problems: list[str]) -> Hardware:
    return hardware.replace(warnings=(*dict.fromkeys(problems), *hardware.warnings))


def _why_absent(count: int) -> str:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    setting = "" if visible is None else f" with CUDA_VISIBLE_DEVICES='{visible}'"
    if count:
        return f"torch sees only {', '.join(f'cuda:{i}' for i in range(count))}{setting}."
    if problem := _unusable_card():
        return problem
    if torch.version.cuda or torch.version.hip:
        cause = f"torch finds no GPU{setting or ' or no driver'}"
    else:
        cause = f"torch {torch.__version__} is built without CUDA"
    return f"{cause}. To answer for a GPU without having it, use --target."


def _unusable_card() -> str | None:
    """Why torch sees no GPU although the driver does, unless they were hidden on purpose."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is not None and visible.strip() in ("", "-1"):
        return None
    if not (cards := nvml.installed_cards()):
        return None
    name, capability = cards[0]
    if not torch.version.cuda:
        return (
            f"This machine has a GPU ({name}), but torch {torch.__version__} is built without "
            f"CUDA. {wheel_advice(capability)}"
        )
    hint = f"CUDA_VISIBLE_DEVICES='{visible}' may name no card, or " if visible else ""
    return (
        f"This machine has a GPU ({name}), but torch cannot start CUDA: {hint}"
        f"the driver may be too old for CUDA {torch.version.cuda}."
    )
