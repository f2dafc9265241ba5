"""Whole steps through `autoprec.apply`, in all seven modes."""

from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.nn.utils import parameters_to_vector
from torch.utils.checkpoint import checkpoint

import autoprec
from autoprec.emulation.numerics import cuda_numerics
from autoprec.emulation.randomness import paired_randomness
from autoprec.recipes.modes import Mode

pytestmark = pytest.mark.filterwarnings("ignore:.*has no TF32")
DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, None: torch.float32}


class Model(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        self.reentrant = reentrant
        self.embedding = nn.Embedding(10, 16)
        self.convolution = nn.Sequential(nn.Conv1d(6, 6, 3, padding=1), nn.BatchNorm1d(6))
        self.encoder = nn.TransformerEncoderLayer(16, 2, 32, 0.1, "gelu", batch_first=True)
        self.head = nn.Linear(16, 10)

    def block(self, values):
        return self.head(self.encoder(self.convolution(values)).softmax(-1).exp())

    def forward(self, tokens):
        values = self.embedding(tokens)
        if self.reentrant is None:
            logits = self.block(values)
        else:
            logits = checkpoint(self.block, values, use_reentrant=self.reentrant)
        return nn.functional.cross_entropy(logits.flatten(0, 1), tokens.flatten())


def gradients(mode, *, reentrant=None, paired=True, tracer=None):
    torch.manual_seed(0)
    model, tokens = Model(reentrant), torch.randint(10, (4, 6))
    scale = {"loss_scale": {"init": 256}} if mode.half == "fp16" else {}
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    precision = autoprec.apply({"precision": mode.value, **scale}, model, optimizer)
    with paired_randomness(model, "cpu") if paired else nullcontext(), tracer or nullcontext():
        with precision.autocast():
            loss = model(tokens)
        precision.backward(loss)
    return parameters_to_vector(weight.grad.float() for weight in model.parameters())


@pytest.mark.parametrize("mode", [mode for mode in Mode if not mode.uses_fp8])
def test_gradients_differ_from_fp32s_by_rounding_alone(mode, trace):
    exact = gradients(Mode.FP32)
    with cuda_numerics(half=mode.half is not None, tf32=True):
        ours = gradients(mode, tracer=trace)
    error = (ours - exact).norm() / exact.norm()
    assert 1e-6 < error < (3e-2 if mode.half == "bf16" else 4e-3)
    products = trace.dtypes_of("mm", "addmm", "convolution", "convolution_backward")
    assert products == {DTYPES[mode.half]}


@pytest.mark.parametrize("paired", [False, True])
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("mode", Mode)
def test_checkpointing_changes_no_bit(mode, reentrant, paired):
    if mode.uses_fp8:
        pytest.importorskip("torchao")
    with cuda_numerics(half=mode.half is not None, tf32=True):
        recomputed = gradients(mode, reentrant=reentrant, paired=paired)
        assert recomputed.equal(gradients(mode, paired=paired))


def test_strict_fp32_passes_through_unchanged():
    torch.backends.cudnn.allow_tf32 = False
    expected = gradients(Mode.FP32, paired=False)
    with cuda_numerics(half=True, tf32=True):
        assert gradients(Mode.FP32, paired=False).equal(expected)


def test_with_nothing_to_emulate_no_kernel_is_replaced():
    before = torch._C._dispatch_dump("aten::mm")
    with cuda_numerics(half=False, tf32=False):
        assert torch._C._dispatch_dump("aten::mm") == before
    with cuda_numerics(half=True, tf32=True):
        assert torch._C._dispatch_dump("aten::mm") != before
    assert torch._C._dispatch_dump("aten::mm") == before


def test_validation_avoids_the_fused_encoder(trace):
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval().half()
    with cuda_numerics(half=True, tf32=False), torch.no_grad(), trace:
        layer(torch.randn(2, 4, 16).half())
    assert trace.dtypes_of("addmm") == {torch.float16}
    assert torch.backends.mha.get_fastpath_enabled()
