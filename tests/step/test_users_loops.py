"""What people already have in their loops and models, which `apply` and the guard must not harm."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import autoprec
from autoprec import AutoprecError, GuardWarning

pytestmark = pytest.mark.usefixtures("project")


def train(model, loss_of, recipe="fp16-mixed", steps=12, between=lambda: None, **options):
    precision = autoprec.apply(recipe, model, torch.optim.SGD(model.parameters(), 0.01), **options)
    updated = []
    for step in range(steps):
        with precision.autocast():
            loss = loss_of(step, precision.cast)
        precision.backward(loss)
        between()
        updated.append(precision.step())
    return updated


def far_off(model, *shape):
    """A loss so large that the scaler skips the first steps, as it ordinarily does."""
    return lambda *_: (model(torch.randn(*shape)).float() - 10).square().mean()


@pytest.mark.parametrize("accumulate", [1, 3])
@pytest.mark.parametrize("mode", ["fp16-mixed", "fp16-master", "fp16-true"])
def test_clipping_between_backward_and_step_sees_and_changes_true_gradients(mode, accumulate):
    def run(recipe):
        torch.manual_seed(0)
        model, x, norms = nn.Linear(16, 4), torch.randn(64, 16), []
        start = model.weight.detach().half().float()
        train(
            model,
            lambda _, cast: 20 * F.cross_entropy(model(cast(x)).float(), x[:, :4].argmax(1)),
            recipe,
            between=lambda: norms.append(nn.utils.clip_grad_norm_(model.parameters(), 5).item()),
            accumulate=accumulate,
        )
        return [*norms, (model.weight.float() - start).norm().item()]

    found = run({"precision": mode, "loss_scale": {"init": 256}})
    assert found == pytest.approx(run("fp32"), rel=0.02)


def test_clipping_by_value_does_not_hide_an_overflow():
    model = nn.Linear(1, 1)
    clamp = lambda: nn.utils.clip_grad_value_(model.parameters(), 1.0)  # noqa: E731
    assert train(model, far_off(model, 1, 1), steps=1, between=clamp) == [False]


def test_a_skip_keeps_a_growing_cache():
    class Positions(nn.Linear):
        cached = 0

        def forward(self, x):
            if x.shape[1] > self.cached:
                self.cached, self.cos = x.shape[1], torch.arange(x.shape[1])[:, None].cos()
            return super().forward(x * self.cos[: x.shape[1]])

    model = Positions(8, 8)
    model.register_buffer("cos", torch.zeros(4, 1), persistent=False)
    updated = train(model, far_off(model, 2, 16, 8), guard=True)
    assert (updated[0], updated[-1], len(model.cos)) == (False, True, 16)


@pytest.mark.filterwarnings("ignore::autoprec.GuardWarning")
@pytest.mark.parametrize("first_loss", [1.0, torch.nan])
def test_neither_a_skip_nor_a_fault_changes_llama_s_dynamic_rope(first_loss):
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(
        **dict.fromkeys(["vocab_size", "hidden_size", "intermediate_size"], 16),
        num_hidden_layers=1,
        num_attention_heads=2,
        max_position_embeddings=8,
        rope_parameters={"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4},
    )
    tokens = torch.randint(16, (2, 32))

    def frequencies(guard):
        model = transformers.LlamaForCausalLM(config)
        recipe = {"precision": "fp16-mixed", "loss_scale": {"init": 2**24}}
        loss_of = lambda step, _: model(tokens, labels=tokens).loss * (step or first_loss)  # noqa: E731
        assert not train(model, loss_of, recipe, steps=2, guard=guard)[0]
        return model.model.rotary_emb.inv_freq

    assert torch.equal(frequencies(guard=True), frequencies(guard=False))


@pytest.mark.parametrize("kind", ["expanded", "emptied", "sparse", "mask", "lazy"])
def test_unusual_buffers_are_no_fault(kind):
    model = nn.Sequential(nn.LazyBatchNorm1d() if kind == "lazy" else nn.Tanh(), nn.Linear(8, 2))
    first = {"expanded": torch.arange(8.0).expand(4, -1), "sparse": torch.eye(3).to_sparse()}
    later = {"emptied": None, "mask": torch.tensor([0, -torch.inf])}
    model.register_buffer("extra", first.get(kind, torch.zeros(2)))
    if kind in later:
        model.register_forward_pre_hook(lambda *_: setattr(model, "extra", later[kind]))
    with warnings.catch_warnings():
        warnings.simplefilter("error", GuardWarning)
        updated = train(model, far_off(model, 16, 8), guard=True)
    assert (updated[0], updated[-1]) == (False, True)
    assert kind not in later or model.extra is later[kind]


def test_statistics_that_become_inf_under_a_finite_loss_are_put_back():
    model = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Linear(16, 2))

    def loss_of(step, _):
        return model(torch.randn(64, 8) * (1e20 if step == 5 else 1)).square().mean()

    with pytest.warns(GuardWarning, match=r"step 6: 1\.running_var is no longer finite"):
        updated = train(model, loss_of, "bf16-mixed", guard=True)
    assert updated == [step != 5 for step in range(12)]
    assert max(model[1].running_var.max(), model[1].running_mean.abs().max()) < 10


@pytest.mark.parametrize(("cache", "casts"), [(True, 1), (False, 50)])
def test_the_cache_casts_a_reused_weight_once(cache, casts):
    layer, saved = nn.Linear(64, 64), []
    recipe = {"precision": "bf16-mixed", "autocast_cache": cache}
    precision = autoprec.apply(recipe, layer, torch.optim.SGD(layer.parameters(), 0.1))
    with torch.autograd.graph.saved_tensors_hooks(saved.append, id), precision.autocast():
        for _ in range(50):
            layer(torch.ones(1, 64, requires_grad=True))
    assert len({t.untyped_storage().data_ptr() for t in saved if t.shape == (64, 64)}) == casts


def test_the_cache_does_not_outlive_an_update():
    layer = nn.Linear(1, 1)
    recipe = {"precision": "bf16-mixed", "autocast_cache": True}
    precision = autoprec.apply(recipe, layer, torch.optim.SGD(layer.parameters(), 1.0))
    with precision.autocast():
        precision.backward(before := layer(torch.ones(1)).sum())
        precision.step()
        assert layer(torch.ones(1)).item() == pytest.approx(before.item() - 2, abs=0.05)


def guarded_step(precision, model, value):
    with precision.autocast():
        precision.backward(model(torch.full((1, 1), value)).float().sum())
    return precision.step()


def test_stopping_at_a_fault_spares_headroom_and_the_step_after():
    model = nn.Linear(1, 1)
    nn.init.ones_(model.weight)
    recipe = {"precision": "fp16-mixed", "loss_scale": None}
    precision = autoprec.apply(recipe, model, torch.optim.SGD(model.parameters(), 0), guard=True)
    with warnings.catch_warnings(record=True) as shown:
        warnings.simplefilter("error", GuardWarning)
        assert guarded_step(precision, model, 2e4)
        with pytest.raises(GuardWarning, match="step 2: the loss is nan"):
            guarded_step(precision, model, torch.nan)
        assert guarded_step(precision, model, 1.0)
    assert "3.3x of headroom" in str(shown[0].message)


@pytest.mark.parametrize("guarded_before", [True, False])
def test_the_guard_counts_on_after_a_resume(guarded_before):
    model = nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    earlier = autoprec.apply("fp32", model, optimizer, guard=guarded_before)
    assert all(guarded_step(earlier, model, 1.0) for _ in range(7))
    precision = autoprec.apply("fp32", model, optimizer, guard=True)
    precision.load_state_dict(earlier.state_dict())
    with pytest.warns(GuardWarning, match=r"step 8: .*step-8\.pt"):
        guarded_step(precision, model, torch.nan)


def test_tf32_that_a_recipe_was_not_tested_with_is_turned_off_aloud():
    model = nn.Linear(1, 1)
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    with pytest.warns(UserWarning, match="TF32 matmuls are now off"):
        autoprec.apply("bf16-mixed", model, torch.optim.SGD(model.parameters(), 0.1))
    assert not torch.backends.cuda.matmul.allow_tf32


def test_arguments_of_the_wrong_kind_are_named():
    model = nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with pytest.raises(AutoprecError, match=r"optimizer must be one from torch\.optim, not None"):
        autoprec.apply("fp32", model, None)
    with pytest.raises(AutoprecError, match=r"model must be a torch\.nn\.Module, not SGD"):
        autoprec.apply("fp32", optimizer, model)
    with pytest.raises(AutoprecError, match="scheduler, a float, has no step"):
        autoprec.apply("fp32", model, optimizer, scheduler=0.1)


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_gradient_that_the_loop_drops_does_not_reach_the_master_weight(accumulate):
    model = nn.Linear(1, 1).half()
    weight, bias = model.weight.item(), model.bias.item()
    train(
        model,
        lambda _, cast: model(cast(torch.ones(1))).sum(),
        {"precision": "fp16-master", "loss_scale": {"init": 8}},
        between=lambda: setattr(model.weight, "grad", None),
        accumulate=accumulate,
    )
    assert model.weight.item() == weight
    assert model.bias.item() == pytest.approx(bias - 0.12 / accumulate, abs=2e-3)


class Viewing(nn.Module):
    """In evaluation it needs the usual layout."""

    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.head = nn.Conv2d(2, 4, 3), nn.LayerNorm(16), nn.Linear(16, 16)

    def forward(self, x, flatten=lambda y: y.view(len(y), -1)):
        return self.head(self.norm(flatten(self.conv(x))))


@pytest.mark.filterwarnings("ignore:.*is emulated")
@pytest.mark.parametrize("how", ["no_grad", "inference_mode", "eval mode"])
@pytest.mark.parametrize(
    "recipe",
    [
        {"precision": "fp16-mixed"},
        {"precision": "fp16-master"},
        {"precision": "bf16-true", "keep_fp32": ["norm"]},
        {"precision": "fp32", "channels_last": True},
        {"precision": "fp8-mixed"},
    ],
    ids=lambda recipe: recipe["precision"],
)
def test_evaluation_equals_that_of_the_unreduced_model(recipe, how):
    if recipe["precision"] == "fp8-mixed":
        pytest.importorskip("torchao")
    model, plain, x = Viewing(), Viewing(), torch.randn(16, 2, 4, 4)
    precision = autoprec.apply(recipe, model, torch.optim.SGD(model.parameters(), 0.01))

    def step():
        model.train()
        with precision.autocast():
            output = model(precision.cast(x), nn.Flatten())
        precision.backward(output.float().square().mean())
        precision.step()
        return output.dtype, model.conv.weight.dtype, model.conv.weight.stride()

    before = step()
    plain.load_state_dict(model.state_dict())
    model.train(how != "eval mode")
    with getattr(torch, how, torch.enable_grad)(), precision.autocast():
        assert torch.equal(model(precision.cast(x)), plain(x))
    assert step() == before


@pytest.mark.parametrize("mode", ["bf16-mixed", "bf16-true"])
def test_training_in_eval_mode_is_reduced_from_the_second_step(mode):
    model, seen = nn.Linear(4, 4).eval(), []

    def loss_of(_, cast):
        seen.append((output := model(cast(torch.ones(4)))).dtype)
        return output.float().square().mean()

    assert all(train(model, loss_of, mode, steps=3))
    assert seen == [torch.float32, torch.bfloat16, torch.bfloat16]


def test_a_teacher_within_the_step_is_reduced():
    model, teacher = nn.Linear(4, 4), nn.Linear(4, 4)
    precision = autoprec.apply("bf16-mixed", model, torch.optim.SGD(model.parameters(), 0.1))
    with precision.autocast(), torch.no_grad(), precision.autocast():
        assert teacher(torch.ones(4)).dtype == torch.bfloat16
