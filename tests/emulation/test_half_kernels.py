import pytest
import torch
from torch import nn
from torch.nn.functional import (
    adaptive_avg_pool3d,
    avg_pool2d,
    avg_pool3d,
    batch_norm,
    conv2d,
    conv_transpose1d,
    cross_entropy,
    dropout,
    embedding,
    embedding_bag,
    group_norm,
    instance_norm,
    interpolate,
    layer_norm,
    linear,
    multi_margin_loss,
    scaled_dot_product_attention,
)

from autoprec.emulation.numerics import cuda_numerics

pytestmark = pytest.mark.usefixtures("emulated")

MANY = 5000
ZEROS = torch.zeros(MANY, dtype=torch.long)
# A function, then the shape of each of its arguments.
CASES = {
    "linear": (linear, (4, MANY), (3, MANY), (3,)),
    "bmm": (torch.bmm, (2, 3, MANY), (2, MANY, 3)),
    "addbmm": (torch.addbmm, (2, 2), (MANY, 2, 2), (MANY, 2, 2)),
    "mv": (torch.mv, (3, MANY), (MANY,)),
    "dot": (torch.dot, (MANY,), (MANY,)),
    "convolution": (conv2d, (16, 2, 20, 20), (2, 2, 3, 3), (2,)),
    "transposed convolution": (conv_transpose1d, (16, 2, 300), (2, 2, 3)),
    "layer norm": (lambda x, w, b: layer_norm(x, (8,), w, b), (MANY, 8), (8,), (8,)),
    "group norm": (lambda x, w, b: group_norm(x, 2, w, b), (50, 4, 100), (4,), (4,)),
    "batch norm": (lambda x, w, b: batch_norm(x, None, None, w, b, True), (MANY, 4), (4,), (4,)),
    "instance norm": (instance_norm, (2, 4, MANY)),
    "embedding": (lambda w: embedding(ZEROS, w), (4, 8)),
    "embedding bag": (lambda w: embedding_bag(ZEROS[None], w, mode="sum"), (4, 8)),
    "cross entropy": (lambda x: cross_entropy(x, ZEROS, reduction="sum"), (MANY, 3)),
    "margin loss": (lambda x: multi_margin_loss(x, ZEROS[:8]), (8, 3)),
    "overlapping pooling": (lambda x: avg_pool2d(x, 31, 1), (1, 1, 70, 70)),
    "3d pooling": (lambda x: avg_pool3d(x, 2), (1, 1, 4, 4, 4)),
    "adaptive 3d pooling": (lambda x: adaptive_avg_pool3d(x, 2), (1, 1, 30, 30, 30)),
    "antialiasing": (lambda x: interpolate(x, 3, mode="bilinear", antialias=True), (1, 1, 9, 9)),
}


def result_and_gradients(function, operands, half, dtype):
    """Run in `dtype` on values that `half` holds exactly."""
    operands = [operand.to(half).to(dtype).requires_grad_() for operand in operands]
    result = function(*operands)
    upstream = torch.rand(result.shape, generator=torch.Generator().manual_seed(1)) + 0.5
    return result, *torch.autograd.grad(result, operands, upstream.to(half).to(dtype))


def assert_within_roundings(function, operands, half, roundings):
    exact = result_and_gradients(function, operands, half, torch.float64)
    ours = result_and_gradients(function, operands, half, half)
    for value, expected in zip(ours, exact, strict=True):
        assert value.dtype == half
        assert (value - expected).norm() <= roundings * torch.finfo(half).eps / 2 * expected.norm()


@pytest.mark.parametrize("name", CASES)
def test_long_sums_lose_no_more_than_their_final_rounding(name, half):
    function, *shapes = CASES[name]
    assert_within_roundings(function, [torch.rand(shape) + 0.5 for shape in shapes], half, 1.5)


def test_attention_keeps_its_scores_in_fp32(half):
    operands = [torch.randn(1, 2, 64, 16) for _ in range(3)]
    assert_within_roundings(scaled_dot_product_attention, operands, half, 1.5)
    large = torch.full((1, 1, 4, 16), 300.0, dtype=half)
    mask = torch.zeros(4, 4, dtype=half)
    assert scaled_dot_product_attention(large, large, large, attn_mask=mask).equal(large)


def test_only_the_result_of_a_product_can_overflow():
    row = torch.tensor([[300.0, 300.0]], dtype=torch.float16)
    assert row @ torch.tensor([[300.0], [-299.0]], dtype=torch.float16) == 300
    assert (row @ row.T).isinf()


def test_half_batch_norm_updates_its_running_statistics(half):
    layer = nn.BatchNorm1d(2, momentum=1.0).to(half)
    values = torch.tensor([[1.0, 10.0], [3.0, 30.0]], dtype=half, requires_grad=True)
    layer(values)
    assert layer.running_mean.tolist() == [2, 20]
    assert layer.running_var.tolist() == [2, 200]
    layer.eval()(values).sum().backward()
    assert layer.bias.grad.tolist() == [2, 2]


def test_dropout_is_not_biased_by_a_rounded_scale():
    values = (torch.rand(100_000) + 1).bfloat16()
    dropped = dropout(values, 0.1).double()
    ratio = dropped.sum() / values.double()[dropped != 0].sum()
    assert ratio.item() == pytest.approx(1 / 0.9, rel=2e-4)


def test_mixed_operands_are_refused_as_on_cuda(half):
    values = torch.ones(2, 4, dtype=half)
    with pytest.raises(RuntimeError, match="dtype"):
        nn.Linear(4, 4)(values)
    with pytest.raises(RuntimeError, match="Cast the input"):
        nn.LayerNorm(4)(values)
    assert nn.BatchNorm1d(4)(values).dtype == half


def test_a_tracer_sees_one_half_op_and_no_upcasts(trace, half):
    a, b = torch.randn(4, 4, dtype=half), torch.randn(4, 4, dtype=half)
    with cuda_numerics(half=False, tf32=True), trace:
        torch.mm(a, b)
        dropout(a, 0.5)
    assert trace.ops == [("mm", {half}), ("native_dropout", {half})]


def test_kernels_run_on_several_threads():
    torch.set_num_threads(2)
    model = nn.Sequential(nn.Conv3d(2, 4, 3), nn.ConvTranspose3d(4, 2, 3), nn.Linear(8, 8)).half()
    values = model(torch.randn(4, 2, 8, 8, 8).half()).flatten(0, 2)
    (values @ values).sum().backward()
    assert all(weight.grad.isfinite().all() for weight in model.parameters())


@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16])
def test_a_loss_near_zero_keeps_its_digits(half):
    logits = torch.tensor([[8.0, 0.0, 0.0]], dtype=half)
    assert cross_entropy(logits, ZEROS[:1]).item() == pytest.approx(6.707e-4, rel=0.005)
