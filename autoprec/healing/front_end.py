"""What a front end does for the healer."""

from contextlib import AbstractContextManager
from typing import Protocol

from autoprec.recipes.recipe import Recipe
from autoprec.step.precision import Precision
from autoprec.taping.graph import Output
from autoprec.taping.tape import Tape
from autoprec.torch_compat.patching import Patches
from autoprec.trials.replayable import StepKind
from autoprec.trials.taped_step import TapedStep


class Loop(Protocol):
    is_tested: bool
    """Whether trials have compared its recipe with fp32."""

    @property
    def precision(self) -> Precision: ...

    def new_tape(self, patches: Patches) -> Tape:
        """With any `patches` that it needs to see the calls of models."""

    def replayable(self, kind: StepKind, outputs: list[Output], is_loss: bool) -> TapedStep: ...

    def aside(self) -> AbstractContextManager[None]: ...

    def switch_to(self, recipe: Recipe) -> None: ...

    def fall_back(self) -> None:
        """From now on, every call runs as it was written."""
