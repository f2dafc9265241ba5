from contextlib import ExitStack

import pytest
import torch
from torch import nn
from torch.nn.functional import dropout, scaled_dot_product_attention

from autoprec.emulation.numerics import cuda_numerics
from autoprec.emulation.randomness import paired_randomness
from autoprec.torch_compat.overrides import Override, overriding
from tests.emulation.draws import DRAWS, draw, same_draw


def paired(**options):
    return paired_randomness(nn.Identity(), "cpu", **options)


@pytest.fixture
def _draws_like_cuda():
    """CUDA's kernels deal numbers out in vectors, whose length depends on dtype and layout."""

    def depends_on_dtype(native, values, *args, **kwargs):
        generator = kwargs.get("generator") or torch.default_generator
        if values.element_size() == 2 or not values.is_contiguous():
            torch.randint(2, (3,), generator=generator)
        return native(values, *args, **kwargs)

    names = (
        *("native_dropout", "bernoulli_.float", "bernoulli_.Tensor", "uniform_"),
        *("normal_", "normal.Tensor_Tensor", "exponential_"),
    )
    with overriding(Override(name, "CPU", depends_on_dtype) for name in names):
        yield


@pytest.mark.usefixtures("_draws_like_cuda")
@pytest.mark.parametrize("name", DRAWS)
def test_draws_do_not_depend_on_dtype_or_layout(name, half):
    assert not same_draw(draw(name, half), draw(name, torch.float32))
    with paired():
        expected = draw(name, torch.float32)
        assert same_draw(draw(name, half), expected)
        assert same_draw(draw(name, half, transposed=True), expected)
        assert same_draw(draw(name, torch.float32, transposed=True), expected)
    assert not same_draw(draw(name, half), draw(name, torch.float32))


@pytest.mark.usefixtures("_draws_like_cuda")
@pytest.mark.parametrize("order", [1, -1])
def test_pairing_nests_with_the_numerics_in_either_order(order, half, trace):
    with ExitStack() as stack:
        for context in [paired(), cuda_numerics(half=True, tf32=True)][::order]:
            stack.enter_context(context)
        with trace:
            for name in DRAWS:
                assert same_draw(draw(name, half), draw(name, torch.float32)), name


def test_uniform_stays_below_its_bound(half):
    with paired():
        assert 0.99 < torch.rand(100_000, dtype=half).max() < 1
        assert torch.empty(100_000, dtype=half).uniform_(-3, -2).max() < -2


def test_dropout_keeps_its_layout_scale_and_gradient(half):
    values = torch.ones(40, 50, dtype=half).T.requires_grad_()
    with paired():
        dropped = dropout(values, 0.75)
        dropped.sum().backward()
        assert dropout(values, 0.75, training=False) is values
        assert not dropout(values, 1.0).any()
    assert dropped.stride() == values.stride()
    assert dropped.unique().tolist() == [0, 4]
    assert dropped.mean().item() == pytest.approx(1, abs=0.15)
    assert values.grad.equal(dropped)


@pytest.mark.parametrize("keep_dtypes", [False, True])
def test_attention_and_rnn_dropout_are_off_until_the_end(keep_dtypes):
    attention, rnn = nn.MultiheadAttention(8, 2, dropout=0.5), nn.GRU(8, 8, 2, dropout=0.5)
    x = torch.randn(4, 4, 8)
    calls = [
        lambda: attention(x, x, x)[0],
        lambda: attention(x, x, x, need_weights=False)[0],
        lambda: rnn(x)[0],
        lambda: scaled_dot_product_attention(x, x, x, dropout_p=0.5),
        lambda: scaled_dot_product_attention(x, x, x, None, 0.5, True, scale=2.0),
    ]
    with paired_randomness(nn.ModuleList([attention, rnn]), "cpu", keep_dtypes=keep_dtypes):
        assert all(call().equal(call()) for call in calls)
    assert not any(call().equal(call()) for call in calls)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_counting_sees_the_fused_ops_that_cuda_runs(trace, dtype):
    x = torch.randn(1, 2, 4, 8, dtype=dtype)
    with cuda_numerics(half=True, tf32=True), paired(keep_dtypes=True), trace:
        dropout(x, 0.5)
        scaled_dot_product_attention(x, x, x, dropout_p=0.5)
    assert trace.ops[0] == ("native_dropout", {dtype})
    assert [name for name, _ in trace.ops[1:]] == ["_scaled_dot_product_flash_attention_for_cpu"]


def test_pairing_can_be_installed_for_cuda_without_touching_the_cpu():
    before = torch._C._dispatch_dump_table("aten::uniform_").splitlines()
    with paired_randomness(nn.Identity(), "cuda"):
        during = torch._C._dispatch_dump_table("aten::uniform_").splitlines()
    changed = {line.partition(":")[0] for line in set(during) - set(before)}
    assert changed == ({"CUDA"} if torch.backends.cuda.is_built() else set())
