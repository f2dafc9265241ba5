"""Tensors that get a gradient and are no known weight, such as an adversarial attack's input.

Their gradients must be unscaled too. Only a walk of the whole graph finds them, which is too slow
for every step. So a pass that looks like an earlier one without any is not walked.
"""

from collections.abc import Iterable
from itertools import count

from torch import Tensor

from autoprec.taping.graph import leaves_of
from autoprec.torch_compat.internals import next_node_number

_LOOK_EVERY = 100  # passes, since a tensor may join an op that was there already


class Strays:
    def __init__(self) -> None:
        self._passes_without: set[object] = set()
        self._has_live_inputs, self._nodes = False, 0
        self._passes = count()

    def note_arguments(self, arguments: Iterable[object]) -> None:
        """Of a model's call."""
        for argument in arguments:
            if isinstance(argument, Tensor) and argument.requires_grad:
                self._has_live_inputs = True

    def look_again(self) -> None:
        self._passes_without.clear()

    def of(self, loss: Tensor, site: object, weights: Iterable[Tensor]) -> list[Tensor]:
        """`site` is the script's line that calls `backward`."""
        nodes = next_node_number()
        kind = site, nodes - self._nodes, self._has_live_inputs
        self._has_live_inputs, self._nodes = False, nodes
        if next(self._passes) % _LOOK_EVERY == 0:
            self.look_again()
        if kind in self._passes_without:
            return []
        if not (strays := list(leaves_of(loss) - set(weights))):
            self._passes_without.add(kind)
        return strays
