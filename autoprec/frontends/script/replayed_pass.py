"""Making one of a script's passes again, without the script and without disturbing it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from autoprec.frontends.script.hooks import Hooks
from autoprec.frontends.script.model_calls import ScriptLayout
from autoprec.frontends.script.sharded_layout import layout_for
from autoprec.recipes.recipe import Recipe
from autoprec.step.layout import Layout
from autoprec.taping.graph import Node, Results, Source
from autoprec.taping.handling import Handling
from autoprec.tensors.random_state import RandomState
from autoprec.torch_compat.patching import Patches
from autoprec.trials.aside import model_set_aside
from autoprec.trials.model_state import ModelState
from autoprec.trials.taped_step import TapedStep


@dataclass(eq=False)
class ScriptStep(TapedStep):
    hooks: Hooks = field(kw_only=True)

    def forward(self, batch: Any, layout: Layout | None = None) -> Tensor:
        layout = layout or self.precision.layout
        if not isinstance(layout, ScriptLayout):  # strict fp32, which has cast every weight
            layout = layout_for(Recipe(), self.hooks.models)
        # It stays for the backward pass, in which checkpointing calls modules again.
        self.hooks.borrowed = layout
        return super().forward(batch, layout)

    def run(self, node: Node, value_of: Callable[[Source], Tensor], layout: Layout) -> Results:
        self.hooks.replayed = node.handling
        return super().run(node, value_of, layout)


@contextmanager
def set_aside(hooks: Hooks) -> Iterator[None]:
    """The script is in the middle of a step, and its hooks are to ignore the replays."""
    with model_set_aside(hooks.models, hooks.precision.layout.device), _unhooked(hooks):
        yield


@contextmanager
def through_fsdp(hooks: Hooks) -> Iterator[None]:
    """For replays that all ranks make alike, and that leave real gradients in the shards."""
    device = hooks.precision.layout.device
    state, random_state = ModelState(hooks.models, weights=False), RandomState.capture(device)
    with _unhooked(hooks):
        yield
    state.restore()
    random_state.restore(device)


@contextmanager
def _unhooked(hooks: Hooks) -> Iterator[None]:
    with Patches() as patches:
        patches.set_attribute(hooks, "replaying", True)
        patches.set_attribute(hooks, "borrowed", None)
        patches.set_attribute(hooks, "replayed", Handling())
        patches.set_attribute(hooks, "_outermost", hooks._outermost.copy())
        yield
