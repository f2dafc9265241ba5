"""A regression that has already converged: its loss sits at the noise floor of 0.09."""

import copy
import functools

import torch
import torch.nn.functional as F
from torch import nn


@functools.cache
def pretrained():
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        model = nn.Sequential(nn.Linear(8, 48), nn.Tanh(), nn.Linear(48, 2))
    optimizer = torch.optim.Adam(model.parameters(), lr=2e-2)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 500, 1e-4)
    for batch in make_batches(500, seed=3):
        compute_loss(model, batch).backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
    return model


def build_model():
    return copy.deepcopy(pretrained())


def make_batches(count, seed):
    weights = torch.randn(8, 2, generator=torch.Generator().manual_seed(0)) / 3
    rng = torch.Generator().manual_seed(seed)
    x = torch.randn(count, 64, 8, generator=rng)
    y = 1.5 * (x @ weights).tanh() + 0.3 * torch.randn(count, 64, 2, generator=rng)
    return list(zip(x, y, strict=True))


def train_data():
    return make_batches(60, seed=1)


def val_data():
    return make_batches(6, seed=2)


def compute_loss(model, batch):
    inputs, targets = batch
    return F.mse_loss(model(inputs), targets)


def build_optimizer(model):
    return torch.optim.Adam(model.parameters(), lr=1e-4)


def evaluate(model, batches):
    return -torch.stack([compute_loss(model, batch) for batch in batches]).mean().item()
