"""Fine-tunes a digit classifier on a scanner with less contrast, at a rate of 5e-5."""

import copy
import functools

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn


@functools.cache
def pretrained():
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        model = nn.Sequential(
            nn.Linear(64, 128), nn.GELU(), nn.Linear(128, 128), nn.GELU(), nn.Linear(128, 10)
        )
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)
    for batch in 4 * load(0, 768):
        compute_loss(model, batch).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def build_model():
    return copy.deepcopy(pretrained())


def load(start, stop, black=0.0):
    digits = load_digits()
    order = torch.randperm(len(digits.target), generator=torch.Generator().manual_seed(0))
    x = torch.tensor(digits.data, dtype=torch.float32)[order[start:stop]] / 16
    y = torch.tensor(digits.target)[order[start:stop]]
    return list(zip((black + (1 - black) * x).split(32), y.split(32), strict=True))


def train_data():
    return load(768, 1536, black=0.5)


def val_data():
    return load(1536, 1792, black=0.5)


def compute_loss(model, batch):
    inputs, labels = batch
    return F.cross_entropy(model(inputs), labels)


def build_optimizer(model):
    return torch.optim.AdamW(model.parameters(), lr=5e-5)


def evaluate(model, batches):
    hits = torch.cat([model(x).argmax(-1) == y for x, y in batches])
    return hits.float().mean().item()
