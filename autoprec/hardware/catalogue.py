"""The GPUs that `--target` can answer for. Their figures and sources are in gpus.csv."""

import csv
import re
from difflib import SequenceMatcher
from functools import cache
from importlib.resources import files
from typing import Literal

from autoprec.core.errors import AutoprecError
from autoprec.core.records import Record
from autoprec.hardware import support
from autoprec.hardware.devices import Hardware

_BRANDS = frozenset({"nvidia", "tesla", "geforce", "quadro"})
_DETAIL = re.compile(r"[rg]tx|sxm\d?|pcie|hbm\d|\d+gb|blackwell|workstation|edition")


class Gpu(Record):
    """A card's published peaks: dense, and for 16-bit inputs with fp32 accumulation."""

    id: str
    name: str
    other_name: str | None = None
    """Another board with the same figures."""
    compute_capability: str
    fp32_tflops: float
    tf32_tflops: float | None = None
    fp16_tflops: float | None = None
    bf16_tflops: float | None = None
    fp8_tflops: float | None = None
    """These four are Tensor Core rates: None where the card has none for that format."""
    sustained_share: float = 1.0
    """Of those rates, what a board with little power for its chip keeps up."""
    memory_gb_s: float
    memory_gib: float
    link: str
    network: str
    """These two name the usual links within a machine and between machines, in links.csv."""
    evidence: Literal["vendor_copy", "secondary", "derived"]
    sources: str
    remarks: str = ""

    @property
    def capability(self) -> support.Capability:
        major, minor = self.compute_capability.split(".")
        return int(major), int(minor)

    @property
    def names(self) -> tuple[str, ...]:
        return (self.name, self.other_name) if self.other_name else (self.name,)

    def describe(self) -> Hardware:
        return Hardware(
            name=self.name,
            kind="cuda",
            label=self.id,
            compute_capability=self.compute_capability,
            tensor_cores=support.has_tensor_cores(self.name, self.capability),
            memory_gib=self.memory_gib,
            precisions=support.nvidia_modes(self.name, self.capability),
            notes=support.nvidia_notes(self.name, self.capability),
        )


class Interconnect(Record):
    id: str
    gb_s: float
    """In one direction."""
    sources: str
    remarks: str = ""


@cache
def all_gpus() -> tuple[Gpu, ...]:
    return tuple(map(Gpu.model_validate, _rows("gpus.csv")))


@cache
def find_link(name: str) -> Interconnect:
    return next(Interconnect.model_validate(row) for row in _rows("links.csv") if row["id"] == name)


def _rows(name: str) -> list[dict[str, str]]:
    lines = files("autoprec.hardware").joinpath(name).read_text("utf-8").splitlines()
    return [{key: value for key, value in row.items() if value} for row in csv.DictReader(lines)]


def find_gpu(name: str) -> Gpu:
    """The card that a person means. Details may be left out, but none may be wrong."""
    asked = _words(name)
    # Of two boards with one chip, the usual one is listed first and so answers to the bare name.
    for gpu in all_gpus():
        details = _words(gpu.id) | {f"{gpu.memory_gib:g}gb"}
        for words in map(_words, gpu.names):
            essential = {word for word in words if not _DETAIL.fullmatch(word)}
            boards = {"sxm"} if any(word.startswith("sxm") for word in words) else set()
            if essential <= asked <= words | details | boards:
                return gpu
    raise AutoprecError(
        f"'{name}' does not name one GPU in the catalogue; the nearest are "
        f"{', '.join(gpu.id for gpu in _nearest(name))}. "
        f"The catalogue has {', '.join(gpu.id for gpu in all_gpus())}"
    )


def match_gpu(device_name: str) -> Gpu | None:
    """The card that a driver reports. Strict: a 3090 Ti is no 3090, nor an H100 PCIe an SXM."""
    reported = _words(device_name)
    return next((gpu for gpu in all_gpus() if reported in map(_words, gpu.names)), None)


def label_for(device_name: str) -> str:
    """The catalogue's id, or else a name that is safe for a folder."""
    if gpu := match_gpu(device_name):
        return gpu.id
    words = re.findall(r"[a-z0-9]+", device_name.lower())
    return "-".join(word for word in words if word not in _BRANDS) or "gpu"


def _words(name: str) -> frozenset[str]:
    text = re.sub(r"(\d)[ _-]*gi?b\b", r"\1gb", name.lower())
    text = re.sub(
        r"(nvidia|tesla|geforce|[rg]tx|sxm\d?|pcie|nvl|pro(?=\d)|(?<=\d)ti\b)", r" \1 ", text
    )
    return frozenset(re.findall(r"[a-z0-9]+", text)) - _BRANDS


def _nearest(name: str) -> list[Gpu]:
    asked = _words(name)
    compact = label_for(name).replace("-", "")

    def likeness(gpu: Gpu) -> float:
        shared = [word for word in asked & _words(gpu.name) if not _DETAIL.fullmatch(word)]
        return (
            len(shared)
            + compact.startswith(gpu.id)
            + SequenceMatcher(None, compact, gpu.id).ratio()
        )

    return sorted(all_gpus(), key=likeness, reverse=True)[:3]
