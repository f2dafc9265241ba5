"""The training step of `autoprec.apply`: scaling, skipping, accumulating, resuming, compiling."""

import io
from types import SimpleNamespace

import pytest
import torch
from torch import nn, optim

import autoprec
from autoprec import AutoprecError, Guard, GuardWarning, Recipe

EVERY_FIELD = {
    "keep_fp32": ["3"],
    "loss_scale": {"init": 256, "growth_interval": 3},
    "eps": 1e-3,
    "clip_norm": 0.5,
    "lr_scale": 0.5,
    "warmup_steps": 6,
    "amsgrad": True,
}
BATCHES = torch.randn(8, 16, 4, generator=torch.Generator().manual_seed(1))


def build(recipe, *, seed=0, optimizer=optim.AdamW, **options):
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.Tanh(), nn.Linear(8, 2))
    optimizer = optimizer(model.parameters(), lr=0.05)
    scheduler = optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    precision = autoprec.apply(recipe, model, optimizer, scheduler=scheduler, **options)
    return SimpleNamespace(
        model=model, optimizer=optimizer, scheduler=scheduler, precision=precision
    )


def loss_of(model, batch):
    return (model(batch).float() - batch[:, :2].float()).square().mean()


def step(run, batch, factor=1.0):
    with run.precision.autocast():
        loss = loss_of(run.model, run.precision.cast(batch)) * factor
    run.precision.backward(loss)
    return run.precision.step()


def flat(run):
    return torch.cat([p.detach().float().flatten() for p in run.model.parameters()])


def test_fp16_mixed_equals_autocast_with_torchs_own_scaler():
    settings = {"init": 2.0**19, "growth_interval": 2}
    ours = build(Recipe(precision="fp16-mixed", loss_scale=settings, clip_norm=0.5))
    stock = build("fp32")
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**19, growth_interval=2)
    updated = []
    for batch in [*BATCHES, *BATCHES]:
        updated.append(step(ours, batch))
        with torch.autocast("cpu", torch.float16):
            loss = loss_of(stock.model, batch)
        scaler.scale(loss).backward()
        scaler.unscale_(stock.optimizer)
        nn.utils.clip_grad_norm_(stock.model.parameters(), 0.5)
        scaler.step(stock.optimizer)
        scaler.update()
        stock.optimizer.zero_grad()
        stock.scheduler.step()
        assert ours.precision.loss_scale == scaler.get_scale()
    assert set(updated) == {True, False}
    torch.testing.assert_close(flat(ours), flat(stock))


@pytest.mark.parametrize("dynamic", [True, False])
@pytest.mark.parametrize("mode", ["fp16-mixed", "fp16-master", "fp16-true"])
def test_an_overflow_skips_the_update_and_the_warmup_but_not_the_schedule(mode, dynamic):
    def fused(params, lr):
        return optim.AdamW(params, lr, fused=True)

    scale = {"init": 256, "dynamic": dynamic}
    recipe = Recipe(precision=mode, loss_scale=scale, eps=1e-2, warmup_steps=4)
    run, clean = build(recipe, optimizer=fused), build(recipe, optimizer=fused)
    assert not step(run, BATCHES[0], factor=1e6)
    assert torch.equal(flat(run), flat(clean))
    assert run.precision.loss_scale == (128 if dynamic else 256)
    assert step(run, BATCHES[1])
    clean.precision.advance_schedule()
    assert step(clean, BATCHES[1])
    assert run.scheduler.last_epoch == 2
    torch.testing.assert_close(flat(run), flat(clean), atol=1e-4, rtol=0)


@pytest.mark.parametrize("mode", ["fp16-mixed", "fp16-master"])
def test_the_scale_saves_gradients_that_would_underflow(mode):
    def norm(scale):
        run = build(Recipe(precision=mode, loss_scale=scale))
        with run.precision.autocast():
            run.precision.backward(loss_of(run.model, run.precision.cast(BATCHES[0])) * 1e-8)
        return run.precision.read().gradient_norm

    exact = build("fp32")
    exact.precision.backward(loss_of(exact.model, BATCHES[0]) * 1e-8)
    assert norm(None) == 0
    assert norm({"init": 2.0**24}) / exact.precision.read().gradient_norm == pytest.approx(1, 0.01)


@pytest.mark.parametrize("mode", ["fp32", "fp16-mixed", "fp16-master", "fp16-true"])
def test_clipping_acts_on_the_unscaled_norm(mode):
    recipe = Recipe(precision=mode, loss_scale={"init": 256}, clip_norm=0.5)
    run = build(recipe, optimizer=optim.SGD)
    before = flat(run)
    step(run, BATCHES[0], factor=10)
    assert (flat(run) - before).norm().item() == pytest.approx(0.05 * 0.5, rel=0.02)


@pytest.mark.parametrize("mode", ["fp32", "fp16-mixed", "fp16-master"])
def test_accumulation_equals_one_large_batch(mode):
    recipe = Recipe(precision=mode, loss_scale={"init": 256}, warmup_steps=3)
    whole, parts = (build(recipe, optimizer=optim.SGD, accumulate=n) for n in (1, 4))
    for batch in BATCHES[:3]:
        step(whole, batch)
        assert [step(parts, part) for part in batch.chunk(4)] == [False, False, False, True]
    assert parts.scheduler.last_epoch == 3
    torch.testing.assert_close(flat(parts), flat(whole), atol=5e-4, rtol=0)


@pytest.mark.parametrize(
    "mode", ["fp32", "bf16-mixed", "fp16-mixed", "fp16-master", "bf16-true", "fp16-true"]
)
def test_resuming_equals_an_uninterrupted_run(mode):
    recipe = Recipe(precision=mode, **EVERY_FIELD)
    whole, first, second = build(recipe), build(recipe), build(recipe, seed=1)
    for batch in BATCHES:
        assert step(whole, batch)
    for batch in BATCHES[:4]:
        step(first, batch)
    file = io.BytesIO()
    torch.save({name: part.state_dict() for name, part in vars(first).items()}, file)
    for name, state in torch.load(io.BytesIO(file.getvalue()), weights_only=True).items():
        getattr(second, name).load_state_dict(state)
    for batch in BATCHES[4:]:
        step(second, batch)
    assert torch.equal(flat(second), flat(whole))
    assert second.precision.loss_scale == whole.precision.loss_scale == 1024
    assert second.optimizer.param_groups[0]["lr"] == pytest.approx(0.05 * 0.9**8)


def test_state_from_another_mode_is_refused():
    with pytest.raises(AutoprecError, match="saved in fp16-mixed, not bf16-mixed"):
        build("bf16").precision.load_state_dict(build("fp16").precision.state_dict())


def test_a_plateau_scheduler_is_left_to_the_caller():
    model = nn.Linear(4, 2)
    optimizer = optim.SGD(model.parameters())
    scheduler = optim.lr_scheduler.ReduceLROnPlateau(optimizer)
    precision = autoprec.apply("fp32", model, optimizer, scheduler=scheduler)
    assert step(SimpleNamespace(model=model, precision=precision), BATCHES[0])
    assert scheduler.last_epoch == 0


def test_misuse_is_named():
    with pytest.raises(AutoprecError, match="needs a backward"):
        build("fp32").precision.step()
    with pytest.raises(AutoprecError, match="accumulate must be"):
        build("fp32", accumulate=0)
    with pytest.raises(AutoprecError, match="not a precision mode"):
        build("fp17")


@pytest.mark.parametrize(
    ("mode", "guarded"), [("bf16-mixed", False), ("fp16-master", False), ("fp16-mixed", True)]
)
def test_compiling_after_apply(mode, guarded, tmp_path):
    recipe = Recipe(precision=mode, **EVERY_FIELD)
    guard = Guard(folder=tmp_path, watch_every=3) if guarded else False
    eager, compiled = build(recipe), build(recipe, guard=guard)
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch.compiler.reset()
    compiled.model = torch.compile(compiled.model, backend=backend, fullgraph=True)
    for batch in BATCHES:
        assert step(eager, batch)
        assert step(compiled, batch)
    if guarded:
        with pytest.warns(GuardWarning, match="the loss is nan"):
            assert not step(compiled, BATCHES[0] * torch.nan)
    torch.compiler.reset()
    assert len(graphs) == 1
    torch.testing.assert_close(flat(compiled), flat(eager), atol=1e-4, rtol=0)


def test_a_kept_module_keeps_its_fp32_backward_pass_when_compiled():
    model = nn.Sequential(nn.Linear(4, 2))
    recipe = Recipe(precision="fp16-mixed", keep_fp32=["0"], loss_scale=None)
    precision = autoprec.apply(recipe, model, optim.SGD(model.parameters()))
    with precision.autocast():
        output = torch.compile(model, backend="aot_eager")(torch.full((1, 4), 1e6))
    precision.backward(output.sum())
    torch.compiler.reset()
    assert (model[0].weight.grad == 1e6).all()


def test_a_kept_module_with_keywords_and_containers_compiles_whole():
    class Block(nn.Linear):
        def forward(self, pair, *, mask=None, gain=1.0):
            return {"out": super().forward(pair[0] + pair[1]) * gain, "mask": mask}

    model = Block(4, 2)
    recipe = Recipe(precision="bf16-true", keep_fp32=[""])
    precision = autoprec.apply(recipe, model, optim.SGD(model.parameters()))
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    output = compiled(precision.cast([BATCHES[0], BATCHES[1]]), mask=None, gain=2.0)
    torch.compiler.reset()
    assert (model.weight.dtype, output["out"].dtype) == (torch.float32, torch.bfloat16)
