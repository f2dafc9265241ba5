import gc
import itertools
import random
import weakref
from itertools import islice

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset

from autoprec import Workload
from autoprec.frontends.model_file.data import Data
from autoprec.verdict.judge import Rules, judge
from autoprec.verdict.measures import Pair

ROW_BYTES = 4000


class Augmented(Dataset):
    """Lazy, and drawing from all three global generators."""

    def __len__(self):
        return 12

    def __getitem__(self, index):
        return torch.tensor([index, random.random(), np.random.rand(), torch.rand(()).item()])


def data_of(train_data, val_data=lambda: [torch.zeros(1)], **options):
    workload = Workload(build_model=list, train_data=train_data, val_data=val_data)
    return Data(workload, seed=0, val_batches=4, **options)


def first(data, count, seed=0):
    batches = []
    for batch in islice(data.training(seed), count):
        batches.append(batch.content.tolist())
        torch.rand(len(batches) + count)  # as a model with dropout does
    return batches


def stream():
    while True:
        yield torch.rand(ROW_BYTES // 4)


def one_buffer():
    buffer = torch.empty(3)
    while True:
        yield buffer.normal_()


def shared(**options):
    loader = DataLoader(Augmented(), 4, shuffle=True, **options)
    return lambda: loader


SOURCES = {
    "shuffled": lambda: lambda: DataLoader(Augmented(), 4, shuffle=True),
    "workers": lambda: lambda: DataLoader(Augmented(), 4, shuffle=True, num_workers=2),
    "one loader with persistent workers": lambda: shared(num_workers=1, persistent_workers=True),
    "one loader with its own generator": lambda: shared(generator=torch.Generator()),
    "endless": lambda: stream,
    "short generator": lambda: lambda: islice(stream(), 3),
    "reused buffer": lambda: one_buffer,
}


@pytest.mark.parametrize("source", SOURCES.values(), ids=SOURCES)
def test_a_seed_gives_the_same_batches_cached_or_not(source):
    train_data = source()
    cached, uncached = data_of(train_data), data_of(train_data, cache_bytes=0)
    expected = first(uncached, 7)
    assert first(cached, 2) == expected[:2]
    assert first(cached, 7) == first(cached, 7) == first(uncached, 7) == expected
    assert expected[:3] != expected[3:6]
    assert first(cached, 3, seed=1) != expected[:3]
    assert cached.slips == uncached.slips == 0


def test_a_tune_loads_each_seeds_batches_once(tune, project):
    result = tune(
        """
        def counted(name, source):
            for batch in source:
                with open(name, "a") as log:
                    log.write(".")
                yield batch

        def train_data(): return counted("train.log", batches(500, 1))
        def val_data(): return counted("val.log", batches(3, 2))
    """,
        keep=".",
    )
    seeds = result.evidence.seeds
    assert result.training_steps > 12 * seeds
    assert len((project / "train.log").read_text()) == 12 * seeds
    assert len((project / "val.log").read_text()) == 3 * seeds


def test_the_seed_in_use_takes_over_a_full_cache():
    loads = itertools.count()
    data = data_of(
        lambda: (row for row, _ in zip(stream(), loads, strict=True)), cache_bytes=45_000
    )
    for seed in (0, 0, 1, 1, 1):
        first(data, 10, seed)
    assert next(loads) == 20


@pytest.mark.parametrize("kind", ["tensor", "array", "slice of a shard"])
def test_memory_stays_under_the_cap_however_much_is_read(kind):
    def train_data():
        for row in stream():
            shard = row.repeat(50)
            yield {"tensor": row, "array": row.numpy()}.get(kind, shard[: len(row)])

    data = data_of(train_data, cache_bytes=10 * ROW_BYTES)
    seen = [weakref.ref(b.content) for seed in (0, 1) for b in islice(data.training(seed), 200)]
    gc.collect()
    kept = [torch.as_tensor(one()) for one in seen if one() is not None]
    assert 5 * ROW_BYTES < sum(row.untyped_storage().nbytes() for row in kept) <= 10 * ROW_BYTES


def test_held_out_batches_are_never_trained_on():
    data = data_of(lambda: list(torch.arange(10.0).view(10, 1)), None)
    assert [batch.content.item() for batch in data.validation(0)] == [0, 1]
    assert {value for (value,) in first(data, 30)} == set(range(2, 10))
    assert "the first 2 " in data.notes["data"]


def test_an_endless_stream_needs_no_validation_data():
    data = data_of(stream, None)
    held_out = [batch.content.tolist() for batch in data.validation(0)]
    assert len(held_out) == 4
    assert [batch in held_out for batch in first(data, 20)] == [False] * 20


def test_a_single_batch_is_said_to_serve_twice():
    data = data_of(lambda: [torch.ones(1)], None)
    assert first(data, 2) == [[1], [1]]
    assert "validation uses the training batch" in data.notes["data"]


def test_data_made_on_import_is_the_same_in_every_worker(trials):
    code = "noise = torch.randn(32, 16)\ndef train_data(): return [(noise, batches(1, 1)[0][1])]"
    one = trials(code).run()
    torch.seed()
    assert trials(code).run().fingerprint == one.fingerprint
    assert trials(code.replace("randn", "rand")).run().fingerprint != one.fingerprint


# Too slight to move the gap, and only late in the run.
UNREPEATABLE = """
    import numpy as np

    def {name}():
        for index, (x, y) in enumerate(batches(30, 1)):
            if index == 9:
                x[5, 5] += 1e-4 * np.random.default_rng().normal()
            yield x, y
"""


def verdict(run, reference):
    return judge(Pair(run, reference), Rules())


@pytest.mark.parametrize("name", ["train_data", "val_data"])
def test_unrepeatable_data_passes_only_while_the_cache_pairs_it(trials, name):
    code = UNREPEATABLE.format(name=name)
    worker, other_worker, short_of_room = trials(code), trials(code), trials(code)
    short_of_room.context.workload.data._cache_bytes = 10_000
    assert verdict(worker.run(), worker.run()).status == "passed"
    for pair in [(worker.run(), other_worker.run()), (short_of_room.run(), short_of_room.run())]:
        assert verdict(*pair).reason == "runs are not repeatable"
