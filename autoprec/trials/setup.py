"""What a worker is started with."""

from enum import Enum, auto

from autoprec.core.records import Record
from autoprec.hardware.devices import Hardware
from autoprec.jobs.options import Method
from autoprec.jobs.script import Script


class Purpose(Enum):
    TUNE = auto()
    """Under a target, trials take part of each batch if the whole would be slow."""
    CHECK = auto()
    """Trials take as much of each batch as the baseline's did."""
    ESTIMATE = auto()
    """Nothing trains, and large weights are placeholders."""
    ESTIMATE_ON_WEIGHTS = auto()
    """For code that needs their values."""


class Setup(Record):
    """What a worker keeps for its whole life."""

    model_path: str | None = None
    pickled_workload: bytes | None = None
    script: Script | None = None
    scratch: str | None = None
    """For the trials of a script."""
    keep: tuple[str, ...] = ()
    allow_network: tuple[str, ...] = ()
    method: Method = Method()
    purpose: Purpose = Purpose.TUNE
    batch_size: int | None = None
    """For an estimate, in place of the data's own."""
    device: str | None = None
    emulated: Hardware | None = None
    """The GPU whose arithmetic the CPU stands in for."""
    neighbours: int = 1
    """How many workers share this machine's cores."""

    @property
    def chooses_trial_batch(self) -> bool:
        computes = self.purpose in (Purpose.TUNE, Purpose.ESTIMATE_ON_WEIGHTS)
        return computes and self.emulated is not None

    @property
    def only_estimates(self) -> bool:
        return self.purpose in (Purpose.ESTIMATE, Purpose.ESTIMATE_ON_WEIGHTS)
