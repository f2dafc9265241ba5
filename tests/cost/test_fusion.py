from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode

from autoprec.cost.count_step import count_step

ROWS, WIDTH = 512, 32
ACTIVATION = ROWS * WIDTH * 4


class Function(nn.Module):
    """A linear layer, and then any ops."""

    def __init__(self, ops):
        super().__init__()
        self.linear, self.ops = nn.Linear(WIDTH, WIDTH, bias=False), ops

    def forward(self, batch):
        return self.ops(self.linear(batch))


def count(model, *, compiled, loss=torch.sum):
    batch = torch.ones(ROWS, WIDTH)
    # In torch 2.9, Adam's count of steps would be on the meta device too.
    optimizer = (torch.optim.SGD if batch.is_meta else torch.optim.AdamW)(model.parameters())
    step = model, [optimizer], [lambda: loss(model(batch))], torch.Tensor.backward, optimizer.step
    return count_step(
        *step, batch=batch, batch_size=ROWS, tf32=False, like_cuda=True, compiled=compiled
    )


def fused_traffic(ops):
    """In activations read or written, for each fused kernel."""
    kernels = count(Function(ops), compiled=True).kernels
    return [round(k.traffic.total / ACTIVATION) for k in kernels if k.kind == "fused"]


def test_a_chain_reads_and_writes_once_and_its_backward_pass_computes_it_again():
    assert fused_traffic(lambda values: (values.sin() * 2).tanh().exp() + values) == [2, 2]


def test_a_reduction_along_rows_stays_in_the_kernel_but_one_across_them_ends_it():
    assert fused_traffic(lambda values: values - values.mean(1, keepdim=True))[0] == 2
    assert fused_traffic(lambda values: values - values.mean(0, keepdim=True))[:2] == [1, 2]


def test_a_repeated_op_is_dropped_unless_it_differs_or_is_random():
    def stored(first, second):
        return fused_traffic(lambda values: first(values).t() @ second(values))[0] - 1

    assert stored(lambda values: values * 2, lambda values: values * 2) == 1
    assert stored(lambda values: values * 2, lambda values: values * 3) == 2
    assert stored(*[lambda values: torch.native_dropout(values, 0.5, True)[0]] * 2) >= 2


def test_batch_norm_reads_its_input_twice():
    assert max(fused_traffic(nn.BatchNorm1d(WIDTH))) == 3


def test_matmuls_the_loss_and_the_optimizer_are_left_alone():
    def loss(values):
        return values.cos().cos().sum()

    eager, compiled = (count(Function(nn.GELU()), compiled=c, loss=loss) for c in (False, True))
    assert (compiled.flops, compiled.peak_bytes) == (eager.flops, eager.peak_bytes)
    inside = {"mm", "gelu", "gelu_backward"}
    outside = [kernel.op for kernel in eager.kernels if kernel.op not in inside]
    assert [kernel.op for kernel in compiled.kernels if not kernel.compiled] == outside
    assert [k.op for k in compiled.kernels if k.compiled] == ["mm", "fused", "fused", "mm"]


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("tensors", [FakeTensorMode, lambda: torch.device("meta")])
def test_tensors_without_values_do_the_same_work(tensors, compiled):
    def work(context):
        with context:
            counts = count(Function(nn.LayerNorm(WIDTH)), compiled=compiled)
        return [(kernel.op, kernel.flops, kernel.traffic.batched) for kernel in counts.kernels[:6]]

    assert work(tensors()) == work(nullcontext())
