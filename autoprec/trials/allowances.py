"""How a script's reference departs from plain fp32, where that cannot run."""

from enum import IntEnum

from autoprec.core.records import Record


class Saving(IntEnum):
    """Of a device's memory. Each includes the one before it."""

    NONE = 0
    ACTIVATIONS_ON_HOST = 1
    WEIGHTS_AS_LOADED = 2


_SAVINGS = {
    Saving.ACTIVATIONS_ON_HOST: "the reference kept its activations in host memory",
    Saving.WEIGHTS_AS_LOADED: (
        "the reference kept its weights, gradients and optimizer in the script's 16 bits, and "
        "computed in fp32 one op at a time"
    ),
}


class Allowances(Record):
    half_only: tuple[str, ...] = ()
    """Kernels that take only 16 bits."""
    saving: Saving = Saving.NONE

    @property
    def notes(self) -> list[str]:
        found = [f"fp32 does not fit in memory, so {_SAVINGS[self.saving]}."] if self.saving else []
        if self.half_only:
            names = ", ".join(self.half_only)
            found.append(f"The reference ran in fp32 around {names}, which takes only 16 bits.")
        return found
