"""Getting batches out of `train_data()` and `val_data()`, the same ones for the same seed."""

import time
from collections.abc import Iterable, Iterator, Mapping, Sized
from itertools import count
from typing import Any, Literal, NamedTuple

import torch
from torch.utils.data import DataLoader, Dataset

from autoprec.core.errors import AutoprecError
from autoprec.core.user_code import calling, definition_of
from autoprec.frontends.model_file import lightning_module
from autoprec.jobs.workload import Workload
from autoprec.tensors.batches import copy_to
from autoprec.tensors.random_state import CPU, seed_everything
from autoprec.torch_compat.internals import with_fresh_workers

_END = object()


class Batch(NamedTuple):
    position: int
    """Where it comes in its epoch, from 0."""
    content: Any


class Source:
    """The training or the validation data."""

    def __init__(
        self,
        workload: Workload,
        name: Literal["train_data", "val_data"],
        *,
        seed: int,
        notes: dict[str, str],
        device: torch.device,
    ) -> None:
        """The batches may be drawn on `device`."""
        self._device = device
        self._validates, self._notes = name == "val_data", notes
        # Without val_data(), a DataModule from train_data() has the validation batches too.
        self._name = name if getattr(workload, name) else "train_data"
        self._function = getattr(workload, self._name)
        # One data set for all seeds, which decide only how it is drawn from.
        self._seed = hash((seed, self._name == "val_data")) % 2**32
        self._was_read = False
        self._seconds, self._batches_timed = 0.0, 0
        self.comes_from_lightning = False
        self.data_module: Any = None
        self._unread = self._call()
        self.exists = self._unread is not None
        self.is_list = isinstance(self._unread, list | tuple)
        """A list is in memory already, so it is kept instead of being asked for again."""
        with calling(f"{self._name}()", self._function):
            self.length = _length(self._unread)

    @property
    def named(self) -> str:
        return f"{definition_of(self._function)}{self._name}()"

    @property
    def seconds_per_batch(self) -> float:
        return self._seconds / max(1, self._batches_timed)

    def epochs(self, seed: int) -> Iterator[Iterator[Batch]]:
        batches = self._open()
        for epoch in count():
            if epoch and isinstance(batches, Iterator):
                batches = self._open()
            yield self._read(batches, seed, epoch)

    def _open(self) -> Any:
        batches = self._call() if self._unread is None else self._unread
        self._unread = batches if self.is_list else None
        # The user may return one loader every time.
        return with_fresh_workers(batches) if isinstance(batches, DataLoader) else batches

    def _call(self) -> Any:
        seed_everything(self._seed, self._device)
        with calling(f"{self._name}()", self._function):
            batches = self._function()
            if lightning_module.has_loaders(batches):
                self.comes_from_lightning = True
                if self.data_module is None and not lightning_module.is_module(batches):
                    self.data_module = batches
                batches = lightning_module.loader(batches, self._notes, validation=self._validates)
                if batches is None and self._validates:
                    return None
        if problem := _not_batches(batches):
            raise AutoprecError(f"{self.named} returned {problem}")
        return batches

    def _read(self, batches: Any, seed: int, epoch: int) -> Iterator[Batch]:
        """Each batch is drawn from a seed of its own, whatever the model drew in between."""
        iterator = None
        for position in count():
            own_seed = hash((seed, epoch, position, self._validates)) % 2**32
            if not self.is_list:
                seed_everything(own_seed, self._device)
            with calling(f"{self._name}()", self._function):
                if iterator is None:
                    _seed_own_generators(batches, own_seed)
                    iterator = iter(batches)
                started = time.perf_counter()
                content = next(iterator, _END)
            if content is _END and position == 0:
                again = " the second time; it must start afresh at each call" * self._was_read
                raise AutoprecError(f"{self.named} gave no batches{again}")
            if content is _END:
                return
            self._was_read = True
            if position:  # the first also pays for starting workers
                self._seconds += time.perf_counter() - started
                self._batches_timed += 1
            if not self.is_list:
                # A batch may be a view of a whole shard, a buffer that the next one overwrites, or
                # shared memory that holds a file open.
                with calling(f"copying a batch of {self._name}()", self._function):
                    content = copy_to(content, CPU)
            yield Batch(position, content)


def _length(batches: Any) -> int | None:
    try:
        return len(batches) if isinstance(batches, Sized) else None
    except (TypeError, NotImplementedError):  # a DataLoader over a stream
        return None


def _not_batches(value: Any) -> str | None:
    members = value.values() if isinstance(value, Mapping) else value
    if isinstance(value, list | tuple | Mapping) and any(
        isinstance(member, DataLoader) for member in members
    ):
        return "a collection of DataLoaders; return one, or zip() them"
    if isinstance(value, Iterable) and not isinstance(value, Mapping | str | bytes):
        return None
    kind = type(value).__name__
    if isinstance(value, Dataset):
        return f"a {kind}, which holds samples; wrap it in a DataLoader to get batches"
    return f"{kind}; it must return batches: a list, a DataLoader or a generator"


def _seed_own_generators(batches: Any, seed: int) -> None:
    if isinstance(batches, DataLoader):
        for owner in (batches, batches.sampler, getattr(batches.batch_sampler, "sampler", None)):
            if hasattr(generator := getattr(owner, "generator", None), "manual_seed"):
                generator.manual_seed(seed)  # type: ignore[union-attr]
