import math

import pytest
import torch
from torch import nn
from torch.nn.functional import conv1d, linear

from autoprec.emulation.numerics import cuda_numerics
from autoprec.emulation.tf32 import round_to_tf32

# The first is lost in TF32. The second is its smallest step above one.
LOST, KEPT = 1 + 2**-12, 1 + 2**-10
PRODUCTS = {
    "matmul": lambda a, b: linear(a.view(1, 1), b.view(1, 1)),
    "batched": lambda a, b: a.view(1, 1, 1) @ b.view(1, 1, 1),
    "convolution": lambda a, b: conv1d(a.view(1, 1, 1), b.view(1, 1, 1)),
}


def allow(*, matmul, convolution):
    torch.backends.cuda.matmul.allow_tf32 = matmul
    torch.backends.cudnn.allow_tf32 = convolution


def test_rounding_matches_fp16s_mantissa_without_its_range():
    values = torch.rand(10_000) + 1
    values = values[values.view(torch.int32) % 2**13 != 2**12]  # fp16 breaks ties differently
    for scale in (1.0, -(2.0**60), 2.0**-60):
        assert round_to_tf32(values * scale).equal(values.half().float() * scale)


def test_nan_and_infinity_survive_rounding():
    nans = torch.tensor([0x7FFFFFFF, -1, 0x7F800001, 0x7FC00000], dtype=torch.int32)
    rounded = round_to_tf32(torch.cat([nans.view(torch.float32), torch.tensor([LOST])]))
    assert rounded[:4].isnan().all()
    assert rounded[4] == 1
    for values in ([math.inf], [-math.inf], [math.inf, -math.inf, 0.0]):
        assert round_to_tf32(torch.tensor(values)).tolist() == values


@pytest.mark.parametrize("half_too", [False, True])
@pytest.mark.parametrize("name", PRODUCTS)
def test_each_op_obeys_its_own_switch_at_the_time_of_the_call(name, half_too):
    with cuda_numerics(half=half_too, tf32=True):
        for matmul, convolution in [(True, False), (False, True), (False, False), (True, True)]:
            allow(matmul=matmul, convolution=convolution)
            rounds = convolution if name == "convolution" else matmul
            assert PRODUCTS[name](torch.tensor(LOST), torch.ones(1)) == (1 if rounds else LOST)


@pytest.mark.parametrize("name", PRODUCTS)
def test_backward_rounds_its_operands_but_not_its_result(name):
    allow(matmul=True, convolution=True)
    a, b = torch.tensor(KEPT, requires_grad=True), torch.tensor(LOST, requires_grad=True)
    with cuda_numerics(half=False, tf32=True):
        (PRODUCTS[name](a, b) * (KEPT + 2**-12)).backward()
    assert a.grad == KEPT
    assert b.grad == KEPT * KEPT


def test_the_bias_and_float64_are_not_rounded():
    allow(matmul=True, convolution=True)
    lost = torch.full((1, 1), LOST)
    with cuda_numerics(half=False, tf32=True):
        assert linear(lost, torch.zeros(1, 1), lost[0]) == LOST
        assert lost.double() @ torch.ones(1, 1).double() == LOST


def test_a_card_without_tf32_ignores_the_switches():
    allow(matmul=True, convolution=True)
    with cuda_numerics(half=True, tf32=False):
        for product in PRODUCTS.values():
            assert product(torch.tensor(LOST), torch.ones(1)) == LOST


def test_rnns_obey_cudnns_switch():
    rnn = nn.RNN(1, 1, nonlinearity="relu", bias=False)
    nn.init.constant_(rnn.weight_ih_l0, LOST)
    with cuda_numerics(half=False, tf32=True):
        for allowed in (False, True):
            allow(matmul=False, convolution=allowed)
            output, _ = rnn(torch.ones(1, 1))
            assert output == (1 if allowed else LOST)
        output.backward()
    assert rnn.weight_ih_l0.grad == 1
