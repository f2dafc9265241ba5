from collections import UserDict, namedtuple
from collections.abc import MutableMapping
from dataclasses import dataclass

import numpy as np
import pytest
import torch

from autoprec.frontends.model_file.contents import contents_of
from autoprec.tensors.batches import batch_size, can_split, cast_floats, copy_to, split, tensors_in

Pair = namedtuple("Pair", "x y")


@dataclass(frozen=True)
class Frozen:
    x: torch.Tensor
    y: torch.Tensor


class Plain:
    def __init__(self, x, y):
        self.x, self.y = x, y


class Slotted:
    __slots__ = ("x", "y")

    def __init__(self, x, y):
        self.x, self.y = x, y


class Movable(Plain):
    def to(self, device):
        self.x, self.y = self.x.to(device), self.y.to(device)


class Looped(Plain):
    def __init__(self, x, y):
        super().__init__(x, y)
        self.parts = [self]


class Store(MutableMapping):
    def __init__(self, x, y):
        self._items = {"x": x, "y": y}

    def __getitem__(self, key):
        return self._items[key]

    def __setitem__(self, key, value):
        self._items[key] = value

    def __delitem__(self, key):
        del self._items[key]

    def __iter__(self):
        return iter(self._items)

    def __len__(self):
        return len(self._items)


CASTABLE = {
    "nested": lambda x, y: {"inputs": [(x,), "text"], "labels": {"y": y, "mask": None}},
    "namedtuple": Pair,
    "dataclass": Frozen,
    "UserDict": lambda x, y: UserDict(x=x, y=y),
    "mapping": Store,
    "with to()": Movable,
}
SHAPES = CASTABLE | {"plain": Plain, "slots": Slotted, "cycle": Looped}


def example(shape, first=0.0):
    return shape(torch.arange(first, first + 12).view(6, 2), torch.arange(6))


@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
def test_a_batch_is_moved_and_split_as_a_copy_of_its_own_type(shape):
    batch = example(shape)
    moved = copy_to(batch, torch.device("meta"))
    assert type(moved) is type(batch)
    assert [tensor.device.type for tensor in tensors_in(moved)[:2]] == ["meta", "meta"]
    assert [tensor.device.type for tensor in tensors_in(batch)] == ["cpu", "cpu"]
    assert can_split(batch, 2)
    assert [batch_size(piece) for piece in split(batch, 4)] == [2, 2, 1, 1]


@pytest.mark.parametrize("shape", CASTABLE.values(), ids=CASTABLE)
def test_only_floats_are_cast(shape):
    batch = example(shape)
    assert [t.dtype for t in tensors_in(cast_floats(batch, torch.half))] == [torch.half, torch.long]
    assert tensors_in(batch)[0].dtype == torch.float32


def test_an_argument_such_as_a_cache_is_not_replaced_by_a_cast_copy():
    cache = example(Plain)
    assert cast_floats([cache], torch.half)[0] is cache


def test_edits_to_a_copy_never_reach_the_original():
    batch = {"x": torch.zeros(3, requires_grad=True), "array": np.zeros(3)}
    own = copy_to(batch, torch.device("cpu"))
    own["array"] += 1
    own["x"].sum().backward()
    assert not batch["array"].any()
    assert batch["x"].grad is None
    assert own["x"].grad is not None


def test_arrays_count_as_samples_but_are_not_split():
    assert batch_size((np.zeros((5, 2)), ["a"] * 5)) == 5
    assert not can_split((torch.zeros(4, 2), np.zeros(4)), 2)


@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
def test_the_checksum_follows_the_values(shape):
    assert contents_of(example(shape)) == contents_of(example(shape))
    assert contents_of(example(shape)).checksum != contents_of(example(shape, 1.0)).checksum


@pytest.mark.parametrize(
    "make",
    [
        lambda last: torch.tensor([0.0] * 9999 + [last], dtype=torch.bfloat16),
        lambda last: np.array([0] * 9999 + [last]),
        lambda last: ["text " * 4000 + str(last)],
        lambda last: torch.tensor([1.0] * 9999 + [last]).view(100, 100).to_sparse_csr(),
    ],
    ids=["bf16", "array", "text", "sparse"],
)
@pytest.mark.filterwarnings("ignore:Sparse")
def test_contents_see_every_value_and_its_size(make):
    one, other = contents_of(make(1)), contents_of(make(2))
    assert one.checksum != other.checksum
    assert one.size >= 20_000


def test_a_batch_that_cannot_be_measured_has_no_size():
    stream = (number for number in range(3))
    assert contents_of((torch.ones(2), stream)).size is None
    assert contents_of((torch.ones(2), stream)) != contents_of((torch.zeros(2), stream))


def test_a_class_of_the_users_own_trains_like_a_tuple(trials):
    plain = trials().run()
    own = trials("""
        class Rows:
            def __init__(self, x, y):
                self.x, self.y = x, y

        def train_data(): return [Rows(*batch) for batch in batches(30, 1)]
        def val_data(): return [Rows(*batch) for batch in batches(3, 2)]

        def compute_loss(model, batch):
            batch.x *= 2  # in place, which must not build up from one use to the next
            return F.cross_entropy(model(batch.x / 2), batch.y)
    """).run()
    assert own.losses == plain.losses
    assert own.validation_samples == 96


def test_a_detection_batch_is_cut_by_image():
    images = [torch.full((3, 8 + index, 8), index) for index in range(5)]
    batch = images, tuple({"boxes": torch.ones(3, 4), "id": index} for index in range(5))
    pieces = split(batch, 2)
    assert [batch_size(piece) for piece in (batch, *pieces)] == [5, 3, 2]
    assert [target["id"] for target in pieces[1][1]] == [3, 4]
    assert pieces[1][0][0] is images[3]
    assert batch_size(([torch.ones(7, 2)] * 2, [torch.ones(7)] * 2)) == 7  # two views of each
