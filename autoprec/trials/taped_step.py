"""A pass that a tape has recorded, made again without the code that made it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from autoprec.core.user_code import calling
from autoprec.step.gathered import stand_in
from autoprec.step.layout import Layout
from autoprec.step.own_form import in_own_form
from autoprec.step.precision import Precision
from autoprec.taping.graph import Constant, Node, Output, Results, Source, nodes_behind
from autoprec.tensors.batches import batch_size, copy_to, listed_samples
from autoprec.tensors.ops import tensors_of
from autoprec.torch_compat.dtensors import is_sharded
from autoprec.trials.replayable import StepKind

_MASKED = -1e4


@dataclass(eq=False)
class TapedStep:
    """Implements `ReplayableStep`. Its batch is the list of its graph's constants."""

    precision: Precision
    kind: StepKind
    outputs: Sequence[Output]
    """The loss. Where there is none to replay, models' results."""
    is_loss: bool
    position: int | None = None
    report_passes: Callable[[int], None] = lambda passes: None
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

    def may_have_drawn(self, device: torch.device) -> bool:
        """Whether torch has drawn random numbers since its first call of a model began."""
        first = next((node.random for node in self.nodes if node.modes), None)
        return not (first and first.is_current(device))

    def keep_cotangent(self, scale: float, output: Output, gradient: Tensor) -> None:
        if output.node in self.nodes:
            widest = torch.promote_types(gradient.dtype, torch.float32)
            self.cotangents[output] = gradient.detach().to(widest) / scale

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
                return (
                    stand_in(source, torch.float32) if is_sharded(source) else in_own_form(source)
                )
            return results[source.node][source.key]

        for weight in self._weights:
            if weight.requires_grad == (weight in self.frozen):
                weight.requires_grad_(not weight.requires_grad)
        layout = layout or self.precision.layout
        wants_gradients = torch.is_grad_enabled() or self._takes_a_gradient
        with calling("the script's forward pass"):
            for node in self.nodes:
                with torch.set_grad_enabled(node.with_gradients and wants_gradients):
                    results[node] = self.run(node, value_of, layout)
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

    def run(self, node: Node, value_of: Callable[[Source], Tensor], layout: Layout) -> Results:
        """A front end puts the node under the layout."""
        return node.run(value_of, layout.device)

    def report(self, passes: int) -> None:
        self.report_passes(passes)

    @cached_property
    def _weights(self) -> list[Tensor]:
        return [w for w in self.precision.model.parameters() if w.is_floating_point()]

    @cached_property
    def _takes_a_gradient(self) -> bool:
        """As a gradient penalty does, in the forward pass."""
        return any(node.function is torch.autograd.grad for node in self.nodes)


def frozen_weights(model: nn.Module) -> frozenset[Tensor]:
    return frozenset(weight for weight in model.parameters() if not weight.requires_grad)
