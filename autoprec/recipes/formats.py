"""The number formats that training can compute in."""

from dataclasses import dataclass
from functools import cache


@dataclass(frozen=True)
class Format:
    name: str
    dtype: str
    """torch's name for the dtype that stores it."""
    mantissa_bits: int
    largest: float
    smallest_normal: float
    needs_scaling: bool = False
    """Its range is so narrow that gradients need a loss scale, and values need watching."""

    def __str__(self) -> str:
        return self.name

    @property
    def smallest(self) -> float:
        """The smallest subnormal number. Half of it rounds to zero."""
        return self.smallest_normal * 2.0**-self.mantissa_bits

    @property
    def rounding(self) -> float:
        """The largest relative error of one rounding."""
        return 2.0 ** -(self.mantissa_bits + 1)


FP32 = Format("fp32", "float32", 23, 3.4028234663852886e38, 2.0**-126)
TF32 = Format("tf32", "float32", 10, 3.4011621342146535e38, 2.0**-126)
BF16 = Format("bf16", "bfloat16", 7, 3.3895313892515355e38, 2.0**-126)
FP16 = Format("fp16", "float16", 10, 65504.0, 2.0**-14, needs_scaling=True)
FP8 = Format("fp8", "float8_e4m3fn", 3, 448.0, 2.0**-6)

_BY_DTYPE = {f"torch.{known.dtype}": known for known in (FP32, BF16, FP16)}


@cache
def format_of(dtype: object) -> Format:
    """Of a torch dtype. Any other, such as float64, holds at least what fp32 does."""
    return _BY_DTYPE.get(str(dtype), FP32)
