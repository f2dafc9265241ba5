import copy

import pytest
import torch
from torch import nn

import autoprec
from autoprec import AutoprecError, Recipe
from autoprec.reporting.snippets import snippet

pytest.importorskip("torchao")
pytestmark = pytest.mark.filterwarnings("ignore:.*so it is emulated")

SCALINGS = ["tensorwise", "rowwise", "mxfp8", "rowwise_with_gw_hp"]
# No multiple of 16 rows.
INPUTS = torch.randn(3, 5, 7, 32, generator=torch.Generator().manual_seed(1))


def network():
    torch.manual_seed(0)
    body = [nn.Linear(32, 64, bias=False), nn.ReLU(inplace=True), nn.Linear(64, 32)]
    return nn.Sequential(nn.Sequential(*body), nn.Linear(32, 32), nn.Linear(32, 3))


def applied(recipe):
    model = network()
    return autoprec.apply(recipe, model, torch.optim.SGD(model.parameters(), 0.1))


def loss_of(model, batch):
    return model(batch).float().square().mean()


def gradient(precision):
    with precision.autocast():
        precision.backward(loss_of(precision.model, INPUTS[0]))
    return precision.model[0][0].weight.grad


@pytest.mark.parametrize("scaling", SCALINGS)
def test_gradients_are_as_near_to_fp32s_as_three_bits_allow(scaling):
    true = gradient(applied("fp32"))
    own = gradient(applied({"precision": "fp8-mixed", "fp8": {"scaling": scaling}}))
    assert own.dtype == torch.float32
    assert 0.02 < (own - true).norm() / true.norm() < 0.25


def test_a_layer_that_is_skipped_kept_or_misshapen_stays_out():
    precision = applied({"precision": "fp8-mixed", "fp8": {"skip": "0.0"}, "keep_fp32": "1"})
    assert precision.layout.fp8_layers == [precision.model[0][2]]
    all_skipped = applied({"precision": "fp8-mixed", "fp8": {"skip": ["0", "1"]}})
    assert torch.equal(gradient(all_skipped), gradient(applied("bf16-mixed")))


def test_a_copy_computes_with_its_own_weights():
    precision = applied("fp8-mixed")
    copied = copy.deepcopy(precision.model)
    copied[0][0].weight.data.zero_()
    with precision.autocast():
        assert not copied[0][0](INPUTS[0]).any()
    assert list(copied.state_dict()) == list(network().state_dict())


@pytest.mark.parametrize("scaling", SCALINGS)
def test_the_printed_code_takes_the_same_steps(scaling):
    recipe = Recipe(
        precision="fp8-mixed", fp8={"scaling": scaling, "skip": ["1"]}, fused_optimizer=True
    )
    precision, model = applied(recipe), network()
    for batch in INPUTS:
        with precision.autocast():
            precision.backward(loss_of(precision.model, batch))
        precision.step()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    names = {"model": model, "optimizer": optimizer, "data": INPUTS, "compute_loss": loss_of}
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: 1)
    exec(snippet(recipe, "torch"), names | {"device": "cpu", "scheduler": scheduler})
    torch.testing.assert_close(model.state_dict(), precision.model.state_dict())


@pytest.mark.parametrize(
    ("recipe", "cause"),
    [
        ({"precision": "bf16-mixed", "fp8": {}}, "fp8 has no effect in bf16-mixed"),
        (
            {"precision": "fp8-mixed", "fp8": {"scaling": "delayed"}},
            "be 'tensorwise', 'rowwise'",
        ),
        ({"precision": "fp8-mixed", "fp8": {"skip": ["lm_head"]}}, "fp8.skip names 'lm_head'"),
    ],
)
def test_bad_settings_are_named(recipe, cause):
    with pytest.raises(AutoprecError, match=cause):
        applied(recipe)


def test_without_torchao_it_says_what_to_install(monkeypatch):
    monkeypatch.setattr("autoprec.step.fp8_linear.has_torchao", lambda: False)
    with pytest.raises(AutoprecError, match=r"pip install \"autoprec\[fp8\]\""):
        applied("fp8-mixed")


@pytest.mark.gpu
@pytest.mark.parametrize("scaling", ["tensorwise", "rowwise"])
def test_the_real_kernels_agree_with_the_emulation(scaling):
    if torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs fp8 Tensor Cores")
    recipe, model = {"precision": "fp8-mixed", "fp8": {"scaling": scaling}}, network().cuda()
    precision = autoprec.apply(recipe, model, torch.optim.SGD(model.parameters(), 0.1))
    with precision.autocast():
        precision.backward(loss_of(model, INPUTS[0].cuda()))
    emulated = gradient(applied(recipe))
    assert (model[0][0].weight.grad.cpu() - emulated).norm() < 0.1 * emulated.norm()


def printed(recipe, model):
    code = snippet(Recipe.model_validate(recipe), "torch").partition("model.to(device)")[0]
    exec(code, {"model": model})


def by_apply(recipe, model):
    autoprec.apply(recipe, model, torch.optim.SGD(model.parameters(), 0.1))


@pytest.mark.parametrize("scaling", SCALINGS)
def test_inference_mode_gives_what_no_grad_does(scaling):
    model, outputs = network(), []
    by_apply({"precision": "fp8-mixed", "fp8": {"scaling": scaling}}, model)
    for context in (torch.no_grad, torch.inference_mode):
        with context(), torch.autocast("cpu", torch.bfloat16):
            outputs.append(model(INPUTS[0]))
    assert torch.equal(*outputs)


@pytest.mark.parametrize("install", [by_apply, printed])
def test_a_forward_that_the_user_has_replaced_still_runs(install):
    layer = nn.Linear(32, 32)
    layer.forward = lambda input, stock=layer.forward: stock(input) + 100
    install({"precision": "fp8-mixed"}, layer)
    with torch.autocast("cpu", torch.bfloat16):
        assert layer(INPUTS[0]).min() > 90


def test_small_updates_are_refused_where_the_weights_are_fp32():
    with pytest.raises(AutoprecError, match="small_updates has no effect in fp8-mixed"):
        applied({"precision": "fp8-mixed", "small_updates": "stochastic"})
