"""Rates players from five-a-side score margins, with every rating starting at 1500."""

import torch
import torch.nn.functional as F
from torch import nn

PLAYERS = 40


def build_model():
    model = nn.Sequential(nn.Linear(PLAYERS, 1, bias=False))
    nn.init.normal_(model[0].weight, mean=1500, std=1)
    return model


def make_batches(count, seed):
    skill = 4 * torch.randn(PLAYERS, 1, generator=torch.Generator().manual_seed(0))
    rng = torch.Generator().manual_seed(seed)
    places = torch.rand(count, 64, PLAYERS, generator=rng).argsort(-1)
    sides = (places < 5).float() - (places >= PLAYERS - 5).float()
    margins = sides @ skill + 3 * torch.randn(count, 64, 1, generator=rng)
    return list(zip(sides, margins, strict=True))


def train_data():
    return make_batches(60, seed=1)


def val_data():
    return make_batches(6, seed=2)


def compute_loss(model, batch):
    inputs, targets = batch
    return F.mse_loss(model(inputs), targets)


def build_optimizer(model):
    return torch.optim.SGD(model.parameters(), lr=0.2)
