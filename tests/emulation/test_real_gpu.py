"""The emulation against a real GPU."""

import pytest
import torch
from torch import nn

from autoprec.emulation.numerics import cuda_numerics
from autoprec.emulation.randomness import paired_randomness
from tests.emulation import oracle
from tests.emulation.draws import DRAWS, draw, same_draw

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU"),
]


def test_expressions_have_the_real_dtypes(half):
    real = oracle.expression_dtypes("cuda", half)
    with cuda_numerics(half=True, tf32=False):
        ours = oracle.expression_dtypes("cpu", half)
    wrong = {text for text in real if ours[text] != real[text]} - oracle.documented()
    assert {text: (ours[text], real[text]) for text in wrong} == {}


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_rnns_have_the_real_dtypes(kind, half):
    def output_dtype(device, dtype):
        with torch.autocast(device, half):
            return kind(4, 4).to(device)(torch.ones(3, 2, 4, dtype=dtype, device=device))[0].dtype

    with cuda_numerics(half=True, tf32=False):
        for dtype in (torch.float32, half):
            assert output_dtype("cpu", dtype) == output_dtype("cuda", dtype)


@pytest.mark.parametrize("layer", [nn.LayerNorm(4), nn.GroupNorm(2, 4)], ids=["layer", "group"])
def test_cuda_refuses_a_half_input_to_an_fp32_norm(layer, half):
    with pytest.raises(RuntimeError):
        layer.cuda()(torch.ones(2, 4, dtype=half, device="cuda"))


def test_products_are_within_a_rounding_of_the_real_ones(half):
    a, b = torch.rand(64, 4096).to(half), torch.rand(4096, 64).to(half)
    with cuda_numerics(half=True, tf32=False):
        ours = a @ b
    real = (a.cuda() @ b.cuda()).cpu()
    torch.testing.assert_close(ours, real, rtol=2 * torch.finfo(half).eps, atol=0)


@pytest.mark.parametrize("name", DRAWS)
def test_draws_are_paired(name, half):
    with paired_randomness(nn.Identity(), "cuda"):
        expected = draw(name, torch.float32, "cuda")
        assert same_draw(draw(name, half, "cuda"), expected)
        assert same_draw(draw(name, half, "cuda", transposed=True), expected)
