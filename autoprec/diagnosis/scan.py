"""A forward-only pass over the whole data set, for the rare batch that a trial never meets."""

import heapq
import math
from collections.abc import Iterator
from itertools import islice
from typing import ClassVar

import torch

from autoprec.core.limits import LIMITS
from autoprec.core.modes import FP16_MAX
from autoprec.core.recipe import Recipe
from autoprec.core.records import Record
from autoprec.core.results import ScannedBatch
from autoprec.core.runs import Diagnosis
from autoprec.diagnosis.saved import examine
from autoprec.instruments.ranges import RangeWatcher
from autoprec.training.buffers import BufferSnapshot
from autoprec.trials.bench import Bench
from autoprec.trials.task import Task
from autoprec.trials.trainee import Moment, Trainee
from autoprec.workload.user_code import UserCodeError, is_out_of_memory

MOST_BATCHES_OF_A_STREAM = 10_000
_LISTED = 10


class Scanned(Record):
    nearest: tuple[ScannedBatch, ...]
    batches: int
    cut_short: bool
    diagnosis: Diagnosis | None


class Scan(Task[Scanned]):
    answer_type: ClassVar = Scanned
    recipe: Recipe

    def execute(self, bench: Bench) -> Scanned:
        with bench.numerics(self.recipe):
            trainee = bench.trainee(self.recipe, bench.method.seed)
            buffers = BufferSnapshot(trainee.model)
            buffers.take()
            counts = {True: 0, False: 0}
            nearest: list[tuple[ScannedBatch, Moment]] = []
            for moment in _every_batch(trainee):
                counts[moment.training] += 1
                scanned = (_scan(trainee, moment), moment)
                nearest = heapq.nlargest(_LISTED, [*nearest, scanned], lambda s: _danger(s[0]))
                buffers.restore()
            worst, moment = nearest[0]
            faulty = _danger(worst) > FP16_MAX / LIMITS.headroom
            return Scanned(
                nearest=tuple(batch for batch, _ in nearest if _danger(batch)),
                batches=sum(counts.values()),
                cut_short=trainee.job.data.batches_per_epoch is None
                and MOST_BATCHES_OF_A_STREAM in counts.values(),
                diagnosis=examine(trainee, moment, None) if faulty else None,
            )


def _every_batch(trainee: Trainee) -> Iterator[Moment]:
    data = trainee.job.data
    limit = None if data.batches_per_epoch else MOST_BATCHES_OF_A_STREAM
    for validation in (False, True):
        for batch in islice(data.one_epoch(trainee.seed, validation=validation), limit):
            yield from trainee.moments([batch], None if validation else batch.position + 1)


def _scan(trainee: Trainee, moment: Moment) -> ScannedBatch:
    batch, watcher = trainee.prepare(moment), RangeWatcher(trainee.model)
    try:
        with torch.no_grad(), watcher:
            loss = trainee.loss(batch)
        finite = bool(loss.isfinite())
    except UserCodeError as error:
        if is_out_of_memory(error.__cause__):
            raise
        finite = False
    trainee.report(0)
    module, peak = max(watcher.peaks().items(), key=lambda item: item[1], default=(None, None))
    return ScannedBatch(
        data="train" if moment.training else "validation",
        batch=moment.position or 0,
        peak=peak,
        module=module,
        finite=finite,
    )


def _danger(batch: ScannedBatch) -> float:
    return (batch.peak or 0.0) if batch.finite else math.inf
