"""A count on placeholders is held against the count of the same step on real values."""

import resource

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from autoprec.cost.count_step import count_step
from autoprec.cost.placeholders import Placeholders, placeholders_in_use, without_weights
from autoprec.emulation.numerics import cuda_numerics


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(600, 128), nn.Linear(128, 600, bias=False)
        self.head.weight = self.embed.weight
        self.layer = nn.TransformerEncoderLayer(128, 4, 640, batch_first=True)

    def forward(self, tokens):
        return self.head(checkpoint(self.layer, self.embed(tokens), use_reentrant=False))


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.rnn = kind(8, 160, batch_first=True)

    def forward(self, values):
        return self.rnn(values)[0]


def convolutional():
    layers = nn.Conv2d(3, 96, 3), nn.BatchNorm2d(96), nn.ReLU(True), nn.Conv2d(96, 96, 3)
    return nn.Sequential(*layers, nn.MaxPool2d(2)).to(memory_format=torch.channels_last)


MODELS = {
    "tied and checkpointed": (Tied, lambda: torch.randint(600, (8, 80))),
    "channels last": (convolutional, lambda: torch.randn(4, 3, 20, 20)),
    "lstm": (lambda: Recurrent(nn.LSTM), lambda: torch.randn(4, 5, 8)),
    "gru": (lambda: Recurrent(nn.GRU), lambda: torch.randn(4, 5, 8)),
}


def count(model, batch, half, kind=torch.optim.AdamW):
    optimizer = kind(model.parameters())

    def forward():
        with torch.autocast("cpu", torch.float16, enabled=half):
            return model(batch).float().square().mean()

    with cuda_numerics(half=True, tf32=False):
        return count_step(
            model,
            [optimizer],
            [forward],
            torch.Tensor.backward,
            optimizer.step,
            batch=batch,
            batch_size=len(batch),
            tf32=False,
            like_cuda=True,
        )


@pytest.mark.parametrize("half", [True, False])
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.slow_after(4)
def test_the_count_is_that_of_the_real_step(name, half):
    build, make_batch = MODELS[name]
    real = count(build(), make_batch(), half)
    with without_weights():
        model, batch, placeholders = build(), make_batch(), placeholders_in_use()
        with placeholders.counting():
            counted = count(model, batch, half)
    assert any(map(placeholders.is_placeholder, model.parameters()))
    assert [kernel.op for kernel in counted.kernels] == [kernel.op for kernel in real.kernels]
    assert counted.flops == real.flops
    assert counted.peak_bytes == pytest.approx(real.peak_bytes, rel=0.01)


def test_weights_of_64_gib_take_no_memory():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    with without_weights():
        model = nn.Sequential(*(nn.Linear(2**14, 2**14) for _ in range(64)))
        assert not placeholders_in_use().could_be_real
        with placeholders_in_use().counting():
            counts = count(model, torch.ones(8, 2**14), half=False)
    assert counts.peak_bytes > 4 * 2**36  # weights, gradients and two moments
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before < 2**19  # in KiB


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.zeros(2**18, 2**10))
        self.head = nn.Parameter(torch.empty(2**10, 2**18).normal_())

    def forward(self, tokens):
        return (F.embedding(tokens, self.table) @ self.head)[tokens != 0]


def test_bare_weights_and_a_masked_selection_take_no_memory():
    before, tokens = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, torch.arange(2**11) % 2
    with without_weights():
        model = Masked()
        with placeholders_in_use().counting():
            assert model(tokens.view(2, -1)).shape == (2**10, 2**18)
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before < 2**19  # in KiB


class Experts(nn.Linear):
    def forward(self, tokens):
        experts = self.weight.view(4, 64, 64).bfloat16().mT
        ends = torch.tensor([16, 32, 96, 128], dtype=torch.int32)
        return torch._grouped_mm(tokens.bfloat16(), experts, ends)


@pytest.mark.skipif(torch.__version__ < "2.10", reason="the CPU had no grouped matmul")
def test_each_token_meets_one_expert():
    counts = count(Experts(64, 4 * 64), torch.ones(128, 64, requires_grad=True), half=False)
    assert counts.flops == 3 * 2 * 128 * 64 * 64
    doubled = counts.at_batch_size(256).kernels
    assert sum(each.flops for kernel in doubled for each in kernel.matmuls) == 2 * counts.flops


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.SparseAdam])
def test_a_sparse_update_costs_only_its_rows(kind):
    table = nn.Embedding(2**14, 64, sparse=True)
    counts = count(table, torch.arange(8), half=False, kind=kind)
    assert sum(kernel.traffic.total for kernel in counts.kernels) < table.weight.nbytes / 10


def test_real_weights_keep_their_values_and_data_keeps_its_own():
    layer, lengths = nn.Linear(300, 300), torch.tensor([100_000, 3])
    before, placeholders = layer.weight.clone(), Placeholders()
    with placeholders.counting():
        layer(torch.ones(4, 300)).sum().backward()
        torch.optim.SGD(layer.parameters(), lr=1).step()
        assert (torch.arange(200_000) < lengths[:, None]).sum().item() == 100_003
    assert torch.equal(layer.weight, before)
    assert not placeholders.reads.branches


class Reader(nn.Linear):
    def forward(self, values, read):
        return read(super().forward(values))


@pytest.mark.parametrize(
    ("read", "branches"),
    [
        (lambda out: bool(out.mean() > 0), True),
        (lambda out: 2 * out.mean().item() > 1, True),
        (lambda out: out[out > 0], True),
        (lambda out: out.argmax(1).tolist(), True),
        (lambda out: f"{out.mean().item():.3f} {round(out.std().item(), 2)}", False),
        (lambda out: out[torch.arange(4) > 1], False),
        (lambda out: torch.distributions.Categorical(F.softmax(out, 1)).sample(), False),
    ],
    ids=["if", "item", "mask", "routes", "logging", "known mask", "distribution"],
)
def test_a_branch_is_told_from_logging(read, branches):
    placeholders, model = Placeholders(), Reader(300, 300)
    with placeholders.counting():
        model(torch.ones(4, 300), read)
    assert any(branch.on_placeholder for branch in placeholders.reads.branches) == branches
