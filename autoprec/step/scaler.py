"""Loss scaling, and the rule for skipping a step.

torch's GradScaler refuses fp16 gradients, hides skipped steps behind fused optimizers and can
shrink its scale to zero. This one follows the same schedule without those traps.
"""

import math
from enum import Enum, auto
from typing import Any

from autoprec.recipes.loss_scaling import LossScale, next_loss_scale
from autoprec.verdict.limits import collapse_point


class Scaler:
    def __init__(self, settings: LossScale) -> None:
        self.settings = settings
        self.scale = settings.init
        self._clean_steps = 0

    def record(self, *, overflowed: bool) -> None:
        if self.settings.dynamic:
            self.scale, self._clean_steps = next_loss_scale(
                self.scale, self._clean_steps, not overflowed, self.settings.growth_interval
            )

    def state_dict(self) -> dict[str, Any]:
        return {"scale": self.scale, "clean_steps": self._clean_steps}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.scale, self._clean_steps = state["scale"], state["clean_steps"]


class StepOutcome(Enum):
    """Every outcome but the first skips the update. The last three are faults."""

    UPDATE = auto()
    OVERFLOW = auto()
    """A dynamic scale was too high, and has been lowered."""
    NON_FINITE_LOSS = auto()
    NON_FINITE_GRADIENTS = auto()
    """With no dynamic scale to lower."""
    SCALE_COLLAPSED = auto()


def decide_step(scaler: Scaler | None, gradient_norm: float, loss: float | None) -> StepOutcome:
    """Decide whether to update, and adjust the scale. Without a loss, as GradScaler decides."""
    if loss is not None and not math.isfinite(loss):
        return StepOutcome.NON_FINITE_LOSS  # the scale is not to blame, so it must not pay
    finite = math.isfinite(gradient_norm)
    if scaler:
        scaler.record(overflowed=not finite)
    if finite:
        return StepOutcome.UPDATE
    if not (scaler and scaler.settings.dynamic):
        return StepOutcome.NON_FINITE_GRADIENTS
    collapsed = scaler.scale < collapse_point(scaler.settings)
    return StepOutcome.SCALE_COLLAPSED if collapsed else StepOutcome.OVERFLOW
