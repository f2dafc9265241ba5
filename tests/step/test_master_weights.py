"""Weights that stay in fp32, while each pass computes with half copies."""

import copy

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel
from torch.utils.checkpoint import checkpoint

import autoprec

X = torch.randn(8, 4, generator=torch.Generator().manual_seed(0))


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.Linear(8, 2))


def applied(model, mode="fp16-master"):
    scale = {"loss_scale": {"init": 8}} if mode.startswith("fp16") else {}
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    return autoprec.apply({"precision": mode, **scale}, model, optimizer)


def step(precision, forward, batch=X):
    with precision.autocast():
        output = forward(precision.cast(batch))
    precision.backward(output.float().square().mean())
    assert precision.step()
    return output


@pytest.mark.parametrize("mode", ["fp16-master", "bf16-true"])
@pytest.mark.parametrize(
    "average", [lambda m: copy.deepcopy(m).requires_grad_(False), AveragedModel]
)
def test_a_moving_average_inside_the_model_keeps_its_small_steps(mode, average):
    model = nn.ModuleDict({"net": (net := network()), "ema": average(net)})
    precision, [weight, *_] = applied(model, mode), model["ema"].parameters()
    expected = weight.detach() * (1 + 1e-5)
    weight.data.mul_(1 + 1e-5)
    assert step(precision, lambda x: net(x) + model["ema"](x).detach()).element_size() == 2
    assert torch.equal(weight, expected)


def test_a_frozen_weight_stays_whole_and_may_be_unfrozen():
    model = network()
    before = model[0].requires_grad_(False).weight.clone()
    precision = applied(model)
    assert step(precision, model).dtype == torch.float16
    assert torch.equal(model[0].weight, before)
    model[0].requires_grad_(True)
    step(precision, model)
    assert not torch.equal(model[0].weight, before)


def test_outside_the_block_the_model_and_its_copies_compute_in_fp32():
    precision = applied(model := network())
    twin, expected = copy.deepcopy(model), network()(X)
    assert torch.equal(model(X), expected)
    with precision.autocast():
        assert torch.equal(twin(X), expected)
        precision.backward(model(precision.cast(X)).float().mean())
        precision.step()
        assert model[0].weight.dtype == torch.float32


def test_a_sparse_embedding_trains():
    model = nn.Sequential(nn.Embedding(10, 4, sparse=True), nn.Linear(4, 2))
    before = model[0].weight.clone()
    assert step(applied(model), model, torch.tensor([3])).dtype == torch.float16
    assert (model[0].weight != before).any(1).nonzero().tolist() == [[3]]


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_changes_no_update(reentrant):
    plain, model = network(), network()
    step(applied(plain), plain)
    step(applied(model), lambda x: checkpoint(model[1:], model[0](x), use_reentrant=reentrant))
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=0)
