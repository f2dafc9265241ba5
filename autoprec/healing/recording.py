"""Taping the few steps of a real run that are to be audited. Any other step pays nothing."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from autoprec.healing.budget import Budget
from autoprec.healing.front_end import Loop
from autoprec.step import ranks
from autoprec.taping.graph import Node, Output
from autoprec.taping.handling import Handling
from autoprec.torch_compat.internals import add_outermost_mode, remove_mode
from autoprec.torch_compat.patching import Patches
from autoprec.trials.replayable import StepKind
from autoprec.trials.taped_step import TapedStep

_CALLS_KEPT_WITHOUT_GRADIENTS = 8
_RECENT_CALLS = 8
_MOST_OPS_OF_A_LOSS = 2000

_open: list["Recording"] = []


class Recording:
    def __init__(self, loop: Loop, budget: Budget) -> None:
        self._loop, self._budget, self._patches = loop, budget, Patches()
        self._calls: list[Node] = []
        self._calls_without_gradients, self._is_open = 0, True
        self.tape = loop.new_tape(self._patches)
        self.tape.spares_compiled = True
        self.tape.patch(self._patches, with_collectives=ranks.is_distributed())
        while _open:  # its `backward` has never come
            _open.pop().close()
        _open.append(self)
        add_outermost_mode(self.tape)

    def close(self) -> bool:
        """False if it cannot yet, as in the middle of a backward pass."""
        if self._is_open and remove_mode(self.tape):
            self._is_open = self.tape.is_on = False
            self._patches.close()
            _open.clear()
        return not self._is_open

    def follow_only_the_loss(self) -> None:
        """No more models will be called, and nothing may come to close it."""
        self._patches.close()
        self.tape.ops_left = _MOST_OPS_OF_A_LOSS

    def call(
        self, module: nn.Module, args: Any, kwargs: Any, how: Handling, run: Callable[[], Any]
    ) -> Any:
        """The outermost call of a model."""
        if not self.tape.is_on:
            return run()
        with self.tape.paused():
            if not torch.is_grad_enabled():
                if how.left_alone:  # its result is the same in every precision
                    return run()
                self._calls_without_gradients += 1
                if self._calls_without_gradients % _CALLS_KEPT_WITHOUT_GRADIENTS == 0:
                    self.tape.cut()
            with self._budget.spending():
                node = self.tape.node_for(module, args, kwargs)
            node.handling = how
            if node.with_gradients:
                self._calls = [*self._calls[-_RECENT_CALLS:], node]
            return self.tape.run(node, args, kwargs, run)

    @contextmanager
    def backward(self, loss: Tensor, scale: float) -> Iterator[TapedStep]:
        """Gives the pass. Where its loss cannot be replayed, its gradients stand in for it."""
        tape, origin = self.tape, self.tape.origin(loss)
        step = self._loop.replayable(StepKind.TRAINING, [origin] if origin else [], True)
        if not origin or any(constant.hides_weights for constant in step.constants):
            outputs = [Output(node, None) for node in self._calls]
            step = self._loop.replayable(StepKind.TRAINING, outputs, False)
            tape.on_gradient = partial(step.keep_cotangent, scale)
        try:
            with tape.paused():
                yield step
        finally:
            tape.on_gradient, self._calls = None, []
            tape.cut()
