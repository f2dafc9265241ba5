"""Predict water level from the hour of the observation."""

import torch
import torch.nn.functional as F
from torch import nn


class Clock(nn.Module):
    def __init__(self, bands):
        super().__init__()
        self.register_buffer("rates", 0.5 ** torch.arange(bands, dtype=torch.float32)[None])

    def forward(self, hour):
        angles = hour[:, None].to(self.rates.dtype) @ self.rates
        return torch.cat([angles.sin(), angles.cos()], dim=-1)


class TideModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.clock = Clock(8)
        self.mlp = nn.Sequential(nn.Linear(16, 48), nn.GELU(), nn.Linear(48, 1))

    def forward(self, hour):
        return self.mlp(self.clock(hour)).squeeze(-1)


def make_batches(count, seed):
    rng = torch.Generator().manual_seed(seed)
    hour = torch.randint(2000, (count * 64,), generator=rng)
    level = torch.sin(hour + 0.4) + 0.6 * torch.cos(hour / 2) + 0.4 * torch.sin(hour / 32)
    level = level + 0.2 * torch.randn(len(hour), generator=rng)
    return list(zip(hour.split(64), level.split(64), strict=True))


def build_model():
    return TideModel()


def train_data():
    return make_batches(60, seed=1)


def val_data():
    return make_batches(6, seed=2)


def compute_loss(model, batch):
    inputs, target = batch
    return F.mse_loss(model(inputs), target)


def build_optimizer(model):
    return torch.optim.Adam(model.parameters(), lr=1e-2)
