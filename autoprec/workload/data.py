"""The same batches, in the same order, for every run on a seed."""

from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass, field
from itertools import count, islice
from typing import Any, NamedTuple

from autoprec.core.errors import AutoprecError
from autoprec.workload import lightning
from autoprec.workload.batches import size_in_bytes
from autoprec.workload.definition import Workload
from autoprec.workload.randomness import seed_everything
from autoprec.workload.user_code import calling, definition_of

CACHE_BYTES = 256 * 2**20
_HELD_OUT_ONE_IN = 5
_END = object()


class Batch(NamedTuple):
    position: int
    """Where it comes in its epoch, from 0."""
    content: Any


@dataclass
class _Loaded:
    """What has been read for one seed."""

    validation: list[Batch] | None = None
    training: list[Batch] = field(default_factory=list)


class Data:
    def __init__(self, workload: Workload, *, seed: int, val_batches: int) -> None:
        self._workload, self._val_batches = workload, val_batches
        self._loaded: dict[int, _Loaded] = {}
        self._room = CACHE_BYTES
        self._lists: tuple[Any, Any] | None = None
        training, validation = self._sources(seed)
        if isinstance(training, Sequence) and isinstance(validation, Sequence | None):
            self._lists = training, validation  # no seed can change them
        try:
            self.batches_per_epoch = len(training) if isinstance(training, Sized) else None
        except TypeError:  # a DataLoader over a stream
            self.batches_per_epoch = None
        self.held_out = 0
        """How many training batches stand in for validation data."""
        self._skipped = 0
        if validation is None:
            enough = _HELD_OUT_ONE_IN * val_batches
            available = self.batches_per_epoch
            if available is None:
                available = sum(1 for _ in islice(self._read(training, "train_data", seed), enough))
            self.held_out = max(1, min(available, enough) // _HELD_OUT_ONE_IN)
            self._skipped = self.held_out if available > 1 else 0

    @property
    def validates_on_training_data(self) -> bool:
        return self.held_out > self._skipped

    def validation(self, seed: int) -> list[Batch]:
        loaded = self._loaded.setdefault(seed, _Loaded())
        if loaded.validation is not None:
            return loaded.validation
        training, validation = self._sources(seed)
        if self.held_out:
            batches = list(islice(self._read(training, "train_data", seed), self.held_out))
        else:
            batches = list(islice(self._read(validation, "val_data", seed), self._val_batches))
        if self._claim_room(batches):
            loaded.validation = batches
        return batches

    def training(self, seed: int) -> Iterator[Batch]:
        """Endless: the data is cycled."""
        cached = self._loaded.setdefault(seed, _Loaded()).training
        known = len(cached)
        yield from cached[:known]
        for index, batch in enumerate(islice(self._epochs(seed), known, None), known):
            if index == len(cached) and self._claim_room([batch]):
                cached.append(batch)
            yield batch

    def one_epoch(self, seed: int, *, validation: bool) -> Iterator[Batch]:
        """All of the training or validation data, once."""
        source = self._sources(seed)[validation]
        name = "val_data" if validation else "train_data"
        return iter(()) if source is None else self._read(source, name, seed)

    def _claim_room(self, batches: list[Batch]) -> bool:
        size = sum(size_in_bytes(batch.content) for batch in batches)
        if self._lists or not 0 < size <= self._room:
            return False
        self._room -= size
        return True

    def _epochs(self, seed: int) -> Iterator[Batch]:
        source = self._sources(seed)[0]
        for epoch in count():
            if epoch and isinstance(source, Iterator):
                source = self._sources(seed + 1000 * epoch)[0]
            yield from islice(self._read(source, "train_data", seed, epoch), self._skipped, None)

    def _sources(self, seed: int) -> tuple[Any, Any]:
        if self._lists:
            return self._lists
        workload, validation = self._workload, None
        seed_everything(seed)
        with calling("train_data()", workload.train_data):
            training = workload.train_data()
            if lightning.is_data_module(training):
                training, validation = lightning.loaders(training)
        self._require_batches(training, "train_data")
        if workload.val_data:
            with calling("val_data()", workload.val_data):
                validation = workload.val_data()
                if lightning.is_data_module(validation):
                    validation = lightning.loaders(validation)[1]
            self._require_batches(validation, "val_data")
        return training, validation

    def _require_batches(self, source: Any, name: str) -> None:
        if not isinstance(source, Iterable) or isinstance(source, Mapping | str):
            raise AutoprecError(
                f"{self._named(name)} returned {type(source).__name__}; it must return batches: "
                "a list, a DataLoader or a generator"
            )

    def _read(self, source: Any, name: str, seed: int, epoch: int = 0) -> Iterator[Batch]:
        """Each batch is drawn from a seed of its own, whatever the model drew in between."""
        iterator = None
        for position in count():
            if not isinstance(source, Sequence):
                seed_everything(hash((seed, epoch, position, name == "val_data")) % 2**32)
            with calling(f"{name}()"):
                iterator = iter(source) if iterator is None else iterator
                content = next(iterator, _END)
            if content is _END and position == 0:
                again = " the second time; it must start afresh at each call" if epoch else ""
                raise AutoprecError(f"{self._named(name)} gave no batches{again}")
            if content is _END:
                return
            yield Batch(position, content)

    def _named(self, name: str) -> str:
        return f"{definition_of(getattr(self._workload, name))}{name}()"
