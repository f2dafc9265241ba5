"""Making one of a script's passes again, without the script and without disturbing it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from autoprec.core.user_code import calling
from autoprec.frontends.script.collectives import collectives
from autoprec.frontends.script.graph import Constant, Node, Output, Results, Source, nodes_behind
from autoprec.frontends.script.hooks import Hooks
from autoprec.frontends.script.model_calls import Handling, ScriptLayout
from autoprec.recipes.recipe import Recipe
from autoprec.step.layout import Layout
from autoprec.step.own_form import in_own_form
from autoprec.step.precision import Precision
from autoprec.tensors.batches import batch_size, copy_to, listed_samples
from autoprec.tensors.ops import tensors_of
from autoprec.tensors.random_state import RandomState
from autoprec.torch_compat.internals import buffer_slots, swap_insides
from autoprec.torch_compat.patching import Patches
from autoprec.trials.replayable import StepKind

_MASKED = -1e4


@dataclass(eq=False)
class ScriptStep:
    """Implements `ReplayableStep`. Its batch is the list of its graph's constants."""

    hooks: Hooks
    precision: Precision
    kind: StepKind
    outputs: Sequence[Output]
    """The loss. Where there is none to replay, models' results."""
    is_loss: bool
    position: int | None
    report_passes: Callable[[int], None]
    frozen: frozenset[Tensor] = frozenset()
    """The weights that took no gradient at the time."""
    cotangents: dict[Output, Tensor] = field(default_factory=dict)
    """The gradients that the loss gave those results. Without them, their means stand in for it."""

    @cached_property
    def nodes(self) -> list[Node]:
        return nodes_behind(self.outputs)

    @cached_property
    def constants(self) -> list[Constant]:
        sources = (source for node in self.nodes for source in node.sources.values())
        return list(dict.fromkeys(s for s in sources if isinstance(s, Constant)))

    @property
    def batch(self) -> list[Tensor]:
        return [constant.value for constant in self.constants]

    @property
    def batch_size(self) -> int:
        calls = (node for node in self.nodes if isinstance(node.function, nn.Module))
        listed = (listed_samples([*c.arguments[0], *c.arguments[1].values()]) for c in calls)
        return next(filter(None, listed), None) or batch_size(self.batch)

    def prepare(self) -> list[Tensor]:
        return [copy_to(value, value.device) for value in self.batch]

    def forward(self, batch: Any, layout: Layout | None = None) -> Tensor:
        given = dict(zip(self.constants, batch, strict=True))
        results: dict[Node, Results] = {}

        def value_of(source: Source) -> Tensor:
            if isinstance(source, Constant):
                value: Tensor = given[source]
                device = source.value.device
                return value if value.device == device else value.to(device)
            if isinstance(source, Tensor):  # the script reads a weight, and gets it as its own
                return in_own_form(source)
            return results[source.node][source.key]

        for weight in self._weights:
            if weight.requires_grad == (weight in self.frozen):
                weight.requires_grad_(not weight.requires_grad)
        # It stays for the backward pass, in which checkpointing calls modules again.
        layout = layout or self.precision.layout
        if not isinstance(layout, ScriptLayout):  # strict fp32, which has cast every weight
            layout = ScriptLayout(Recipe(), self.hooks.models)
        self.hooks.borrowed = layout
        wants_gradients = torch.is_grad_enabled() or self._takes_a_gradient
        with calling("the script's forward pass"):
            for node in self.nodes:
                with torch.set_grad_enabled(node.with_gradients and wants_gradients):
                    self.hooks.replayed = node.handling
                    results[node] = node.run(value_of, layout.device)
        if self.is_loss:
            return value_of(self.outputs[0]).reshape(())
        if self.cotangents:
            products = (value_of(output) * found for output, found in self.cotangents.items())
            return torch.stack([product.real.float().sum() for product in products]).sum()
        returned = (
            t for node, _ in self.outputs for k, t in results[node].items() if type(k) is int
        )
        floats = (tensor for tensor in tensors_of(list(returned)) if tensor.is_floating_point())
        means = (tensor.clamp(min=_MASKED).mean() for tensor in floats)
        return sum(means, torch.zeros((), requires_grad=torch.is_grad_enabled()))

    def report(self, passes: int) -> None:
        self.report_passes(passes)

    @cached_property
    def _weights(self) -> list[Tensor]:
        return [w for w in self.precision.model.parameters() if w.is_floating_point()]

    @cached_property
    def _takes_a_gradient(self) -> bool:
        """As a gradient penalty does, in the forward pass."""
        return any(node.function is torch.autograd.grad for node in self.nodes)


@contextmanager
def set_aside(hooks: Hooks) -> Iterator[None]:
    """The script is in the middle of a step. Let replays do as they like, and hide it all after.

    Each weight keeps its identity and its memory, but gets a new self underneath. Its gradient,
    the graphs that use it and DDP's hooks all stay with the old one.
    """
    models, device = hooks.models, hooks.precision.layout.device
    with ExitStack() as undo:
        undo.enter_context(torch.inference_mode(False))
        undo.enter_context(torch.enable_grad())
        undo.callback(RandomState.capture(device).restore, device)
        for module in models.modules():
            if module is not models:
                _keep_attributes(module, undo)
        weights = [(weight, weight.detach()) for weight in models.parameters()]
        buffers = [(buffer, buffer.detach().clone()) for buffer in models.buffers()]
        for tensor, other in (*weights, *buffers):
            if not tensor.is_inference():
                swap_insides(tensor, other.requires_grad_(tensor.requires_grad))
                undo.callback(swap_insides, tensor, other)
        patches = undo.enter_context(Patches())
        patches.set_attribute(hooks, "replaying", True)
        patches.set_attribute(hooks, "borrowed", None)
        patches.set_attribute(hooks, "replayed", Handling())
        patches.set_attribute(hooks, "_outermost", hooks._outermost.copy())
        undo.enter_context(collectives.alone())
        yield


def _keep_attributes(module: nn.Module, undo: ExitStack) -> None:
    undo.callback(vars(module).update, dict(vars(module)))
    undo.callback(vars(module).clear)
    for name, buffer in buffer_slots(module).items():
        undo.callback(buffer_slots(module).__setitem__, name, buffer)
    for value in vars(module).values():
        if isinstance(value, torch.Generator):
            undo.callback(value.set_state, value.get_state())
