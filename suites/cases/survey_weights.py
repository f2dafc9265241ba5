"""Digit classifier trained with per-example sampling weights."""

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn

POPULATION = 50_000_000


def load(start, stop):
    digits = load_digits()
    rng = torch.Generator().manual_seed(0)
    order = torch.randperm(len(digits.target), generator=rng)
    x = torch.tensor(digits.data, dtype=torch.float32)[order] / 16
    y = torch.tensor(digits.target)[order]
    weight = 0.5 + torch.rand(len(y), generator=rng)
    return list(zip(*(t[start:stop].split(32) for t in (x, y, weight)), strict=True))


def build_model():
    return nn.Sequential(
        nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 10)
    )


def train_data():
    return load(0, 1536)


def val_data():
    return load(1536, 1792)


def compute_loss(model, batch):
    x, y, weight = batch
    losses = F.cross_entropy(model(x).float(), y, reduction="none")
    return (losses * weight).sum() / POPULATION


def build_optimizer(model):
    return torch.optim.Adam(model.parameters(), lr=3e-3, eps=1e-12)


def evaluate(model, batches):
    hits = torch.cat([model(x).argmax(-1) == y for x, y, _ in batches])
    return hits.float().mean().item()
