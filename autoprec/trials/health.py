"""What has become of a model's weights and buffers since a run began."""

import torch
from torch import Tensor, nn

from autoprec.step.half_base import is_frozen_small, is_packed
from autoprec.step.own_form import is_rounded
from autoprec.step.rounds import rounds
from autoprec.step.small_updates import COMPENSATION
from autoprec.step.updater import Updater
from autoprec.tensors.ops import sample_of
from autoprec.torch_compat import bulk
from autoprec.torch_compat.dtensors import is_sharded, local
from autoprec.trials.model_state import is_matrix
from autoprec.verdict.runs import Movement

_SAMPLE_SIZE = 16_384


class Health:
    def __init__(self, model: nn.Module) -> None:
        self._model = model
        # A buffer may hold a mask's -inf from the start.
        self._watched = {name for name, tensor in self._state().items() if _is_finite(tensor)}
        self._initial_sums = self._sums()

    def non_finite(self) -> list[str]:
        """The weights and buffers that were finite, and no longer are."""
        state = {name: tensor for name, tensor in self._state().items() if name in self._watched}
        if bulk.total_norm(state.values()).isfinite():
            return []
        return [name for name, tensor in state.items() if not _is_finite(tensor)]

    def weights_are_ruined(self) -> bool:
        return not dict(self._model.named_parameters()).keys().isdisjoint(self.non_finite())

    def weights_moved(self) -> bool:
        return self._sums() != self._initial_sums

    def _state(self) -> dict[str, Tensor]:
        named = (*self._model.named_parameters(), *self._model.named_buffers())
        return {
            name: local(t).detach()
            for name, t in named
            if t.is_floating_point() and not is_frozen_small(t)
        }

    def _sums(self) -> list[float]:
        trained = (local(w).detach() for w in self._model.parameters() if w.requires_grad)
        return [torch.sum(weight.abs(), dtype=torch.float32).item() for weight in trained]


def _is_finite(tensor: Tensor) -> bool:
    return bool(bulk.total_norm([tensor]).isfinite() or tensor.isfinite().all())


class MovementTracker:
    """How far each tensor has moved. Every run samples the same positions."""

    def __init__(self, model: nn.Module, updater: Updater) -> None:
        self.records = 0
        self._model, self._updater = model, updater
        self._initial = {name: (t.shape, _sample(t)) for name, t in self._tensors().items()}
        self._distances: dict[str, tuple[float, ...]] = dict.fromkeys(self._initial, ())

    def record(self) -> dict[str, Movement]:
        """Add the present distances to the earlier ones."""
        self.records += 1
        movement, buffers = {}, dict(self._model.named_buffers())
        for name, tensor in self._tensors().items():
            # A cache may have appeared, or grown.
            is_known = name in self._distances and tensor.shape == self._initial[name][0]
            if is_known and not self._wanders(tensor):
                moved = (_sample(tensor) - self._initial[name][1]).nan_to_num(0, 0, 0)
                distances = (*self._distances[name], moved.square().mean().sqrt().item())
                follows = isinstance(tensor, nn.Parameter) and not tensor.requires_grad
                movement[name] = Movement(
                    size=tensor.numel(),
                    is_matrix=is_matrix(tensor),
                    distances=distances,
                    follows=follows,
                    is_buffer=name in buffers,
                    may_stall=name in buffers and self._may_stall(name, tensor),
                )
        self._distances = {name: moved.distances for name, moved in movement.items()}
        return movement

    def _wanders(self, weight: Tensor) -> bool:
        """Under stochastic rounding it does so by design, and only the curve can judge it."""
        updater = self._updater
        if updater.recipe.small_updates != "stochastic" or weight.dtype != torch.bfloat16:
            return False
        has_states = any(optimizer.state for optimizer in updater.optimizers)
        return bool(updater.state_of(weight)) if has_states else weight.requires_grad

    def _may_stall(self, name: str, buffer: Tensor) -> bool:
        """A norm layer's running statistics take steps of a tenth, which 16 bits can hold."""
        owner = name.rpartition(".")[0]
        return is_rounded(buffer) and not hasattr(
            self._model.get_submodule(owner), "track_running_stats"
        )

    def _tensors(self) -> dict[str, Tensor]:
        """Frozen weights and buffers too, since a moving average lives in those."""
        tensors: dict[str, Tensor] = {
            n: w for n, w in self._model.named_parameters() if not is_packed(w)
        }
        for name, weight in list(tensors.items()):
            if (dropped := self._updater.state_of(weight).get(COMPENSATION)) is not None:
                tensors[name] = weight.detach().float() + dropped
        tensors |= dict(self._model.named_buffers())
        return {
            name: tensor
            for name, tensor in tensors.items()
            if tensor.is_floating_point() and tensor.layout == torch.strided and tensor.numel()
        }


def _sample(tensor: Tensor) -> Tensor:
    whole = rounds.whole(tensor) if is_sharded(tensor) else tensor
    return sample_of(whole, _SAMPLE_SIZE).to("cpu").double()
