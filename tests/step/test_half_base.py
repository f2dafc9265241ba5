import copy

import pytest
import torch
from torch import nn

import autoprec
from autoprec.step.half_base import recast
from autoprec.trials.model_state import ModelState, disturb


def adapted():
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Embedding(9, 64), nn.Linear(64, 64), nn.Linear(64, 64), nn.Linear(64, 3)
    )
    for layer in (model[0], model[2]):
        layer.bfloat16().requires_grad_(False)
    return model


@pytest.mark.parametrize("mode", ["fp32", "fp16-mixed", "fp16-master", "fp16-true"])
def test_a_base_computes_as_if_it_were_widened_and_is_never_held_so(mode):
    model, tokens, saved = adapted(), torch.arange(9), []
    widened, stored = copy.deepcopy(model).float(), model[2].weight.data_ptr()
    for one in (widened, model):
        recipe = autoprec.Recipe(precision=mode)
        precision = autoprec.apply(recipe, one, torch.optim.SGD(one.parameters()))
        hooks = torch.autograd.graph.saved_tensors_hooks(
            lambda t: saved.append(t) or t, lambda t: t
        )
        saved.clear()
        with hooks, precision.autocast():
            loss = one(tokens).float().square().mean() / 1000
        precision.backward(loss)

    assert torch.equal(model[1].weight.grad, widened[1].weight.grad)
    assert (model[2].weight.dtype, model[2].weight.data_ptr()) == (torch.bfloat16, stored)
    squares = [getattr(t, "stored", t) for t in saved if t.shape == (64, 64)]
    assert [t.data_ptr() for t in squares] == [stored]


def test_a_control_disturbs_a_base_by_less_than_its_bits_could_hold():
    model = adapted()
    weight, state = model[2].weight, ModelState(model)
    disturb([weight], 2**-11, seed=1)
    disturbed = recast(weight, torch.float32)
    shares = (disturbed.clone() / weight.float() - 1) / 2**-11
    assert shares.std().item() == pytest.approx(3**-0.5, rel=0.1)
    assert abs(shares.mean().item()) < 0.1
    assert torch.equal(disturbed.t().clone(), disturbed.clone().t())
    state.restore()
    assert torch.equal(recast(weight, torch.float32).clone(), weight.float())


@pytest.mark.parametrize("mode", ["bf16-mixed", "fp16-true"])
@pytest.mark.parametrize("storage", [torch.uint8, torch.bfloat16])
def test_bitsandbytes_keeps_its_packed_weights_and_its_optimizer_state(mode, storage):
    bnb = pytest.importorskip("bitsandbytes")
    torch.manual_seed(0)
    base = bnb.nn.Linear4bit(64, 64, quant_type="nf4", quant_storage=storage).to("cpu")
    model = nn.Sequential(nn.Linear(64, 64), base.requires_grad_(False))
    optimizer = bnb.optim.Adam8bit(model[0].parameters())
    model(torch.randn(4, 64)).sum().backward()
    optimizer.step()
    state, packed = optimizer.state[model[0].weight], base.weight.data.view(torch.uint8).clone()
    dtypes = {key: value.dtype for key, value in state.items() if torch.is_tensor(value)}

    autoprec.apply(mode, model, optimizer)
    assert torch.equal(base.weight.data.view(torch.uint8), packed)
    assert torch.float32 in dtypes.values()
    assert {key: state[key].dtype for key in dtypes} == dtypes
