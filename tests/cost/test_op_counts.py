import gc
import pickle
import weakref
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils.checkpoint import checkpoint

import autoprec
from autoprec.cost.count_step import count_flops, count_step
from autoprec.cost.counter import Counter
from autoprec.cost.flops import product_of
from autoprec.cost.op_counts import Matmul
from autoprec.emulation.numerics import cuda_numerics
from autoprec.tensors.ops import op_name
from autoprec.torch_compat.tf32_switches import allow_tf32

SGD = partial(torch.optim.SGD, lr=0.1)


def count(model, batch, run=None, *, optimizer=SGD, tf32=False, like_cuda=True, **recipe):
    """One step whose loss is the sum of `run(model, batch)`."""
    optimizer = optimizer(model.parameters())
    precision = autoprec.apply({"precision": "fp32", **recipe}, model, optimizer, guard=False)
    precision.load_state_dict(precision.state_dict())  # spares the first update its one-off check

    def forward():
        with precision.autocast():
            inputs = precision.cast(batch)
            return (run(model, inputs) if run else model(inputs)).sum()

    def update():
        if precision.scaler:
            precision.read()
        precision.update()
        precision.clear()

    emulated = like_cuda and precision.recipe.precision.half
    with cuda_numerics(half=True, tf32=False) if emulated else nullcontext():
        step = model, [optimizer], [forward], precision.backward, update
        return count_step(*step, batch=batch, batch_size=len(batch), tf32=tf32, like_cuda=like_cuda)


def ops(counts):
    return [kernel.op for kernel in counts.kernels]


def mlp(width=16):
    return nn.Sequential(nn.Linear(8, width), nn.ReLU(), nn.Linear(width, 4))


def first_output(model, batch):
    return model(batch)[0]


@pytest.fixture
def restored_switches():
    matmul, convolution = torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32
    yield
    allow_tf32(matmul=matmul, convolution=convolution)


def test_flops_of_an_mlp():
    first, second = 2 * 5 * 8 * 16, 2 * 5 * 16 * 4
    # The input needs no gradient, so the first layer has one backward matmul and the second two.
    assert count(mlp(), torch.randn(5, 8)).flops == 2 * first + 3 * second
    model = mlp()
    assert count_flops(model, lambda: model(torch.randn(5, 8))) == first + second


@pytest.mark.parametrize(
    ("layer", "multiplications", "winograd"),
    [
        (partial(nn.Conv2d, 16, 4, 3), 2 * 4 * 6 * 6 * 16 * 9, True),
        (partial(nn.Conv2d, 16, 4, 3, stride=2), 2 * 4 * 3 * 3 * 16 * 9, False),
        (partial(nn.Conv2d, 16, 16, 3, groups=16), 2 * 16 * 6 * 6 * 9, False),
        (partial(nn.ConvTranspose2d, 16, 4, 2, stride=2), 2 * 16 * 8 * 8 * 4 * 4, False),
    ],
)
def test_flops_of_convolutions(layer, multiplications, winograd):
    counts = count(layer(), torch.randn(2, 16, 8, 8, requires_grad=True))
    assert counts.flops == 3 * 2 * multiplications
    assert {kernel.winograd for kernel in counts.kernels if kernel.flops.total} == {winograd}


def test_a_convolution_of_an_empty_batch():
    assert count(nn.Conv2d(3, 4, 3), torch.randn(0, 3, 8, 8)).flops == 0


def products(counts):
    return [kernel for kernel in counts.kernels if kernel.flops.total]


def test_a_linear_layers_matmuls_and_their_alignment():
    forward, backward = products(count(nn.Linear(8, 12), torch.randn(5, 8)))
    assert (forward.matmuls, forward.aligned) == ((Matmul(5, 12, 8, 1, "rows"),), True)
    assert backward.matmuls == (Matmul(12, 8, 5, 1, "depth"),)
    half = count(nn.Linear(8, 12), torch.randn(5, 8), precision="bf16-true")
    assert not products(half)[0].aligned  # 12 values fill 48 bytes in fp32, but 24 in bf16


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(("groups", "kind"), [(2, "convolution"), (16, "depthwise")])
def test_a_convolutions_matmuls_kind_and_layout(layout, groups, kind):
    model = nn.Sequential(nn.Conv2d(16, 32, 2, 2, groups=groups), nn.BatchNorm2d(32))
    batch = torch.randn(2, 16, 8, 8).to(memory_format=layout).requires_grad_()
    counts = count(model.to(memory_format=layout), batch)
    forward, backward = products(counts)
    assert forward.matmuls == (Matmul(32, 32 / groups, 64 / groups, groups, "rows"),)
    assert [matmul.flops for matmul in backward.matmuls] == [forward.flops.total] * 2
    bias, *_, norm = counts.kernels[1:4]
    assert [kernel.kind for kernel in (forward, bias, norm)] == [kind, "strided", "batch_norm"]
    assert {k.channels_last for k in (forward, backward, norm)} == {layout is torch.channels_last}


@pytest.mark.parametrize(("scales", "kind"), [((), "matmul"), ((16, 1), "rowwise_matmul")])
def test_an_fp8_matmul(scales, kind):
    left, right = (torch.empty(16, 32, dtype=torch.float8_e4m3fn) for _ in range(2))
    given = {"self": left, "mat2": right.t(), "scale_a": torch.ones(scales)}
    found = cuda_product("_scaled_mm", torch.empty(16, 16), **given)
    assert (found.family, found.flops) == (kind, 2 * 16 * 32 * 16)
    assert found.arithmetic(has_tf32=True) == "fp8"


def test_causal_attention_skips_nearly_half_of_its_scores():
    def attend(layer, batch, *, causal):
        return functional.scaled_dot_product_attention(*[layer(batch)] * 3, is_causal=causal)

    batch = torch.randn(1, 1, 1024, 4)
    full, causal = (count(nn.Linear(4, 4), batch, partial(attend, causal=c)) for c in (False, True))
    assert causal.flops == full.flops
    assert 0.5 < products(causal)[1].values.total / products(full)[1].values.total < 0.6


def test_a_fused_optimizer_moves_fewer_bytes_in_fewer_kernels():
    def update(**options):
        layer, optimizer = nn.Linear(100, 100, bias=False), partial(torch.optim.AdamW, **options)
        kernels = count(layer, torch.randn(1, 100), optimizer=optimizer).kernels
        passes = [k.traffic.total / 40_000 for k in kernels if k.op.startswith(("_for", "_fused"))]
        return [round(each) for each in passes if each > 0.5]

    assert update(fused=True) == [4 + 3]  # it reads the weight, gradient and moments
    assert sum(update()) > 2 * 7


def test_flops_of_bilinear_and_sparse_products():
    layer = nn.Bilinear(3, 4, 5)
    assert count_flops(layer, lambda: layer(torch.ones(7, 3), torch.ones(7, 4))) == 2 * 7 * 60
    assert count_flops(layer, lambda: torch.eye(9).to_sparse() @ torch.ones(9, 2)) == 2 * 9 * 2


@pytest.mark.parametrize("like_cuda", [False, True])
def test_flops_of_a_transformer_layer(like_cuda):
    layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, batch_first=True)
    batch = torch.randn(3, 10, 16, requires_grad=True)
    linear, attention = 2 * 30 * (4 * 16 * 16 + 2 * 16 * 32), 2 * 2 * 3 * 10 * 10 * 16
    assert count(layer, batch, like_cuda=like_cuda).flops == 3 * linear + 3.5 * attention
    with torch.no_grad():
        assert count_flops(layer.eval(), lambda: layer(batch)) == linear + attention


def test_attention_that_the_cpu_cannot_fuse_is_counted_as_cudas_kernel():
    def attend(bias, batch):
        return functional.scaled_dot_product_attention(batch, batch, batch, bias.weight)

    batch, scores = torch.randn(8, 4, 128, 8, requires_grad=True), 8 * 4 * 128 * 128
    fused = count(nn.Embedding(128, 128), batch, attend, precision="bf16-mixed")
    assert (fused.flops, fused.reduced_share) == (2 * scores * 8 * 7, 1)
    unfused = count(nn.Embedding(128, 128), batch, attend, like_cuda=False)
    assert fused.peak_bytes < 2 * scores < 4 * scores < unfused.peak_bytes


@pytest.mark.parametrize(("kind", "gates"), [(nn.LSTM, 4), (nn.GRU, 3), (nn.RNN, 1)])
@pytest.mark.parametrize(("mode", "share"), [("fp32", 0), ("fp16-mixed", 1), ("bf16-true", 1)])
def test_an_rnn_is_one_fused_op_in_the_dtype_of_its_output(kind, gates, mode, share):
    rnn = kind(6, 8, num_layers=2, bidirectional=True, batch_first=True)
    batch = torch.randn(3, 20, 6)
    forward = 2 * 60 * 2 * gates * 8 * ((6 + 8) + (16 + 8))
    assert count_flops(rnn, lambda: rnn(batch)) == forward
    counts = count(rnn, batch, first_output, precision=mode)
    assert (counts.flops, counts.reduced_share) == (3 * forward, share)
    work = [(kernel.op, kernel.launches) for kernel in counts.kernels if kernel.flops.total]
    assert work == [("rnn", 2 * 20 * 4), ("rnn_backward", 2 * 20 * 4)]
    assert not {"tanh", "tanh_backward", "sigmoid"} & set(ops(counts))


def test_packed_sequences_count_only_their_tokens():
    def run(rnn, batch):
        return rnn(pack_padded_sequence(batch, [5, 2], batch_first=True))[0].data

    assert count(nn.GRU(6, 8), torch.randn(2, 5, 6), run).flops == 3 * 2 * 7 * 3 * 8 * (6 + 8)


def test_onednns_lstm():
    counts = count(nn.LSTM(6, 8), torch.randn(5, 3, 6), first_output, like_cuda=False)
    if "mkldnn_rnn_layer" not in ops(counts):
        pytest.skip("this torch has no oneDNN LSTM")
    assert counts.flops == 3 * 2 * 15 * 4 * 8 * (6 + 8)


def cuda_product(name, result=None, **given):
    """Place arguments by the op's real schema, so that a change in their order is noticed."""
    op = getattr(torch.ops.aten, name).default
    args = [given.pop(argument.name, None) for argument in op._schema.arguments]
    assert not given
    return product_of(op_name(op), args, result)


@pytest.mark.parametrize("kind", ["flash", "efficient", "cudnn"])
def test_cudas_attention_ops(kind):
    query, key = torch.empty(2, 3, 5, 8).half(), torch.empty(2, 3, 7, 8).half()
    name = f"_scaled_dot_product_{kind}_attention"
    for suffix, matmuls in (("", 2), ("_backward", 5)):
        found = cuda_product(name + suffix, query=query, key=key, value=key)
        assert found.flops == matmuls * 2 * 2 * 3 * 5 * 7 * 8
        assert found.arithmetic(has_tf32=True) == "fp16"


def test_cudnns_rnn_and_convolution_ops():
    given = {"input": torch.empty(5, 3, 6), "weight": list(nn.LSTM(6, 8).parameters())}
    assert cuda_product("_cudnn_rnn", **given).flops == 2 * 15 * 32 * 14
    assert cuda_product("_cudnn_rnn_backward", **given).flops == 4 * 15 * 32 * 14
    output, weight = torch.empty(2, 4, 6, 6), torch.empty(4, 16, 3, 3)
    given = {"self": torch.empty(2, 16, 8, 8), "weight": weight}
    assert cuda_product("cudnn_convolution", output, **given).flops == 2 * 288 * 16 * 9


def test_a_module_kept_in_fp32_lowers_the_share():
    counts = count(mlp(), torch.randn(5, 8), precision="fp16-mixed", keep_fp32=["2"])
    assert counts.reduced_share == pytest.approx(2 * 128 / (2 * 128 + 3 * 64))


@pytest.mark.parametrize(
    ("card", "matmul", "convolution", "share"),
    [
        (True, False, True, 0.4),
        (True, True, False, 0.6),
        (True, True, True, 1),
        (False, True, True, 0),
    ],
)
@pytest.mark.usefixtures("restored_switches")
@pytest.mark.filterwarnings("ignore:TF32 matmuls are now off")
def test_tf32_follows_the_card_and_torchs_switches(card, matmul, convolution, share, monkeypatch):
    monkeypatch.setattr("autoprec.step.applied.allow_tf32", lambda **_: None)
    allow_tf32(matmul=matmul, convolution=convolution)
    model = nn.Sequential(nn.Conv1d(4, 4, 1), nn.Linear(4, 4))
    assert count(model, torch.randn(2, 4, 4), tf32=card).reduced_share == pytest.approx(share)


def test_an_optimizers_own_matmuls_are_not_the_models():
    counts = count(nn.Linear(8, 8, bias=False), torch.randn(5, 8), optimizer=torch.optim.Muon)
    assert (counts.flops, counts.reduced_share) == (2 * 2 * 5 * 64, 0)
    assert any(kernel.flops.total for kernel in counts.kernels if kernel.in_update)


def test_a_view_op_that_has_to_copy_is_a_kernel():
    counter, values = Counter(mlp(), tf32=False), torch.ones(4, 8)
    for each in (values, values.t()):
        counter.__torch_dispatch__(torch.ops.aten.contiguous.default, (), (each,))
    assert [(k.op, k.traffic.total) for k in counter.kernels] == [("contiguous", 2 * values.nbytes)]


def test_views_are_free_and_a_lookup_reads_only_its_rows():
    def run(table, batch):
        return table(batch.view(2, 3).t()).transpose(0, 1).unsqueeze(0)[..., :]

    counts = count(nn.Embedding(1000, 4), torch.arange(6), run)
    assert ops(counts)[:2] == ["embedding", "sum"]
    assert [kernel.traffic.total for kernel in counts.kernels[:2]] == [48 + 96 + 96, 96 + 4]


@pytest.mark.parametrize("optimizer", [torch.optim.AdamW, partial(SGD, momentum=0.9)])
def test_the_first_step_is_described_like_a_later_one(optimizer):
    model, batch = mlp(64), torch.randn(500, 8)
    kept = optimizer(model.parameters())
    first, second = (count(model, batch, optimizer=lambda _: kept) for _ in range(2))
    assert first.peak_bytes == second.peak_bytes
    assert sorted(first.kernels) == sorted(second.kernels)
    assert kept.param_groups[0]["foreach"] is None


def test_optimizers_default_to_foreach_as_on_cuda():
    def kernels(layers, **options):
        model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(layers)))
        counts = count(model, torch.randn(2, 4), optimizer=partial(torch.optim.Adam, **options))
        return sum(kernel.op.endswith("addcdiv") for kernel in counts.kernels)

    assert (kernels(3), kernels(3, foreach=False)) == (1, 6)


@pytest.mark.parametrize(("mode", "waits"), [("bf16-mixed", 0), ("fp16-mixed", 1)])
def test_only_a_loss_scaler_makes_the_host_wait(mode, waits):
    counts = count(mlp(), torch.randn(5, 8), optimizer=torch.optim.Adam, precision=mode)
    assert sum(kernel.waits for kernel in counts.kernels) == waits


@pytest.mark.parametrize(
    ("mode", "optimizer", "bytes_per_weight"),
    [
        ("fp32", SGD, 4 + 4),
        ("fp32", torch.optim.Adam, 4 + 4 + 8 + 4),  # two moments, and foreach's denominator
        ("bf16-true", torch.optim.Adam, 2 + 2 + 4 + 2),
        ("fp16-master", torch.optim.Adam, 4 + 4 + 8 + 4),  # the half copy is gone by the update
    ],
)
def test_memory_of_weights(mode, optimizer, bytes_per_weight):
    layer = nn.Linear(300, 200, bias=False)
    counts = count(layer, torch.randn(1, 300), optimizer=optimizer, precision=mode)
    assert counts.peak_bytes == pytest.approx(60_000 * bytes_per_weight, rel=0.01)


def test_memory_of_activations_leaves_out_the_rest_of_the_data_set():
    model = nn.Sequential(nn.Linear(10, 10), *(nn.Tanh() for _ in range(5)))
    batch = torch.randn(50_000, 10)[:5000]
    # The batch, five saved outputs, and the first gradient, which is made before any is freed.
    assert count(model, batch).peak_bytes == pytest.approx(7 * batch.nbytes, rel=0.01)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_trades_flops_for_memory(reentrant):
    def run(layers, batch, *, saving):
        for layer in layers:
            block = partial(first_output, layer)
            batch = checkpoint(block, batch, use_reentrant=reentrant) if saving else block(batch)
        return batch

    layers = nn.ModuleList(nn.GRU(8, 8) for _ in range(6))
    batch = torch.randn(3, 200, 8, requires_grad=True)
    plain, saving = (count(layers, batch, partial(run, saving=saving)) for saving in (False, True))
    assert saving.flops == pytest.approx(plain.flops * 4 / 3)
    assert saving.peak_bytes < 0.6 * plain.peak_bytes


@pytest.mark.parametrize("mode", ["fp32", "fp16-mixed", "fp16-master"])
def test_a_scaled_census_agrees_with_one_counted_at_that_size(mode):
    def counted(samples):
        model = nn.Sequential(
            nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(800, 10)
        )
        batch = torch.randn(samples, 3, 12, 12)
        return count(model, batch, optimizer=torch.optim.Adam, precision=mode)

    scaled, real = counted(2).at_batch_size(200), counted(200)
    assert scaled.flops == real.flops
    assert [k.matmuls for k in scaled.kernels] == [k.matmuls for k in real.kernels]
    assert scaled.peak_bytes == pytest.approx(real.peak_bytes, rel=0.01)
    traffic = [sum(kernel.traffic.total for kernel in c.kernels) for c in (scaled, real)]
    assert traffic[0] == pytest.approx(traffic[1], rel=0.01)


def test_sparse_gradients_are_counted_at_their_own_size():
    counts = count(nn.Embedding(10_000, 4, sparse=True), torch.arange(6))
    assert counts.peak_bytes == pytest.approx(160_000, rel=0.01)


def test_counting_changes_nothing_and_keeps_nothing():
    torch.manual_seed(0)
    counted, batch = nn.LSTM(4, 4), torch.randn(5, 2, 4)
    plain = pickle.loads(pickle.dumps(counted))
    counts = count(counted, batch, first_output)
    first_output(plain, batch).sum().backward()
    SGD(plain.parameters()).step()
    torch.testing.assert_close(counted.state_dict(), plain.state_dict(), rtol=0, atol=0)
    assert pickle.loads(pickle.dumps(counts)) == counts
    weight = weakref.ref(counted.weight_hh_l0)
    del counted
    gc.collect()
    assert weight() is None


def test_torch_is_restored_after_an_error():
    def patched():
        return functional.scaled_dot_product_attention, torch._VF.lstm, torch.Tensor.tolist

    before = patched()
    with pytest.raises(RuntimeError, match="input_size"):
        count(nn.LSTM(4, 4), torch.randn(5, 2, 3), first_output)
    assert patched() == before


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
@pytest.mark.parametrize("mode", ["fp32", "fp16-mixed"])
def test_counts_agree_with_a_real_gpu(mode):
    def counted(device):
        layer = nn.TransformerEncoderLayer(256, 4, dropout=0.0, batch_first=True, device=device)
        batch = torch.randn(32, 256, 256, device=device)
        options = {"optimizer": torch.optim.Adam, "like_cuda": device == "cpu"}
        return count(layer, batch, precision=mode, **options)

    counted("cuda")  # allocates cuBLAS's workspaces
    gc.collect()
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    real, predicted = counted("cuda"), counted("cpu")
    assert real.peak_bytes == pytest.approx(torch.cuda.max_memory_allocated() - before, rel=0.15)
    assert predicted.peak_bytes == pytest.approx(real.peak_bytes, rel=0.15)
    assert (predicted.flops, predicted.reduced_share) == (real.flops, real.reduced_share)
