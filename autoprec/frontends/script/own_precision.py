"""The script's own autocast, GradScaler and TF32 switches: noted, and replaced by the recipe."""

from collections import Counter

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from autoprec.frontends.script.own_autocast import OwnAutocast
from autoprec.recipes.modes import Mode
from autoprec.step.half_base import is_half_base, is_packed
from autoprec.step.own_form import own_dtype
from autoprec.torch_compat.tf32_switches import allow_tf32, tf32_allowed

_MIXED = {torch.float16: Mode.FP16_MIXED, torch.bfloat16: Mode.BF16_MIXED}
_TRUE = {torch.float16: Mode.FP16_TRUE, torch.bfloat16: Mode.BF16_TRUE}


class OwnPrecision:
    def __init__(self) -> None:
        self._modes: set[Mode] = {Mode.FP32}
        self.has_half = False
        self.autocast = OwnAutocast(self.note_dtype)

    @property
    def mode(self) -> Mode:
        """What the script trains in without autoprec."""
        return max(self._modes, key=list(Mode).index)

    def note(self, mode: Mode) -> None:
        self._modes.add(mode)
        self.has_half |= bool(mode.half)

    def note_dtype(self, dtype: torch.dtype | None) -> None:
        """One that the script computes in, with fp32 weights."""
        if dtype in _MIXED:
            self.note(_MIXED[dtype])

    def note_framework(self, mode: Mode) -> None:
        self.note(mode)
        if mode.autocasts:
            self.autocast.of_framework = getattr(torch, mode.compute.dtype)

    def note_weights(self, model: nn.Module) -> None:
        dtypes = {own_dtype(weight) for weight in model.parameters() if weight.requires_grad}
        for dtype in dtypes & _TRUE.keys():
            self.note(_TRUE[dtype])

    def note_base(self, model: nn.Module) -> None:
        """Adapters on a frozen half base compute mostly in its dtype, with no autocast."""
        sizes = Counter[torch.dtype | None]()
        for weight in (w for w in model.parameters() if not (is_lazy(w) or is_packed(w))):
            sizes[weight.dtype if is_half_base(weight, in_fp32=False) else None] += weight.numel()
        self.note_dtype(max(sizes, key=sizes.__getitem__, default=None))

    def replace_tf32(self, mode: Mode, *, strict: bool = False) -> None:
        if is_on := tf32_allowed("matmul"):
            self.note(Mode.TF32)
        allow_tf32(matmul=is_on and mode is Mode.TF32, convolution=not strict)
