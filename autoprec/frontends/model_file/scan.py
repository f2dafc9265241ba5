"""A forward-only pass over the whole data set, for the rare batch that a trial never meets."""

import heapq
import math
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from typing import ClassVar

import torch

from autoprec.core.records import Record
from autoprec.core.user_code import UserCodeError, is_out_of_memory
from autoprec.diagnosis.lone_step import diagnose_alone
from autoprec.frontends.model_file.file_context import ModelFileContext
from autoprec.frontends.model_file.steps import BuiltModel
from autoprec.jobs.results import ScannedBatch
from autoprec.recipes.formats import FP16
from autoprec.recipes.recipe import Recipe
from autoprec.step.buffers import BufferSnapshot
from autoprec.tracing.ranges import RangeWatcher
from autoprec.trials.context import WorkerContext
from autoprec.trials.replayable import ReplayableStep, StepKind
from autoprec.trials.task import Task
from autoprec.verdict.findings import Diagnosis
from autoprec.verdict.limits import LIMITS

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

    def execute(self, context: WorkerContext) -> Scanned:
        assert isinstance(context, ModelFileContext)
        with context.numerics(self.recipe):
            built = context.build(self.recipe, context.method.seed)
            buffers = BufferSnapshot(built.precision.model)
            buffers.take()
            counts = Counter[StepKind]()
            nearest: list[tuple[ScannedBatch, ReplayableStep]] = []
            for step in _every_batch(built):
                counts[step.kind] += 1
                scanned = (_scan(step), step)
                nearest = heapq.nlargest(_LISTED, [*nearest, scanned], lambda s: _danger(s[0]))
                buffers.restore()
            worst, step = nearest[0]
            faulty = _danger(worst) > FP16.largest / LIMITS.headroom
            return Scanned(
                nearest=tuple(batch for batch, _ in nearest if _danger(batch)),
                batches=sum(counts.values()),
                cut_short=built.workload.data.batches_per_epoch is None
                and MOST_BATCHES_OF_A_STREAM in counts.values(),
                diagnosis=diagnose_alone(step, None) if faulty else None,
            )


def _every_batch(built: BuiltModel) -> Iterator[ReplayableStep]:
    data = built.workload.data
    limit = None if data.batches_per_epoch else MOST_BATCHES_OF_A_STREAM
    for validation in (False, True):
        for batch in islice(data.one_epoch(built.seed, validation=validation), limit):
            yield from (
                built.validation_steps([batch])
                if validation
                else built.training_steps([batch], batch.position + 1)
            )


def _scan(step: ReplayableStep) -> ScannedBatch:
    batch, watcher = step.prepare(), RangeWatcher(step.precision.model)
    try:
        with torch.no_grad(), watcher:
            loss = step.forward(batch)
        finite = bool(loss.isfinite())
    except UserCodeError as error:
        if is_out_of_memory(error.__cause__):
            raise
        finite = False
    step.report(0)
    module, peak = max(watcher.peaks().items(), key=lambda item: item[1], default=(None, None))
    return ScannedBatch(
        data="train" if step.kind is StepKind.TRAINING else "validation",
        batch=step.position or 0,
        peak=peak,
        module=module,
        finite=finite,
    )


def _danger(batch: ScannedBatch) -> float:
    return (batch.peak or 0.0) if batch.finite else math.inf
