"""A classifier that has already converged: its loss is near zero from the first step."""

import copy
import functools

import torch
import torch.nn.functional as F
from torch import nn


@functools.cache
def pretrained():
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        model = nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 8))
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 300, 1e-4)
    for batch in make_batches(300, seed=3):
        compute_loss(model, batch).backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
    return model


def build_model():
    return copy.deepcopy(pretrained())


def make_batches(count, seed):
    centres = 1.5 * torch.randn(8, 32, generator=torch.Generator().manual_seed(0))
    rng = torch.Generator().manual_seed(seed)
    labels = torch.randint(8, (count * 64,), generator=rng)
    inputs = centres[labels] + torch.randn(len(labels), 32, generator=rng)
    return list(zip(inputs.split(64), labels.split(64), strict=True))


def train_data():
    return make_batches(60, seed=1)


def val_data():
    return make_batches(6, seed=2)


def compute_loss(model, batch):
    inputs, labels = batch
    return F.cross_entropy(model(inputs), labels)


def build_optimizer(model):
    return torch.optim.AdamW(model.parameters(), lr=1e-4)


def evaluate(model, batches):
    hits = torch.cat([model(x).argmax(-1) == y for x, y in batches])
    return hits.float().mean().item()
