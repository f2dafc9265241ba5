"""Random draws, each a function of a tensor of ones, for the pairing tests on both devices."""

import torch
from torch.nn import functional

DRAWS = {
    "dropout": lambda x: functional.dropout(x, 0.3),
    "torch.dropout": lambda x: torch.dropout(x, 0.3, True),
    "native_dropout": lambda x: torch.native_dropout(x, 0.3, True)[0],
    "in-place dropout": lambda x: functional.dropout(x, 0.3, inplace=True),
    "feature dropout": lambda x: functional.dropout1d(x, 0.3),
    "alpha dropout": lambda x: functional.alpha_dropout(x, 0.3, True),
    "feature alpha dropout": lambda x: functional.feature_alpha_dropout(x, 0.3, True),
    "rand": lambda x: torch.rand(x.shape, dtype=x.dtype, device=x.device),
    "randn": lambda x: torch.randn(x.shape, dtype=x.dtype, device=x.device),
    "rand_like": torch.rand_like,
    "randn_like": torch.randn_like,
    "bernoulli": lambda x: torch.bernoulli(x / 2),
    "bernoulli_": lambda x: x.bernoulli_(0.3),
    "uniform_": lambda x: x.uniform_(-2, 3),
    "normal": lambda x: torch.normal(x, x * 2),
    "exponential_": lambda x: x.exponential_(),
    "generator": lambda x: x.normal_(generator=torch.Generator(x.device).manual_seed(3)),
}


def draw(name, dtype, device="cpu", *, transposed=False):
    """The draw, followed by the next numbers from the same generator."""
    ones = torch.ones(16, 16, 16, dtype=dtype, device=device)
    torch.manual_seed(0)
    result = DRAWS[name](ones.transpose(0, 2) if transposed else ones)
    assert result.dtype == dtype
    return torch.cat([result.float().flatten(), torch.rand(4, device=device)])


def same_draw(a, b):
    return torch.allclose(a, b, rtol=0.02, atol=0.02)
