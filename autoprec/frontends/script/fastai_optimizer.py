"""fastai's optimizers are not torch's. Each steps through a torch optimizer that stands for it."""

import copy
import weakref
from typing import Any

from torch.optim import Optimizer

from autoprec.torch_compat.patching import Function, Patches


class FastaiOptimizer(Optimizer):
    def __init__(self, own: Any, stock_step: Function) -> None:
        self._own, self._stock_step = weakref.ref(own), stock_step
        weights = dict.fromkeys(weight for weights in own.param_lists for weight in weights)
        super().__init__(list(weights), {})
        self.follow()

    def follow(self) -> None:
        """Take up the settings that fastai's schedule has reached."""
        own: Any = self._own()
        self.param_groups[:] = [g | {"params": list(g["params"])} for g in own.param_groups]
        self.state = own.state

    def step(self, closure: Any = None) -> Any:
        """On a copy, so that a recipe's settings never reach fastai's schedule."""
        view: Any = copy.copy(self._own())
        view.param_lists = [group["params"] for group in self.param_groups]
        view.hypers = [{k: v for k, v in g.items() if k != "params"} for g in self.param_groups]
        view.state = self.state
        self._stock_step(view)


def install(patches: Patches) -> None:
    stand_ins = weakref.WeakKeyDictionary[Any, FastaiOptimizer]()
    stock_steps: list[Function] = []

    def wrap_init(stock: Function) -> Function:
        def __init__(own: Any, *args: Any, **kwargs: Any) -> None:
            stock(own, *args, **kwargs)
            stand_ins[own] = FastaiOptimizer(own, stock_steps[0])

        return __init__

    def wrap_step(stock: Function) -> Function:
        stock_steps.append(stock)

        def step(own: Any, closure: Any = None) -> None:
            if own not in stand_ins:  # a copy, or one from a pickle
                stand_ins[own] = FastaiOptimizer(own, stock)
            stand_ins[own].follow()
            stock(own, closure) if closure else stand_ins[own].step()

        return step

    patches.wrap("fastai.optimizer:Optimizer.step", wrap_step)
    patches.wrap("fastai.optimizer:Optimizer.__init__", wrap_init)
