import math

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from autoprec.tracing.ranges import RangeWatcher
from autoprec.tracing.tracer import Tracer


class Root(nn.Module):
    def forward(self, x):
        return torch.sqrt(x * x)  # the line to blame


class Net(nn.Module):
    def __init__(self, checkpointed=False):
        super().__init__()
        self.first, self.root, self.last = nn.Linear(4, 4, bias=False), Root(), nn.Linear(4, 1)
        self.checkpointed = checkpointed

    def forward(self, x):
        x = self.first(x)
        x = checkpoint(self.root, x, use_reentrant=False) if self.checkpointed else self.root(x)
        return self.last(x)


@pytest.mark.parametrize("checkpointed", [False, True])
def test_a_backward_op_is_placed_at_the_forward_line_that_it_differentiates(checkpointed):
    model = Net(checkpointed)
    with Tracer(model) as tracer:
        model(torch.zeros(2, 4)).sum().backward()
    first_bad = next(op for op in tracer.ops if not op.finite)
    assert (first_bad.in_backward, first_bad.module, first_bad.forward.name) == (
        True,
        "root",
        "sqrt",
    )
    assert first_bad.source.endswith(f"test_tracer.py:{Root.forward.__code__.co_firstlineno + 1}")
    backward_products = [op.module for op in tracer.ops if op.in_backward and op.name == "mm"]
    assert backward_products == ["last", "last", "first"]


def test_an_op_knows_its_inputs_through_views():
    with Tracer(nn.Identity()) as tracer:
        (torch.ones(2, 3) * 3).t()[0].exp()
    exp = tracer.ops[-1]
    assert [source.name for source in exp.inputs] == ["mul"]
    assert exp.high == pytest.approx(math.exp(3))


def peak(compute):
    x = torch.tensor([[1.0, -2.0]], dtype=torch.float16)
    with RangeWatcher(nn.Identity()) as watcher:
        compute(x)
    return max(watcher.peaks().values())


def test_the_largest_value_counts_even_inside_an_expression():
    assert peak(lambda x: x.abs() * 20000 / 20000) == 40000
    assert peak(lambda x: (x * 100) @ (x.t() * -100)) == pytest.approx(50000, rel=1e-3)


def test_an_overflow_counts_even_if_a_clamp_hides_it():
    assert peak(lambda x: (x.abs() * 40000).clamp(max=10)) == math.inf


@pytest.mark.parametrize("fill", [-math.inf, -65504.0, math.inf])
def test_masks_do_not_count(fill):
    assert peak(lambda x: (x.masked_fill(x < 0, fill) + x).amin()) <= 2
