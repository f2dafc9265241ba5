"""Regression MLP on Friedman's first problem, scored by minus the mean squared error."""

import torch
import torch.nn.functional as F
from sklearn.datasets import make_friedman1
from torch import nn


def build_model():
    return nn.Sequential(
        nn.Linear(10, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 1)
    )


def make_batches(count, seed):
    x, y = make_friedman1(count * 64, noise=1.0, random_state=seed)
    x = torch.tensor((x - 0.5) / 0.29, dtype=torch.float32)
    y = torch.tensor((y - 14.4) / 5, dtype=torch.float32)[:, None]
    return list(zip(x.split(64), y.split(64), strict=True))


def train_data():
    return make_batches(60, seed=1)


def val_data():
    return make_batches(6, seed=2)


def compute_loss(model, batch):
    inputs, targets = batch
    return F.mse_loss(model(inputs), targets)


def build_optimizer(model):
    return torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9, nesterov=True)


def evaluate(model, batches):
    return -torch.stack([compute_loss(model, batch) for batch in batches]).mean().item()
