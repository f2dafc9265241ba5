"""Going back to a recent good state, after a loss spike that does not recover."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from autoprec.healing.signs import LossLevel
from autoprec.healing.telling import tell
from autoprec.step import ranks
from autoprec.step.buffers import is_writable, put_back
from autoprec.step.half_base import is_frozen_small
from autoprec.step.precision import Precision
from autoprec.tensors.containers import map_leaves
from autoprec.torch_compat.dtensors import local, shaped_like

_SAVE_EVERY = 100
_PATIENCE = 50
_MARGIN = 20  # steps before a spike shows, in which it may already have begun
_DEVIATIONS, _SHARE_OF_LOSS, _SHARE_OF_LEARNING = 4.0, 0.5, 0.2


class _State:
    def __init__(
        self, step: int, loss: float, model: nn.Module, optimizers: Sequence[Optimizer]
    ) -> None:
        self.step, self.loss = step, loss
        weights = (weight for weight in model.parameters() if not is_frozen_small(weight))
        tensors = (*weights, *filter(is_writable, model.buffers()))
        self._tensors = {t: local(t).detach().to("cpu", copy=True) for t in tensors}
        self._states = [
            (optimizer, {w: _saved(own) for w, own in optimizer.state.items()})
            for optimizer in optimizers
        ]

    def is_of(self, optimizers: Sequence[Optimizer]) -> bool:
        return [optimizer for optimizer, _ in self._states] == list(optimizers)

    def restore(self) -> None:
        for tensor, saved in self._tensors.items():
            if local(tensor).shape == saved.shape:
                put_back(local(tensor), saved)
        for optimizer, states in self._states:
            optimizer.state.clear()
            optimizer.state.update({weight: _loaded(own) for weight, own in states.items()})


class Rewinder:
    """The data and the learning-rate schedule go on from where they are."""

    def __init__(self, precision: Precision) -> None:
        self.rewinds, self._precision = 0, precision
        self._states: deque[_State] = deque(maxlen=2)
        self._level, self._first = LossLevel(), math.nan
        self._usual, self._limit = math.inf, math.inf
        self._spike_at: int | None = None
        self._rewound_at = -math.inf

    def hear(self, step: int, loss: float) -> None:
        level = self._level
        level.add(loss)
        if math.isnan(self._first):
            self._first = level.mean
        if not math.isfinite(loss) or level.mean > self._limit:
            self._spike_at = self._spike_at or step
        elif level.is_settled:
            self._spike_at = None
            usual = min(self._usual, level.mean)
            self._usual = usual + (level.mean - usual) / _SAVE_EVERY  # it follows a slow rise
            self._limit = self._usual + max(
                _DEVIATIONS * level.deviation,
                _SHARE_OF_LOSS * abs(self._usual),
                _SHARE_OF_LEARNING * (self._first - self._usual),
            )

    def between_steps(self, step: int) -> None:
        if (news := self._save_or_rewind(step)) and ranks.rank() == 0:
            tell(f"step {step:,}: {news}")

    def _save_or_rewind(self, step: int) -> str | None:
        optimizers, states = self._precision.updater.optimizers, self._states
        if states and not states[-1].is_of(optimizers):  # as in the next fold
            self._start_over()
        if self._spike_at is None:
            if self._level.is_settled and (not states or step >= states[-1].step + _SAVE_EVERY):
                if len(states) == states.maxlen:
                    states.popleft()  # first, so that there are never three
                states.append(_State(step, self._level.mean, self._precision.model, optimizers))
            return None
        if self._spike_at <= self._rewound_at + _MARGIN and step > self._rewound_at + _MARGIN:
            self._start_over()
            return "the loss is as high with the earlier weights, so the data has changed."
        if step < self._spike_at + _PATIENCE:
            return None
        earlier = [state for state in states if state.step <= self._spike_at - _MARGIN]
        if (state := next(reversed(earlier), states[0] if states else None)) is None:
            self._start_over()
            return None
        news = (
            f"the loss has not recovered from its spike at step {self._spike_at:,}, so the weights "
            f"and the optimizer go back to step {state.step:,}."
        )
        state.restore()
        states.clear()
        states.append(state)
        self.rewinds += 1
        self._level.mean, self._spike_at, self._rewound_at = state.loss, None, step
        return news

    def _start_over(self) -> None:
        self._states.clear()
        self._level, self._spike_at = LossLevel(), None
        self._usual, self._limit, self._rewound_at = math.inf, math.inf, -math.inf


def _saved(state: Any) -> Any:
    def save(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf
        values = local(leaf).detach().to("cpu", copy=True)
        return partial(_copy, values, leaf.device, shaped_like(leaf))

    return map_leaves(save, state)


def _loaded(state: Any) -> Any:
    return map_leaves(lambda leaf: leaf() if isinstance(leaf, partial) else leaf, state)


def _copy(values: Tensor, device: torch.device, shape: Callable[[Tensor], Tensor]) -> Tensor:
    return shape(values.to(device, copy=True))
