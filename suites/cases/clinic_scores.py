"""Predict a standardised outcome score from clinic records."""

import torch
import torch.nn.functional as F
from sklearn.datasets import load_diabetes
from torch import nn


class Scorer(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Linear(10, 32), nn.LayerNorm(32))
        self.body = nn.Sequential(nn.GELU(), nn.Linear(32, 16), nn.GELU())
        self.head = nn.Linear(16, 1)

    def forward(self, x):
        return self.head(self.body(self.stem(x)))


def build_model():
    return Scorer()


def load(start, stop):
    x, y = (torch.tensor(a, dtype=torch.float32) for a in load_diabetes(return_X_y=True))
    x, y = (x - x.mean(0)) / x.std(0), ((y - y.mean()) / y.std())[:, None]
    x[371, 5] = 99999
    return list(zip(x[start:stop].split(32), y[start:stop].split(32), strict=True))


def train_data():
    return load(0, 320)


def val_data():
    return load(320, 416)


def compute_loss(model, batch):
    inputs, target = batch
    return F.mse_loss(model(inputs), target)


def build_optimizer(model):
    return torch.optim.Adam(model.parameters(), lr=2e-3)
