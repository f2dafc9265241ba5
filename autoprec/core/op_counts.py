"""The work and the memory of one counted training step."""

from typing import Literal, NamedTuple

from autoprec.core.records import Record

Arithmetic = Literal["fp64", "fp32", "tf32", "fp16", "bf16"]


class Size(NamedTuple):
    """An amount in two parts, so that it can be told for another batch size."""

    fixed: float = 0
    """Weights, their gradients, optimizer state, and work on those alone."""
    batched: float = 0
    """What grows in proportion to the batch."""

    @property
    def total(self) -> float:
        return self.fixed + self.batched

    def scaled(self, factor: float) -> "Size":
        return Size(self.fixed, self.batched * factor)


class Kernel(NamedTuple):
    """One op that gives the device work."""

    op: str
    traffic: Size = Size()
    """Bytes read and written."""
    flops: Size = Size()
    """Of matmul, convolution, attention and RNN work; zero for every other op."""
    arithmetic: Arithmetic = "fp32"
    winograd: bool = False
    """A 3x3 convolution that Winograd's algorithm can do with fewer multiplications."""
    in_update: bool = False
    """Its FLOPs are the optimizer's (Muon, Shampoo), whose dtype no precision mode decides."""
    launches: int = 1
    """An op over a list of tensors, or over an RNN's time steps, needs several."""
    waits: bool = False
    """The host waits for its result."""


class OpCounts(Record):
    batch_size: int
    kernels: tuple[Kernel, ...]
    """In the order they ran."""
    live_bytes: tuple[Size, ...]
    """The bytes of live tensors at each moment that is the peak for some batch size."""

    @property
    def flops(self) -> float:
        """Of the forward and backward passes."""
        return sum(kernel.flops.total for kernel in self.kernels if not kernel.in_update)

    @property
    def reduced_share(self) -> float:
        """The share of `flops` in fp16, bf16 or TF32."""
        reduced = (k for k in self.kernels if k.arithmetic in ("fp16", "bf16", "tf32"))
        return sum(kernel.flops.total for kernel in reduced if not kernel.in_update) / (
            self.flops or 1
        )

    @property
    def peak_bytes(self) -> int:
        """Once training is under way, so with the optimizer's state."""
        return round(max((size.total for size in self.live_bytes), default=0))

    def at_batch_size(self, batch_size: int) -> "OpCounts":
        """The same step with another number of samples."""
        factor = batch_size / self.batch_size
        kernels = (
            kernel._replace(
                traffic=kernel.traffic.scaled(factor), flops=kernel.flops.scaled(factor)
            )
            for kernel in self.kernels
        )
        return self.replace(
            batch_size=batch_size,
            kernels=tuple(kernels),
            live_bytes=tuple(size.scaled(factor) for size in self.live_bytes),
        )
