"""What has become of a model's weights and buffers since a run began."""

import torch
from torch import Tensor, nn

from autoprec.instruments import bulk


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
        return {name: tensor.detach() for name, tensor in named if tensor.is_floating_point()}

    def _sums(self) -> list[float]:
        trained = (weight.detach() for weight in self._model.parameters() if weight.requires_grad)
        return [torch.sum(weight.abs(), dtype=torch.float32).item() for weight in trained]


def _is_finite(tensor: Tensor) -> bool:
    return bool(bulk.total_norm([tensor]).isfinite() or tensor.isfinite().all())
