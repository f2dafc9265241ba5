"""A description of the hardware that an answer is for."""

from typing import Annotated, Literal

from autoprec.core.records import AnyCase, Record
from autoprec.recipes.modes import ModeName

Support = Annotated[Literal["accelerated", "unaccelerated", "unavailable"], AnyCase]


class Hardware(Record):
    """A real device, as probed, or a GPU from the catalogue."""

    name: str
    kind: Annotated[Literal["cuda", "rocm", "mps", "cpu"], AnyCase]
    label: str
    """Short and safe in a folder's name: `t4`, `cpu`."""
    compute_capability: str | None = None
    tensor_cores: bool = False
    memory_gib: float | None = None
    precisions: dict[ModeName, Support]
    device: str | None = None
    """The torch device, such as `cuda:0`. None for a GPU from the catalogue."""
    notes: tuple[str, ...] = ()
    """Why it supports what it does."""
    warnings: tuple[str, ...] = ()
    """What is wrong right now: busy, throttled, no kernels in this torch."""

    @property
    def capability(self) -> tuple[int, int]:
        """(0, 0) for anything but an NVIDIA card."""
        major, minor = (self.compute_capability or "0.0").split(".")
        return int(major), int(minor)

    def is_same_model(self, other: "Hardware") -> bool:
        """Virtual CPUs share a name but differ in units. A mode that only one knows is no clue."""
        shared = self.precisions.keys() & other.precisions.keys()
        alike = all(self.precisions[mode] == other.precisions[mode] for mode in shared)
        return self.name == other.name and alike
