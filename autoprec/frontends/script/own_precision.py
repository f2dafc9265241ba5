"""The script's own autocast, GradScaler and TF32 switches: noted, and replaced by the recipe."""

from typing import Any

import torch
from torch import nn
from torch.amp import GradScaler
from torch.utils.weak import WeakIdKeyDictionary

from autoprec.emulation.tf32 import tf32_allowed
from autoprec.frontends.script.own_autocast import OwnAutocast
from autoprec.recipes.modes import Mode
from autoprec.step.own_form import own_dtype
from autoprec.step.precision import Precision
from autoprec.torch_compat.patching import Function, Patches
from autoprec.torch_compat.tf32_switches import allow_tf32

_MIXED = {torch.float16: Mode.FP16_MIXED, torch.bfloat16: Mode.BF16_MIXED}
_TRUE = {torch.float16: Mode.FP16_TRUE, torch.bfloat16: Mode.BF16_TRUE}


class OwnPrecision:
    def __init__(self) -> None:
        self._modes: set[Mode] = {Mode.FP32}
        self.autocast = OwnAutocast(lambda dtype: self.note(_MIXED[dtype]))
        self.frozen_dtypes = WeakIdKeyDictionary()
        """Of the frozen weights that the script keeps in half, which a mixed mode leaves so."""

    @property
    def mode(self) -> Mode:
        """What the script trains in without autoprec."""
        return max(self._modes, key=list(Mode).index)

    def note(self, mode: Mode) -> None:
        self._modes.add(mode)

    def note_framework(self, mode: Mode) -> None:
        self.note(mode)
        if mode.autocasts:
            self.autocast.of_framework = getattr(torch, mode.compute.dtype)

    def note_weights(self, model: nn.Module) -> None:
        dtypes = {own_dtype(weight) for weight in model.parameters() if weight.requires_grad}
        self._modes.update(_TRUE[dtype] for dtype in dtypes & _TRUE.keys())
        for weight in model.parameters():
            if weight.dtype in _TRUE and not weight.requires_grad:
                self.frozen_dtypes.setdefault(weight, weight.dtype)

    def replace_tf32(self, mode: Mode, *, strict: bool = False) -> None:
        if is_on := tf32_allowed("matmul"):
            self.note(Mode.TF32)
        allow_tf32(matmul=is_on and mode is Mode.TF32, convolution=not strict)


def replace_grad_scaler(patches: Patches, precision: Precision) -> None:
    """It does nothing but carry the recipe's scale into checkpoints, and out of them."""

    def wrap_init(init: Function) -> Function:
        def disabled(scaler: Any, *args: Any, **kwargs: Any) -> None:
            init(scaler, *args, **kwargs)
            scaler.was_enabled, scaler._enabled = scaler._enabled, False

        return disabled

    def state_dict(scaler: Any) -> dict[str, Any]:
        if not (precision.scaler or getattr(scaler, "was_enabled", False)):
            return {}
        state = precision.scaler.state_dict() if precision.scaler else {}
        return {
            "scale": state.get("scale", scaler._init_scale if scaler.was_enabled else 1.0),
            "growth_factor": 2.0,
            "backoff_factor": 0.5,
            "growth_interval": getattr(scaler, "_growth_interval", 2000),
            "_growth_tracker": state.get("clean_steps", 0),
        }

    def load_state_dict(scaler: Any, state: dict[str, Any]) -> None:
        if state and precision.scaler and precision.scaler.settings.dynamic:
            own = {"scale": state["scale"], "clean_steps": state["_growth_tracker"]}
            precision.scaler.load_state_dict(own)

    patches.wrap(GradScaler, "__init__", wrap_init)
    patches.set(GradScaler, "state_dict", state_dict)
    patches.set(GradScaler, "load_state_dict", load_state_dict)
