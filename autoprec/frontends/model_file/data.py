"""The same batches, in the same order, for every run on a seed."""

import hashlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import chain, count, islice

import torch

from autoprec.core.errors import AutoprecError
from autoprec.frontends.model_file.contents import contents_of
from autoprec.frontends.model_file.data_sources import Batch, Source
from autoprec.jobs.workload import Workload
from autoprec.tensors.batches import batch_size, can_split, with_batch_size
from autoprec.tensors.random_state import CPU

__all__ = ["CACHE_BYTES", "Batch", "Data"]

CACHE_BYTES = 256 * 2**20
_HELD_OUT_ONE_IN = 5


@dataclass
class _Series:
    """The training or the validation batches of one seed."""

    seed: int
    checksums: list[int] = field(default_factory=list)
    """Of each batch as it was first read. They outlive the cache."""
    cached: list[Batch] = field(default_factory=list)
    size: int = 0


class Data:
    def __init__(
        self,
        workload: Workload,
        *,
        seed: int,
        val_batches: int,
        cache_bytes: int = CACHE_BYTES,
        device: torch.device = CPU,
    ) -> None:
        self.notes: dict[str, str] = {}
        self.slips = 0
        """How often a batch has come out differently from the first time on its seed."""
        self.samples_kept: int | None = None
        self.whole_batch_size: int | None = None
        """These two are set where trials take only part of each batch."""
        self._val_batches, self._cache_bytes = val_batches, cache_bytes
        self._series: dict[tuple[int, bool], _Series] = {}
        self._first: dict[int, Batch] = {}
        self._opened: dict[int, Iterator[Batch]] = {}
        self._training = Source(workload, "train_data", seed=seed, notes=self.notes, device=device)
        self._validation: Source | None = None
        if workload.val_data or self._training.comes_from_lightning:
            source = Source(workload, "val_data", seed=seed, notes=self.notes, device=device)
            self._validation = source if source.exists else None
        self.batches_per_epoch = self._training.length
        self.data_module = self._training.data_module
        self._held_out = 0
        if self._validation is None:
            self._hold_out(seed)

    @property
    def seconds_per_batch(self) -> float:
        """What loading the training batches has taken so far."""
        return self._training.seconds_per_batch

    def keep_first(self, samples: int, seed: int) -> None:
        """From now on, training and validation get only this many samples of each batch."""
        first = self.first_whole_batch(seed).content
        if samples >= batch_size(first):
            return
        if not can_split(first, 2):
            raise AutoprecError(
                f"trials cannot take {samples:,} samples of each batch: {self._training.named} "
                "gives batches whose tensors do not share their first dimension"
            )
        self.samples_kept, self.whole_batch_size = samples, batch_size(first)
        self._series.clear()

    def first_whole_batch(self, seed: int) -> Batch:
        """Training on that seed carries on from here, so that the data is not opened twice."""
        if seed not in self._first:
            rest = self._cycled(seed)
            self._first[seed] = next(rest)
            self._opened[seed] = chain([self._first[seed]], rest)
        return self._first[seed]

    def validation(self, seed: int) -> list[Batch]:
        source = self._validation or self._training
        series = self._series.setdefault((seed, True), _Series(seed))
        if series.cached and len(series.cached) == len(series.checksums):
            return list(series.cached)
        batches = islice(next(source.epochs(seed)), self._val_batches)
        try:
            return [self._taken(series, batch.position, batch, source) for batch in batches]
        except BaseException:
            del self._series[seed, True]  # a part must not pass for the whole
            raise

    def training(self, seed: int) -> Iterator[Batch]:
        """Endless: the data is cycled."""
        series = self._series.setdefault((seed, False), _Series(seed))
        index = 0
        while index < len(series.cached):
            yield series.cached[index]
            index += 1
        batches = self._opened.pop(seed, None) or self._cycled(seed)
        for position, batch in zip(count(index), islice(batches, index, None)):
            yield self._taken(series, position, batch, self._training)

    def one_epoch(self, seed: int, *, validation: bool) -> Iterator[Batch]:
        """All of the training or validation data, once."""
        source = self._validation if validation else self._training
        return iter(()) if source is None else map(self._kept, next(source.epochs(seed)))

    def fingerprint(self, seed: int, batches: int, alive: Callable[[], None] = lambda: None) -> str:
        """Of the validation batches and of that many training batches, which this loads once."""
        training = self._series.setdefault((seed, False), _Series(seed))
        if len(training.checksums) < batches:
            for _ in islice(self.training(seed), batches):
                alive()
        if (seed, True) not in self._series:
            self.validation(seed)
        checksums = training.checksums[:batches], self._series[seed, True].checksums
        return hashlib.sha256(repr(checksums).encode()).hexdigest()

    def _hold_out(self, seed: int) -> None:
        enough = _HELD_OUT_ONE_IN * self._val_batches
        available = self.batches_per_epoch
        if available is None:
            available = sum(1 for _ in islice(self.one_epoch(seed, validation=False), enough))
        self._val_batches = max(1, min(available, enough) // _HELD_OUT_ONE_IN)
        if available <= 1:
            self.notes["data"] = "No val_data() and one batch: validation uses the training batch."
            return
        self._held_out = self._val_batches
        self.notes["data"] = (
            f"No val_data(): validation takes the first {self._held_out} of each epoch's training "
            "batches, which are held out."
        )
        if not self._training.is_list:
            self.notes["data"] += " If the data is shuffled, later epochs train on those samples."

    def _cycled(self, seed: int) -> Iterator[Batch]:
        for epoch in self._training.epochs(seed):
            batch = None
            for batch in islice(epoch, self._held_out, None):
                yield batch
            if batch is None:
                raise AutoprecError(
                    f"{self._training.named} gave no batches beyond the {self._held_out} held out "
                    "for validation; define val_data()"
                )

    def _kept(self, batch: Batch) -> Batch:
        if not (self.samples_kept and can_split(batch.content, self.samples_kept + 1)):
            return batch
        return batch._replace(content=with_batch_size(batch.content, self.samples_kept))

    def _taken(self, series: _Series, index: int, batch: Batch, source: Source) -> Batch:
        """Check a batch that has just been read against its first reading, and try to cache it."""
        if index < len(series.cached):
            return series.cached[index]
        batch = self._kept(batch)
        if source.is_list and index < len(series.checksums):
            return batch
        checksum, size = contents_of(batch.content)
        if index == len(series.checksums):
            series.checksums.append(checksum)
        if series.checksums[index] != checksum:
            self.slips += 1
        elif not source.is_list and index == len(series.cached) and self._has_room(series, size):
            series.cached.append(batch)
            series.size += size or 0
        return batch

    def _has_room(self, series: _Series, size: int | None) -> bool:
        """The seed in use may take the room of the others, the oldest first."""
        if size is None:
            return False
        everything = list(self._series.values())
        if size + sum(s.size for s in everything if s.seed == series.seed) > self._cache_bytes:
            return False
        for other in everything:
            if (
                other.seed != series.seed
                and size + sum(s.size for s in everything) > self._cache_bytes
            ):
                other.cached, other.size = [], 0
        return True
