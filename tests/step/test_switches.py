"""The speed switches change how a step is computed, and not what."""

import copy
import pickle

import pytest
import torch
from torch import nn

import autoprec
from autoprec import AutoprecError, Recipe
from autoprec.step.layout import Layout
from autoprec.step.updater import idle_knobs
from autoprec.torch_compat.compiler import compilation

OPTIMIZERS = {
    "adamw": lambda weights: torch.optim.AdamW(weights, 0.01),
    "sgd": lambda weights: torch.optim.SGD(weights, 0.05, momentum=0.9),
    "adagrad": lambda weights: torch.optim.Adagrad(weights, 0.05),
}
IMAGES = torch.randn(6, 8, 1, 6, 6, generator=torch.Generator().manual_seed(1))


def network():
    torch.manual_seed(0)
    stem = [nn.Conv2d(1, 4, 3), nn.Tanh(), nn.Conv2d(4, 4, 3)]
    return nn.Sequential(*stem, nn.Flatten(), nn.Linear(16, 1))


def train(precision, batches=IMAGES):
    for images in batches:
        with precision.autocast():
            loss = (precision.model(precision.cast(images)).float() - 1).square().mean()
        precision.backward(loss)
        precision.step()
    return precision.model.state_dict()


def applied(recipe, optimizer="adamw", model=None):
    model = model or network()
    return autoprec.apply(recipe, model, OPTIMIZERS[optimizer](model.parameters()))


def ops_of(work):
    with torch.profiler.profile() as profile:
        work()
    return {event.name for event in profile.events()}


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_the_weights_end_where_they_would_without(optimizer):
    precision = applied({"channels_last": True, "fused_optimizer": True}, optimizer)
    assert f"aten::_fused_{optimizer}_" in ops_of(lambda: train(precision))
    torch.testing.assert_close(precision.model.state_dict(), train(applied({}, optimizer)))
    assert not precision.updater.groups[0]["fused"]


@pytest.mark.parametrize("mode", ["bf16-mixed", "fp16-master", "bf16-true"])
def test_even_one_input_channel_gives_a_channels_last_output(mode):
    precision = applied({"precision": mode, "channels_last": True, "fused_optimizer": True})
    with precision.autocast():
        assert precision.model[0](precision.cast(IMAGES[0])).stride(1) == 1
    torch.testing.assert_close(train(precision), train(applied(mode)), atol=0.02, rtol=0)


def test_a_checkpoint_from_the_default_layout_resumes_unscrambled():
    plain, switched = applied({}), applied({"channels_last": True, "fused_optimizer": True})
    switched.model.load_state_dict(train(plain, IMAGES[:3]))
    state = copy.deepcopy(plain.updater.optimizers[0].state_dict())
    switched.updater.optimizers[0].load_state_dict(state)
    torch.testing.assert_close(train(switched, IMAGES[3:]), train(plain, IMAGES[3:]))


class Wrapper(torch.optim.Optimizer):
    """Like Lookahead, it has state of its own, and shares only the groups."""

    def __init__(self, inner):
        self.inner, self.state, self.state_dict = inner, {}, inner.state_dict
        self.step, self.load_state_dict = inner.step, inner.load_state_dict

    @property
    def param_groups(self):
        return self.inner.param_groups


@pytest.mark.parametrize("saved_under", [{}, {"channels_last": True}])
@pytest.mark.parametrize("mode", ["fp32", "fp16-master"])
@pytest.mark.parametrize("wrap", [lambda optimizer: optimizer, Wrapper], ids=["bare", "wrapped"])
def test_the_users_own_fused_optimizer_resumes_in_the_other_layout(saved_under, mode, wrap):
    def fused(recipe):
        model = network()
        optimizer = wrap(torch.optim.AdamW(model.parameters(), 0.01, fused=True))
        return autoprec.apply({"precision": mode, "loss_scale": None} | recipe, model, optimizer)

    first, second = fused(saved_under), fused({"channels_last": not saved_under})
    second.model.load_state_dict(train(first, IMAGES[:3]))
    saved = copy.deepcopy(first.updater.optimizers[0].state_dict())
    assert all(state["exp_avg"].is_contiguous() for state in saved["state"].values())
    second.updater.optimizers[0].load_state_dict(saved)
    resumed, uninterrupted = train(second, IMAGES[3:]), train(first, IMAGES[3:])
    torch.testing.assert_close(resumed, uninterrupted, atol=2e-3, rtol=0)


@pytest.mark.parametrize("by_the_user", [False, True])
def test_fused_sgd_moves_half_weights(by_the_user):
    model = nn.Linear(64, 1, bias=False)
    nn.init.ones_(model.weight)
    optimizer = torch.optim.SGD(model.parameters(), 0.5, fused=by_the_user)
    recipe = {"precision": "bf16-true", "fused_optimizer": not by_the_user}
    precision = autoprec.apply(recipe, model, optimizer)
    precision.backward(model.weight.sum())
    precision.step()
    assert model.weight.unique().tolist() == [0.5]


def test_a_hook_that_is_added_after_compiling_is_called(graphs):
    precision, calls = applied({"compile": True}), []
    train(precision, IMAGES[:2])
    precision.model[1].register_forward_hook(lambda *_: calls.append(1))
    train(precision, IMAGES[:1])
    assert calls == [1]


def test_a_weight_that_joins_late_gets_its_momentum():
    def trained(recipe):
        precision = applied(recipe, "sgd")
        precision.model[0].requires_grad_(False)
        train(precision, IMAGES[:2])
        precision.model.requires_grad_()
        return train(precision)

    torch.testing.assert_close(trained({"fused_optimizer": True}), trained({}))


def test_sparse_gradients_are_stepped_unfused():
    model = nn.Embedding(4, 2, sparse=True)
    before, optimizer = model.weight.detach().clone(), torch.optim.SGD(model.parameters(), 1.0)
    precision = autoprec.apply({"fused_optimizer": True}, model, optimizer)
    precision.backward(model(torch.arange(4)).sum())
    precision.step()
    assert torch.equal(model.weight, before - 1)


def test_an_optimizer_with_no_fused_kernel_is_refused():
    model = network()
    with pytest.raises(AutoprecError, match="sets fused_optimizer, but RMSprop has no such"):
        autoprec.apply({"fused_optimizer": True}, model, torch.optim.RMSprop(model.parameters()))


def test_a_switch_that_is_on_already_is_not_tried():
    switches, model = {"channels_last", "fused_optimizer"}, network()
    assert not switches & set(idle_knobs(model, torch.optim.Adam(model.parameters())))
    model.to(memory_format=torch.channels_last)
    assert switches <= set(idle_knobs(model, torch.optim.Adam(model.parameters(), fused=True)))


def test_the_model_is_compiled_once_whole_and_in_place(graphs):
    precision = applied({"compile": True})
    torch.testing.assert_close(train(precision), train(applied({})))
    assert (len(graphs), compilation()["graph_breaks"]) == (1, ())
    with Layout(Recipe(), precision.model).borrowed():
        precision.model(IMAGES[0, :3])
    copied = pickle.loads(pickle.dumps(precision.model))
    copied(IMAGES[0, :2])
    assert (len(graphs), b"autoprec" in pickle.dumps(copied)) == (1, False)


def test_a_part_that_is_called_by_itself_is_compiled(graphs):
    model = nn.ModuleDict({"student": network()})
    applied({"compile": True}, model=model)
    model.student(IMAGES[0])
    assert len(graphs) == 1


def test_a_graph_break_is_told_by_its_line(graphs):
    class Talkative(nn.Linear):
        def forward(self, x):
            y = super().forward(x)
            print("a break")
            return y.tanh()

    train(applied({"compile": True}, model=Talkative(6, 1)))
    (line,) = compilation()["graph_breaks"]
    assert line.endswith(f"test_switches.py:{Talkative.forward.__code__.co_firstlineno + 2}")
