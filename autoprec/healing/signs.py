"""Cheap signs that a run is no longer what the last audit saw."""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence

import torch
from torch import Tensor

from autoprec.tensors.ops import read_all, read_later
from autoprec.torch_compat import bulk
from autoprec.torch_compat.dtensors import local
from autoprec.torch_compat.internals import version_of

_LONGER = 2.0
_MOST_SHAPES = 1024
_QUICK, _SLOW, _SETTLING_STEPS = 0.1, 0.02, 20
_LOSS_DEVIATIONS, _LOSS_SHARE = 2.0, 0.25
_GLANCE_EVERY = 23  # a prime, so that it does not keep missing one of two data sets
_LARGER_INPUT, _OTHER_GRADIENT, _MAGNIFIED = 4.0, 16.0, 16.0


class LossLevel:
    """A smoothed loss, and how far single losses stray from it."""

    def __init__(self) -> None:
        self.mean, self.deviation, self.count = math.nan, 0.0, 0

    @property
    def is_settled(self) -> bool:
        return self.count >= _SETTLING_STEPS

    def add(self, loss: float) -> None:
        if math.isfinite(loss):
            self.count += 1
            off = loss - self.mean if self.count > 1 else 0.0
            self.mean = self.mean + max(_QUICK, 1 / self.count) * off if self.count > 1 else loss
            self.deviation += max(_SLOW, 1 / self.count) * (abs(off) - self.deviation)


class Signs:
    def __init__(self) -> None:
        self._shapes: set[Hashable] = set()
        self._longest: dict[Hashable, list[int]] = {}
        self._loss, self._lowest_loss = LossLevel(), math.inf
        self._inputs: list[Tensor] | None = None
        """Their peaks, on a step that is glanced at."""
        self._unread: Callable[[], list[float]] | None = None
        self._largest_input, self._gradient = 0.0, 0.0
        self._left: dict[int, tuple[int, float]] = {}
        self._was_audited = True

    @property
    def is_glancing(self) -> bool:
        return self._inputs is not None

    def reset(self) -> None:
        """An audit has passed, or has led to a repair."""
        self._lowest_loss, self._was_audited = math.inf, True

    def is_new(self, kind: Hashable, arguments: Sequence[Tensor]) -> bool:
        """A call of another kind, or on far longer inputs, than any before it."""
        if self._inputs is not None:
            dense = (t for t in arguments if t.layout == torch.strided and not t.is_nested)
            self._inputs += [_peak(tensor) for tensor in dense if tensor.numel()]
        shapes = [() if tensor.is_nested else tensor.shape for tensor in arguments]
        if (key := (kind, *shapes)) in self._shapes:
            return False
        if len(self._shapes) == _MOST_SHAPES:
            self._shapes.clear()
        self._shapes.add(key)
        sizes = [size for shape in shapes for size in shape]
        longest = self._longest.get(place := (kind, len(sizes)))
        if longest is not None and all(
            size <= _LONGER * most for size, most in zip(sizes, longest, strict=True)
        ):
            return False
        self._longest[place] = list(map(max, sizes, longest or sizes))
        return True

    def has_loss_risen(self, loss: float) -> bool:
        """At a jump, or by a long creep."""
        level = self._loss
        level.add(loss)
        if not level.is_settled:
            return False
        lowest = self._lowest_loss = min(self._lowest_loss, level.mean)
        return level.mean - lowest > max(
            _LOSS_DEVIATIONS * level.deviation, _LOSS_SHARE * abs(lowest)
        )

    def note_gradients(self, gradients: list[Tensor]) -> None:
        """As an audited backward pass has left them."""
        self._left = {id(g): (version_of(g), peak) for g, peak in _with_peaks(gradients)}

    def were_magnified(self, gradients: Callable[[], list[Tensor]]) -> bool:
        """By the script since then, as when it normalises them, or undoes a scale of its own."""
        if not (left := self._left):
            return False
        self._left = {}
        written = [g for g in gradients() if id(g) in left and left[id(g)][0] != version_of(g)]
        pairs = [(left[id(g)][1], peak) for g, peak in _with_peaks(written)]
        are_all_lost = pairs and not any(before for before, _ in pairs)
        return bool(are_all_lost) or any(now > _MAGNIFIED * before > 0 for before, now in pairs)

    def glance_at(self, gradients: Callable[[], list[Tensor]]) -> None:
        """Before an update. What it sees is read a step later, so that nothing waits."""
        if self._inputs is not None:
            self._unread = read_later([bulk.total_norm(gradients()), *self._inputs])
            self._inputs = None

    def have_sizes_changed(self, steps: int) -> bool:
        """Between steps. Of the inputs, or of the gradients."""
        if steps % _GLANCE_EVERY == 0:
            self._inputs = []
        if self._unread is None or steps % _GLANCE_EVERY != 2:
            return False
        (gradient, *peaks), self._unread = self._unread(), None
        peak = max(filter(math.isfinite, peaks), default=0.0)
        if self._was_audited or not self._gradient:
            self._was_audited, self._largest_input = False, max(self._largest_input, peak)
            self._gradient = gradient if math.isfinite(gradient) else 0.0
            return False
        ratio = gradient / self._gradient if math.isfinite(gradient) else 1.0
        is_alike = 1 / _OTHER_GRADIENT < ratio < _OTHER_GRADIENT
        return peak > _LARGER_INPUT * self._largest_input or not is_alike


def _with_peaks(tensors: list[Tensor]) -> Iterator[tuple[Tensor, float]]:
    dense = [tensor for tensor in tensors if local(tensor).numel() and not tensor.is_sparse]
    return zip(dense, read_all(list(map(_peak, dense))), strict=True)


def _peak(tensor: Tensor) -> Tensor:
    values = local(tensor).detach()
    is_signed = values.dtype.is_signed
    return (values.abs() if is_signed else values.float()).amax().float()
