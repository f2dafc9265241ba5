"""Loss scaling.

torch's GradScaler refuses fp16 gradients, hides skipped steps behind fused optimizers and can
shrink its scale to zero. This one follows the same schedule without those traps.
"""

from typing import Any

from autoprec.core.recipe import LossScale

_SMALLEST_SCALE = 2.0**-24
_LARGEST_SCALE = 2.0**64


class Scaler:
    def __init__(self, settings: LossScale) -> None:
        self.settings = settings
        self.scale = settings.init
        self._clean_steps = 0

    @property
    def collapsed(self) -> bool:
        return self.scale < self.settings.collapse_point

    def record(self, *, overflowed: bool) -> None:
        if not self.settings.dynamic:
            return
        self._clean_steps = 0 if overflowed else self._clean_steps + 1
        if overflowed:
            self.scale = max(self.scale / 2, _SMALLEST_SCALE)
        elif self._clean_steps >= self.settings.growth_interval:
            self.scale = min(self.scale * 2, _LARGEST_SCALE)
            self._clean_steps = 0

    def state_dict(self) -> dict[str, Any]:
        return {"scale": self.scale, "clean_steps": self._clean_steps}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.scale, self._clean_steps = state["scale"], state["clean_steps"]
