"""The dtypes that a recipe really produces in a model."""

import copy
import pickle
import warnings

import pytest
import torch
from torch import nn

import autoprec
from autoprec import AutoprecError, Recipe
from autoprec.step.layout import Layout

F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16


@pytest.fixture(autouse=True)
def _torch_switches():
    matmul, convolution = torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32
    with torch.random.fork_rng():
        torch.manual_seed(0)
        yield
    torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32 = matmul, convolution


class Probe(nn.Linear):
    """Records dtypes from inside its forward, past any casts around it."""

    def forward(self, x):
        y = super().forward(x)
        self.forward_dtype = y.dtype
        if y.requires_grad:
            y.grad_fn.register_prehook(lambda into: setattr(self, "backward_dtype", into[0].dtype))
        return y


def network():
    return nn.Sequential(Probe(4, 8), nn.LayerNorm(8), Probe(8, 8), nn.BatchNorm1d(8), Probe(8, 2))


def apply(model, precision, **fields):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*has no TF32")
        return autoprec.apply(Recipe(precision=precision, **fields), model, optimizer)


def run(model, precision, batch=None):
    with precision.autocast():
        output = model(precision.cast(torch.randn(6, 4) if batch is None else batch))
    precision.backward(output.float().square().mean() / 100)
    return output


@pytest.mark.parametrize(
    ("mode", "weights", "norms", "arithmetic"),
    [
        ("fp32", F32, F32, F32),
        ("tf32", F32, F32, F32),
        ("fp16-mixed", F32, F32, F16),
        ("bf16-mixed", F32, F32, BF16),
        ("fp16-master", F32, F32, F16),
        ("fp16-true", F16, F16, F16),
        ("bf16-true", BF16, BF16, BF16),
    ],
)
def test_dtypes_in_forward_and_backward(mode, weights, norms, arithmetic):
    model = network()
    keys = list(model.state_dict())
    run(model, apply(model, mode))
    for layer in model[::2]:
        assert (layer.forward_dtype, layer.backward_dtype) == (arithmetic, arithmetic)
        assert (layer.weight.dtype, layer.weight.grad.dtype) == (weights, weights)
    assert {model[1].weight.dtype, model[3].weight.dtype, model[3].running_var.dtype} == {norms}
    assert model[3].num_batches_tracked.dtype == torch.int64
    assert list(model.state_dict()) == keys
    assert torch.backends.cuda.matmul.allow_tf32 == (mode == "tf32")


def test_tf32_warns_where_it_runs_as_fp32():
    model = network()
    with pytest.warns(UserWarning, match="has no TF32"):
        autoprec.apply("tf32", model, torch.optim.SGD(model.parameters()))


@pytest.mark.parametrize(
    ("mode", "half", "output"),
    [
        ("fp16-mixed", F16, F32),
        ("bf16-mixed", BF16, F32),
        ("fp16-master", F16, F16),
        ("fp16-true", F16, F16),
        ("bf16-true", BF16, BF16),
    ],
)
def test_a_kept_module_runs_in_fp32(mode, half, output):
    model = network()
    keys = list(model.state_dict())
    assert run(model, apply(model, mode, keep_fp32=["4"])).dtype == output
    assert (model[4].forward_dtype, model[4].backward_dtype, model[4].weight.dtype) == (F32,) * 3
    assert model[2].forward_dtype == half
    assert list(model.state_dict()) == keys


def test_a_kept_module_cures_an_overflow():
    def output(**fields):
        model = nn.Sequential(nn.Linear(4, 2))
        nn.init.constant_(model[0].weight, 1000.0)
        return run(model, apply(model, "fp16-mixed", **fields), torch.full((1, 4), 100.0))

    assert output().isinf().all()
    assert output(keep_fp32=["0"]).isfinite().all()


def test_keeping_a_module_list_keeps_its_members():
    class Stack(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.rest = Probe(4, 4), nn.ModuleList([Probe(4, 4), Probe(4, 4)])

        def forward(self, x):
            return self.rest[1](self.rest[0](self.first(x)))

    model = Stack()
    run(model, apply(model, "bf16-true", keep_fp32=["rest"]))
    assert [m.forward_dtype for m in (model.first, *model.rest)] == [BF16, F32, F32]


def test_every_owner_of_a_kept_tied_weight_runs_in_fp32():
    model = nn.Sequential(Probe(4, 4), Probe(4, 4), Probe(4, 4))
    model[2].weight = model[0].weight
    run(model, apply(model, "fp16-true", keep_fp32=["0"]))
    assert model[2].weight is model[0].weight
    assert [layer.forward_dtype for layer in model] == [F32, F16, F32]


def test_a_misspelt_module_is_refused_before_anything_changes():
    model = nn.ModuleDict({"encoder": nn.Linear(2, 2)})
    with pytest.raises(AutoprecError, match="did you mean 'encoder'"):
        apply(model, "bf16-true", keep_fp32=["encodr"])
    assert model.encoder.weight.dtype == F32


@pytest.mark.parametrize("mode", ["fp32", "fp16-mixed", "bf16-mixed"])
def test_a_half_checkpoint_is_trained_in_fp32(mode):
    model = network().half()
    apply(model, mode)
    assert {p.dtype for p in model.parameters()} == {F32}


def test_a_frozen_half_base_stays_half_under_autocast():
    model = network().half()
    model[0].requires_grad_(False)
    run(model, apply(model, "fp16-mixed"))
    assert (model[0].weight.dtype, model[2].weight.dtype) == (F16, F32)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
@pytest.mark.parametrize("mode", ["bf16-mixed", "bf16-true"])
def test_a_copy_of_the_model_uses_its_own_weights(mode, clone):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2))
    precision = apply(model, mode, keep_fp32=["1"])
    twin = clone(model)
    twin.load_state_dict({key: value * 0 for key, value in model.state_dict().items()})
    assert not run(twin, precision).any()
    assert run(model, precision).all()


def test_a_second_recipe_replaces_the_first():
    model = network()
    apply(model, "fp16-true", keep_fp32=["2"])
    run(model, apply(model, "bf16-mixed", keep_fp32=["4"]))
    assert [layer.forward_dtype for layer in model[::2]] == [BF16, BF16, F32]


def test_a_borrowed_layout_leaves_the_model_as_it_was():
    model, batch = network().eval(), torch.randn(6, 4)
    before = model(batch)
    layout = Layout(Recipe(precision="bf16-true", keep_fp32=["2"]), model)
    with layout.borrowed():
        assert model(layout.cast(batch)).dtype == BF16
    assert torch.equal(model(batch), before)


def test_a_teacher_does_not_take_the_fused_path_past_a_kept_module():
    model = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True).eval()
    model.linear2 = Probe(8, 4)
    precision = apply(model, "bf16-true", keep_fp32=["linear2"])
    with precision.training(), torch.no_grad():
        model(precision.cast(torch.randn(2, 3, 4)))
    assert model.linear2.forward_dtype == F32
    assert torch.backends.mha.get_fastpath_enabled()


def test_cast_leaves_integers_and_float64_alone():
    batch = {"x": [torch.ones(1)], "ids": torch.ones(1).long(), "t": torch.ones(1).double()}
    cast = apply(network(), "fp16-true").cast(batch)
    assert (cast["x"][0].dtype, cast["ids"].dtype) == (F16, torch.int64)
    assert (cast["t"].dtype, batch["x"][0].dtype) == (torch.float64, F32)
