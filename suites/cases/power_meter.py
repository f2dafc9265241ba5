"""Classify loads from raw meter readings and their power."""

import torch
import torch.nn.functional as F
from torch import nn


class Power(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = nn.Linear(24, 48, bias=False)

    def forward(self, x):
        amplitude = self.mix(x)
        power = amplitude * amplitude
        return power.clamp(max=torch.finfo(power.dtype).max).log1p() / 10


class Meter(nn.Module):
    def __init__(self):
        super().__init__()
        self.power = Power()
        self.linear = nn.Linear(24, 48)
        self.head = nn.Linear(48, 6)

    def forward(self, x):
        return self.head(F.gelu(self.power(x) + self.linear(x / 200)))


def build_model():
    return Meter()


def make_batches(count, seed):
    centres = 0.6 * torch.randn(6, 24, generator=torch.Generator().manual_seed(0))
    rng = torch.Generator().manual_seed(seed)
    y = torch.randint(6, (count * 32,), generator=rng)
    x = centres[y] + torch.randn(len(y), 24, generator=rng)
    x = 200 * x
    return list(zip(x.split(32), y.split(32), strict=True))


def train_data():
    return make_batches(60, seed=1)


def val_data():
    return make_batches(6, seed=2)


def compute_loss(model, batch):
    inputs, labels = batch
    return F.cross_entropy(model(inputs), labels)


def build_optimizer(model):
    return torch.optim.Adam(model.parameters(), lr=4e-3)
