import copy

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

from autoprec.emulation.numerics import cuda_numerics

KINDS = {
    "lstm": lambda: nn.LSTM(6, 8, num_layers=2, bidirectional=True),
    "projected": lambda: nn.LSTM(6, 8, proj_size=4),
    "gru": lambda: nn.GRU(6, 8),
    "tanh": lambda: nn.RNN(6, 8),
    "relu": lambda: nn.RNN(6, 8, nonlinearity="relu"),
}
pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")


def run(rnn, values, packed):
    output, _ = rnn(pack_padded_sequence(values, [20, 9]) if packed else values)
    output = output.data if packed else output
    output.float().sum().backward()
    return output


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_half_weights_are_rounded_at_the_boundary_only(kind, packed, half):
    rnn, values = KINDS[kind]().to(half), torch.randn(20, 2, 6).to(half)
    twin = copy.deepcopy(rnn).float()
    expected = run(twin, values.float(), packed)
    with cuda_numerics(half=True, tf32=True):
        assert run(rnn, values, packed).equal(expected.to(half))
    assert rnn.weight_hh_l0.grad.equal(twin.weight_hh_l0.grad.to(half))


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_autocast_rounds_to_fp16_whichever_half_was_asked_for(kind, packed, half):
    rnn, values = KINDS[kind](), torch.randn(20, 2, 6)
    expected = run(copy.deepcopy(rnn).half().float(), values.half().float(), packed)
    with cuda_numerics(half=True, tf32=True), torch.autocast("cpu", half), torch.inference_mode():
        output, _ = rnn(pack_padded_sequence(values, [20, 9]) if packed else values)
    assert output.data.dtype == torch.float16
    torch.testing.assert_close(output.data, expected.half())


@pytest.mark.usefixtures("emulated")
def test_autocast_gives_fp32_weights_their_gradients(half):
    rnn = nn.LSTM(6, 8)
    with torch.autocast("cpu", half):
        output, (_, cell) = rnn(torch.randn(5, 2, 6).to(half))
    (output.sum() + cell.sum()).backward()
    assert all(
        weight.grad.dtype == torch.float32 and weight.grad.any() for weight in rnn.parameters()
    )


@pytest.mark.usefixtures("emulated")
def test_an_fp32_state_with_half_weights_is_still_an_error():
    with pytest.raises(RuntimeError, match="dtype"):
        nn.GRU(6, 8).half()(torch.randn(5, 2, 6).half(), torch.zeros(1, 2, 8))
