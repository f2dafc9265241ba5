"""The work and the memory of one counted training step."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

from autoprec.core.records import Record

Arithmetic = Literal["fp64", "fp32", "tf32", "fp16", "bf16", "fp8"]
Kind = Literal[
    "matmul",
    "rowwise_matmul",  # in fp8, with a scale for each row and column
    "convolution",
    "depthwise",  # a convolution with one input channel to each filter
    "attention",
    "rnn",
    "pointwise",  # over operands that are all laid out alike
    "strided",  # pointwise, but with an address to work out for each value
    "reduction",
    "norm",  # a softmax, or a layer or group norm
    "batch_norm",
    "pooling",
    "fused",  # what torch.compile makes of several ops
]
Axis = Literal["copies", "rows", "columns", "depth"]


class Size(NamedTuple):
    """An amount in two parts, so that it can be told for another batch size."""

    fixed: float = 0
    """Weights, their gradients, optimizer state, and work on those alone."""
    batched: float = 0
    """What grows in proportion to the batch."""

    @property
    def total(self) -> float:
        return self.fixed + self.batched

    @staticmethod
    def sum(sizes: Iterable["Size"]) -> "Size":
        return Size(*map(sum, zip(*sizes, strict=True)))

    def scaled(self, factor: float) -> "Size":
        return Size(self.fixed, self.batched * factor)


class Matmul(NamedTuple):
    """Products of a `rows` by `depth` matrix with a `depth` by `columns` one."""

    rows: float
    columns: float
    depth: float
    copies: float = 1
    batch_axis: Axis | None = None
    """The size that grows with the batch."""

    @property
    def flops(self) -> float:
        return 2.0 * self.copies * self.rows * self.columns * self.depth

    def scaled(self, factor: float) -> "Matmul":
        if self.batch_axis is None:
            return self
        return self._replace(**{self.batch_axis: factor * getattr(self, self.batch_axis)})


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
    """Any FLOPs of its are the optimizer's, as in Muon, whose dtype no precision mode decides."""
    launches: int = 1
    """An op over a list of tensors, or over an RNN's time steps, needs several."""
    waits: bool = False
    """The host waits for its result."""
    kind: Kind = "pointwise"
    values: Size = Size()
    """How many its largest tensor holds; for attention, how many scores it computes."""
    matmuls: tuple[Matmul, ...] = ()
    """The products that the device computes for its `flops`."""
    aligned: bool = True
    """Each row of its matrices, or each pixel's channels, starts on a multiple of 16 bytes."""
    channels_last: bool = False
    compiled: bool = False
    """torch.compile's code launches it."""
    host_ops: int = 0
    """What only the host works on, since the last kernel: views, and each tensor of a list."""

    def scaled(self, factor: float) -> "Kernel":
        return self._replace(
            traffic=self.traffic.scaled(factor),
            flops=self.flops.scaled(factor),
            values=self.values.scaled(factor),
            matmuls=tuple(matmul.scaled(factor) for matmul in self.matmuls),
        )


class Collective(NamedTuple):
    """A step's all-gathers or reduce-scatters among the same ranks."""

    nbytes: int
    """Of the whole tensors, in all."""
    calls: int
    ranks: int
    per_machine: int


class OpCounts(Record):
    batch_size: int
    kernels: tuple[Kernel, ...]
    """In the order they ran."""
    live_bytes: tuple[Size, ...]
    """The bytes of live tensors at each moment that is the peak for some batch size."""
    collectives: tuple[Collective, ...] = ()
    sample_tokens: int | None = None

    @property
    def flops(self) -> float:
        """Of the forward and backward passes."""
        return sum(kernel.flops.total for kernel in self.kernels if not kernel.in_update)

    @property
    def reduced_share(self) -> float:
        """The share of `flops` in a format below fp32."""
        reduced = (k for k in self.kernels if k.arithmetic not in ("fp64", "fp32"))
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
        return self.replace(
            batch_size=batch_size,
            kernels=tuple(kernel.scaled(factor) for kernel in self.kernels),
            live_bytes=tuple(size.scaled(factor) for size in self.live_bytes),
        )
