"""The seven precision modes."""

from enum import Enum
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator

from autoprec.core.errors import suggestion

FP16_MAX = 65504.0
FP16_SMALLEST_NORMAL = 2.0**-14
FP16_SMALLEST = 2.0**-24


class Mode(str, Enum):
    """Listed from the least intrusive to the most, which is also how ties are broken."""

    FP32 = "fp32"
    TF32 = "tf32"
    BF16_MIXED = "bf16-mixed"
    FP16_MIXED = "fp16-mixed"
    FP16_MASTER = "fp16-master"
    BF16_TRUE = "bf16-true"
    FP16_TRUE = "fp16-true"

    def __str__(self) -> str:
        return self.value

    @property
    def half(self) -> Literal["fp16", "bf16"] | None:
        """The 16-bit format that the mode computes in."""
        if self.value.startswith("fp16"):
            return "fp16"
        return "bf16" if self.value.startswith("bf16") else None

    @property
    def autocasts(self) -> bool:
        return self.value.endswith("-mixed")

    @property
    def half_weights(self) -> bool:
        return self.half is not None and not self.autocasts

    @property
    def half_optimizer(self) -> bool:
        return self.value.endswith("-true")

    @property
    def rounding(self) -> float:
        """The largest relative error of one rounding. In fp32 a model may autocast by itself."""
        return 2.0**-11 if self.half == "fp16" or self is Mode.TF32 else 2.0**-8


_OTHER_NAMES = {
    Mode.FP32: ("32", "32-true", "float32", "o0"),
    Mode.BF16_MIXED: ("bf16", "bfloat16"),
    Mode.FP16_MIXED: ("16", "16-mixed", "fp16", "float16", "o1"),
    Mode.FP16_MASTER: ("o2",),
    Mode.FP16_TRUE: ("16-true", "o3"),
}
_BY_NAME = {name: mode for mode in Mode for name in (mode.value, *_OTHER_NAMES.get(mode, ()))}


def parse_mode(value: Any) -> Mode:
    name = "-".join(str(value).lower().replace("_", " ").split()).removeprefix("apex-")
    if name not in _BY_NAME:
        raise ValueError(
            f"'{value}' is not a precision mode{suggestion(name, _BY_NAME)}; "
            f"choose from {', '.join(Mode)}"
        )
    return _BY_NAME[name]


ModeName = Annotated[Mode, BeforeValidator(parse_mode)]
