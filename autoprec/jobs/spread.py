"""How a job is spread over GPUs, and the groups of weights that FSDP gathers, or would."""

from autoprec.core.records import Record


class WeightGroup(Record):
    trained: int
    """How many values."""
    frozen_bytes: int
    stays_gathered: bool = False
    """From its forward pass to its backward pass."""


class Spread(Record):
    groups: tuple[WeightGroup, ...]
    gpus: int = 1
    gpus_per_machine: int = 1
    shards: int = 1
    """Among how many GPUs the weights are divided. The others hold replicas."""
    reduced_bytes: int | None = None
    """Of each value of a gradient that FSDP reduces, if the script says so."""
    copies_gradients: bool = False
    """Into DDP's buckets."""

    @property
    def kind(self) -> str:
        return "FSDP" if self.shards > 1 else "DDP"
