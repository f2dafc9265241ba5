"""A loss scale's settings and its schedule."""

from pydantic import PositiveInt

from autoprec.core.records import Positive, Record
from autoprec.core.wording import scale


class LossScale(Record):
    """Loss scaling, with the defaults of torch's GradScaler."""

    init: Positive = 65536.0
    """The factor on the loss at the first step."""
    dynamic: bool = True
    """Halve the scale at each overflow and let it grow back, instead of holding it."""
    growth_interval: PositiveInt = 2000
    """The steps without an overflow after which a dynamic scale doubles."""

    def __str__(self) -> str:
        return f"{'' if self.dynamic else 'static '}scale {scale(self.init)}"


# `autoprec show` prints this function's source, so it must stand alone.
def next_loss_scale(scale: float, streak: int, finite: bool, interval: int) -> tuple[float, int]:
    """The scale and the count of clean steps after one more step."""
    if not finite:
        return max(scale / 2, 2.0**-24), 0
    if streak + 1 >= interval:
        return min(scale * 2, 2.0**64), 0
    return scale, streak + 1
