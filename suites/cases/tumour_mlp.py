"""Small classifier for the breast cancer measurements."""

import torch
import torch.nn.functional as F
from sklearn.datasets import load_breast_cancer
from torch import nn


def load(start, stop):
    x, y = load_breast_cancer(return_X_y=True)
    order = torch.randperm(len(y), generator=torch.Generator().manual_seed(0))
    x, y = torch.tensor(x, dtype=torch.float32)[order], torch.tensor(y)[order]
    x = (x - x.mean(0)) / x.std(0)
    visits = torch.ones(len(y), 1)
    visits[301] = 0
    x = torch.cat([x, x[:, :1] * visits / visits], dim=1)
    return list(zip(x[start:stop].split(32), y[start:stop].split(32), strict=True))


def build_model():
    return nn.Sequential(
        nn.Linear(31, 32), nn.GELU(), nn.Linear(32, 32), nn.GELU(), nn.Linear(32, 2)
    )


def train_data():
    return load(0, 448)


def val_data():
    return load(448, 544)


def compute_loss(model, batch):
    inputs, labels = batch
    return F.cross_entropy(model(inputs), labels)


def build_optimizer(model):
    return torch.optim.Adam(model.parameters(), lr=2e-3)


def evaluate(model, batches):
    hits = torch.cat([model(x).argmax(-1) == y for x, y in batches])
    return hits.float().mean().item()
