"""The precision modes: which format holds the arithmetic, the weights and the optimizer."""

from enum import Enum
from typing import Annotated, Any, NamedTuple

from pydantic import BeforeValidator

from autoprec.core.errors import suggestion
from autoprec.recipes.formats import BF16, FP16, FP32, TF32, Format


class Mode(str, Enum):
    """Listed from the least intrusive to the most, which is also how ties are broken."""

    FP32 = "fp32"
    TF32 = "tf32"
    BF16_MIXED = "bf16-mixed"
    FP16_MIXED = "fp16-mixed"
    FP16_MASTER = "fp16-master"
    BF16_TRUE = "bf16-true"
    FP16_TRUE = "fp16-true"
    FP8_MIXED = "fp8-mixed"

    def __str__(self) -> str:
        return self.value

    @property
    def compute(self) -> Format:
        return _DEFINITIONS[self].compute

    @property
    def weights(self) -> Format:
        return _DEFINITIONS[self].weights

    @property
    def half(self) -> str | None:
        """The name of the format that it computes in, if that takes a dtype of its own."""
        return None if self.compute.dtype == FP32.dtype else self.compute.name

    @property
    def autocasts(self) -> bool:
        return self.half is not None and not self.half_weights

    @property
    def uses_fp8(self) -> bool:
        """In its linear layers. Everything else is as in bf16-mixed."""
        return self is Mode.FP8_MIXED

    @property
    def half_weights(self) -> bool:
        return self.weights is not FP32

    @property
    def half_optimizer(self) -> bool:
        return _DEFINITIONS[self].optimizer is not FP32

    @property
    def master_weights(self) -> bool:
        """Whether the optimizer steps an fp32 copy of each half-precision weight."""
        return self.half_weights and not self.half_optimizer

    @property
    def can_be_sharded(self) -> bool:
        """FSDP stores the weights itself, and a mixed mode already gathers them in half."""
        return not (self.half_weights or self.uses_fp8)

    @property
    def rounding(self) -> float:
        """The largest relative error of one rounding. In fp32 a model may autocast by itself."""
        return (BF16 if self.compute is FP32 else self.compute).rounding


class _Definition(NamedTuple):
    compute: Format
    weights: Format
    optimizer: Format
    other_names: tuple[str, ...] = ()


_DEFINITIONS = {
    Mode.FP32: _Definition(FP32, FP32, FP32, ("32", "32-true", "float32", "o0")),
    Mode.TF32: _Definition(TF32, FP32, FP32),
    Mode.BF16_MIXED: _Definition(BF16, FP32, FP32, ("bf16", "bfloat16")),
    Mode.FP16_MIXED: _Definition(FP16, FP32, FP32, ("16", "16-mixed", "fp16", "float16", "o1")),
    Mode.FP16_MASTER: _Definition(FP16, FP16, FP32, ("o2",)),
    Mode.BF16_TRUE: _Definition(BF16, BF16, BF16),
    Mode.FP16_TRUE: _Definition(FP16, FP16, FP16, ("16-true", "o3")),
    Mode.FP8_MIXED: _Definition(BF16, FP32, FP32),
}
_BY_NAME = {name: mode for mode in Mode for name in (mode.value, *_DEFINITIONS[mode].other_names)}


def parse_mode(value: Any) -> Mode:
    name = "-".join(str(value).lower().replace("_", " ").split()).removeprefix("apex-")
    if name not in _BY_NAME:
        raise ValueError(
            f"'{value}' is not a precision mode{suggestion(name, _BY_NAME)}; "
            f"choose from {', '.join(Mode)}"
        )
    return _BY_NAME[name]


ModeName = Annotated[Mode, BeforeValidator(parse_mode)]
