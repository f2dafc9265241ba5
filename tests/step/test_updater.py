"""A recipe's effect on optimizers, compared with the same settings made by hand."""

import copy
from functools import partial

import pytest
import torch
from torch import nn, optim

import autoprec
from autoprec import AutoprecError, Recipe


@pytest.fixture(autouse=True)
def _seed():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        yield


class Lars(optim.Optimizer):
    """In the old third-party style: `.data`, and no eps."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    def step(self, closure=None):
        for group in self.param_groups:
            for p in (p for p in group["params"] if p.grad is not None):
                trust = (p.data.norm() + 0.1) / (p.grad.data.norm() + 0.1)
                velocity = self.state[p].setdefault("velocity", torch.zeros_like(p.data))
                p.data.sub_(velocity.mul_(0.9).add_(p.grad.data * trust), alpha=group["lr"])


class Lamb(optim.Optimizer):
    """Counts its steps in the parameter group, as Apex's and timm's do."""

    def __init__(self, params, lr, eps=1e-6):
        super().__init__(params, {"lr": lr, "eps": eps})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            step = group["step"] = group.get("step", 0) + 1
            for p in (p for p in group["params"] if p.grad is not None):
                mean = self.state[p].setdefault("mean", torch.zeros_like(p)).lerp_(p.grad, 0.1)
                square = self.state[p].setdefault("square", torch.zeros_like(p))
                square.lerp_(p.grad**2, 0.01)
                root = (square / (1 - 0.99**step)).sqrt()
                update = mean / (1 - 0.9**step) / (root + group["eps"])
                p.sub_(update * (p.norm() + 0.1) / (update.norm() + 0.1), alpha=group["lr"])


OPTIMIZERS = {
    "sgd": partial(optim.SGD, momentum=0.9),
    "rmsprop": partial(optim.RMSprop, eps=1e-2),
    "fused-adamw": partial(optim.AdamW, fused=True, eps=1e-2),
    "lars": Lars,
    "lamb": partial(Lamb, eps=1e-2),
}


def twins():
    model = nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.Tanh(), nn.Linear(8, 2))
    return model, copy.deepcopy(model)


def batches(count):
    return torch.randn(count, 16, 4, generator=torch.Generator().manual_seed(1))


def loss_of(model, batch):
    return (model(batch).float() - batch[:, :2].float()).square().mean()


def train(model, precision, steps=6):
    for batch in batches(steps):
        with precision.autocast():
            loss = loss_of(model, precision.cast(batch))
        precision.backward(loss)
        assert precision.step()


def train_by_hand(model, optimizer, steps=6, scheduler=None):
    for batch in batches(steps):
        loss_of(model, batch).backward()
        optimizer.step()
        optimizer.zero_grad()
        if scheduler:
            scheduler.step()


def flat(model):
    return torch.cat([p.detach().float().flatten() for p in model.parameters()])


def recipe(precision, **fields):
    scale = {"loss_scale": {"init": 256}} if precision.startswith("fp16") else {}
    return Recipe(precision=precision, **scale, **fields)


@pytest.mark.parametrize("mode", ["fp32", "fp16-mixed", "bf16-mixed", "fp16-master"])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_any_optimizer_follows_its_fp32_path(name, mode):
    model, twin = twins()
    start = flat(model)

    def build(model, factor):
        groups = [
            {"params": model[:2].parameters()},
            {"params": model[3].parameters(), "lr": 0.02 * factor},
        ]
        return OPTIMIZERS[name](groups, lr=0.01 * factor)

    train(model, autoprec.apply(recipe(mode, lr_scale=0.5), model, build(model, 1)))
    train_by_hand(twin, build(twin, 0.5))
    error = (flat(model) - flat(twin)).norm() / (flat(twin) - start).norm()
    assert error < (1e-5 if mode == "fp32" else 0.03)


@pytest.mark.parametrize("mode", ["fp16-true", "bf16-true"])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_any_optimizer_learns_with_half_state(name, mode):
    model, _ = twins()
    before = loss_of(model, batches(1)[0])
    optimizer = OPTIMIZERS[name](model.parameters(), lr=0.02)
    precision = autoprec.apply(recipe(mode), model, optimizer)
    train(model, precision, steps=10)
    assert loss_of(model, precision.cast(batches(1)[0])) < 0.7 * before
    state = optimizer.state[model[0].weight]
    assert {v.dtype for key, v in state.items() if key != "step"} == {model[0].weight.dtype}


@pytest.mark.parametrize("settings", [{"eps": 0.05}, {"amsgrad": True}])
def test_adam_settings(settings):
    model, twin = twins()
    adam = partial(optim.Adam, lr=0.05, betas=(0.9, 0.5))
    optimizer = adam(model.parameters())
    train(model, autoprec.apply(Recipe(**settings), model, optimizer))
    train_by_hand(twin, adam(twin.parameters(), **settings))
    assert torch.equal(flat(model), flat(twin))
    assert (optimizer.param_groups[0]["eps"], optimizer.param_groups[0]["amsgrad"]) == (1e-8, False)


def test_amsgrad_can_start_from_state_built_without_it():
    model, _ = twins()
    optimizer = optim.Adam(model.parameters())
    train_by_hand(model, optimizer)
    train(model, autoprec.apply(Recipe(amsgrad=True), model, optimizer))
    state = optimizer.state[model[0].weight]
    assert (state["max_exp_avg_sq"] >= state["exp_avg_sq"]).all()


def test_lr_scale_and_warmup_multiply_a_schedule_that_sets_the_rate_outright():
    weight = nn.Linear(1, 1, bias=False)
    optimizer = optim.SGD(weight.parameters())
    scheduler = optim.lr_scheduler.OneCycleLR(optimizer, 1.0, total_steps=8, cycle_momentum=False)
    changes = Recipe(lr_scale=0.5, warmup_steps=4)
    precision = autoprec.apply(changes, weight, optimizer, scheduler=scheduler)
    factors = []
    for _ in range(6):
        before, scheduled = weight.weight.item(), scheduler.get_last_lr()[0]
        precision.backward(weight.weight.sum())
        precision.step()
        factors.append((before - weight.weight.item()) / scheduled)
    assert factors == pytest.approx([0.125, 0.25, 0.375, 0.5, 0.5, 0.5], rel=1e-3)
    assert scheduler.last_epoch == 6


@pytest.mark.parametrize("build", [partial(optim.AdamW, weight_decay=0), Lamb])
@pytest.mark.parametrize("mode", ["fp16-master", "bf16-true"])
def test_eps_reaches_only_the_weights_stored_in_half(mode, build):
    def moves(eps):
        torch.manual_seed(0)
        model, _ = twins()
        optimizer = build(model.parameters(), lr=0.05)
        precision = autoprec.apply(recipe(mode, eps=eps, keep_fp32=["3"]), model, optimizer)
        half, kept = flat(model[0]), flat(model[3])
        train(model, precision, steps=1)
        moved = (flat(model[0]) - half).norm(), (flat(model[3]) - kept).norm()
        train(model, precision, steps=2)
        (group,) = optimizer.param_groups
        assert (len(group["params"]), group.get("step")) == (6, 3 if build is Lamb else None)
        return moved

    (half, kept), (damped_half, same_kept) = moves(None), moves(100.0)
    assert damped_half < half / 5
    assert same_kept == kept


def test_master_weights_keep_updates_too_small_for_fp16():
    def final(mode):
        model = nn.Linear(1, 1, bias=False)
        nn.init.ones_(model.weight)
        precision = autoprec.apply(recipe(mode), model, optim.SGD(model.parameters(), lr=1e-4))
        for _ in range(50):
            precision.backward(model.weight.sum())
            precision.step()
        return model.weight.item()

    assert final("fp16-true") == 1.0
    assert final("fp16-master") == pytest.approx(0.995, abs=5e-4)


@pytest.mark.parametrize("part", [lambda model: model, lambda model: model[0]])
def test_weights_loaded_after_apply_are_the_masters(part):
    (model, _), (other, _) = twins(), twins()
    precision = autoprec.apply(recipe("fp16-master"), model, optim.SGD(model.parameters(), lr=0))
    part(model).load_state_dict(part(other).state_dict())
    train(model, precision, steps=1)
    assert torch.equal(model[0].weight, other[0].weight)


@pytest.mark.parametrize("second", ["fp16-master", "bf16-mixed"])
def test_applying_again_to_an_optimizer_that_holds_masters(second):
    model, twin = twins()
    optimizer, reference = (optim.Adam(m.parameters(), lr=0.01, eps=1e-3) for m in (model, twin))
    for mode in ("fp16-master", second):
        train(model, autoprec.apply(recipe(mode), model, optimizer))
        train_by_hand(twin, reference)
    torch.testing.assert_close(flat(model), flat(twin), atol=3e-3, rtol=0)


def test_a_half_base_that_is_unfrozen_later_is_not_trained_without_a_master():
    model, _ = twins()
    optimizer = optim.Adam(model.parameters())
    model[0].requires_grad_(False).half()
    precision = autoprec.apply(recipe("fp16-master"), model, optimizer)
    model[0].requires_grad_(True)
    with pytest.raises(AutoprecError, match="apply the recipe again after unfreezing"):
        train(model, precision)
    train(model, autoprec.apply(recipe("fp16-master"), model, optimizer))
    assert flat(model).isfinite().all()


@pytest.mark.parametrize("mode", ["fp16-mixed", "fp16-master", "fp16-true"])
def test_frozen_and_tied_weights(mode):
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(3)), nn.Linear(4, 2))
    model[2].weight = model[0].weight
    model[1].requires_grad_(False)
    twin = copy.deepcopy(model)
    precision = autoprec.apply(recipe(mode), model, optim.SGD(model.parameters(), lr=0.2))
    frozen = flat(model[1])
    train(model, precision)
    train_by_hand(twin, optim.SGD(twin.parameters(), lr=0.2))
    assert torch.equal(flat(model[1]), frozen)
    assert model[2].weight is model[0].weight
    torch.testing.assert_close(flat(model), flat(twin), atol=2e-3, rtol=0)


@pytest.mark.parametrize("mode", ["fp32", "fp16-mixed", "fp16-master", "bf16-true"])
def test_sparse_gradients_with_repeated_rows_are_clipped_like_dense_ones(mode):
    def trained(sparse):
        model = nn.Embedding.from_pretrained(torch.ones(5, 3), freeze=False, sparse=sparse)
        optimizer = optim.SGD(model.parameters(), lr=0.5)
        precision = autoprec.apply(recipe(mode, clip_norm=1.0), model, optimizer)
        precision.backward(model(torch.tensor([1, 1, 1, 1, 2])).float().sum())
        assert precision.step()
        return flat(model)

    torch.testing.assert_close(trained(sparse=True), trained(sparse=False), atol=5e-3, rtol=0)


@pytest.mark.parametrize(
    ("build", "fields", "message"),
    [
        (optim.SGD, {"eps": 1e-4}, "sets eps, but SGD has no such setting"),
        (optim.RMSprop, {"amsgrad": True}, "sets amsgrad, but RMSprop"),
        (optim.LBFGS, {}, "closure"),
    ],
)
def test_what_an_optimizer_cannot_do_is_refused_before_any_cast(build, fields, message):
    model, _ = twins()
    with pytest.raises(AutoprecError, match=message):
        autoprec.apply(recipe("bf16-true", **fields), model, build(model.parameters()))
    assert model[0].weight.dtype == torch.float32
