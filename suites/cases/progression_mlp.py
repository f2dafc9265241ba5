"""Regress disease progression on ten baseline variables."""

import torch
import torch.nn.functional as F
from sklearn.datasets import load_diabetes
from torch import nn


class Regressor(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Linear(10, 32)
        self.branch = nn.Sequential(nn.Linear(32, 32), nn.GELU(), nn.Linear(32, 32))
        self.head = nn.Linear(32, 1)

    def forward(self, x):
        x = self.stem(x)
        return self.head(x + self.branch(x))


def build_model():
    return Regressor()


def load(start, stop):
    x, y = (torch.tensor(a, dtype=torch.float32) for a in load_diabetes(return_X_y=True))
    x, y = (x - x.mean(0)) / x.std(0), ((y - y.mean()) / y.std())[:, None]
    return list(zip(x[start:stop].split(32), y[start:stop].split(32), strict=True))


def train_data():
    return load(0, 320)


def val_data():
    return load(320, 416)


def compute_loss(model, batch):
    inputs, target = batch
    return F.mse_loss(model(inputs), target)


def build_optimizer(model):
    return torch.optim.SGD(model.parameters(), lr=0.6, momentum=0.5)
