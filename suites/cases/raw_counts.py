"""Classifier with batch normalisation, on raw counts."""

import torch
import torch.nn.functional as F
from torch import nn


def build_model():
    stem = nn.Linear(24, 16)
    nn.init.normal_(stem.weight, std=1e-3)
    return nn.Sequential(stem, nn.BatchNorm1d(16), nn.Linear(16, 96), nn.GELU(), nn.Linear(96, 6))


def make_batches(count, seed):
    centres = 0.6 * torch.randn(6, 24, generator=torch.Generator().manual_seed(0))
    rng = torch.Generator().manual_seed(seed)
    y = torch.randint(6, (count * 32,), generator=rng)
    x = centres[y] + torch.randn(len(y), 24, generator=rng)
    x = 3e4 * x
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
