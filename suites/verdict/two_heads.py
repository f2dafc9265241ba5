"""Two heads, one with a small weight in the loss. Adam trains both alike."""

import torch
import torch.nn.functional as F
from torch import nn


def head():
    return nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 8))


def build_model():
    return nn.ModuleDict({"main": head(), "aux": head()})


def make_batches(count, seed):
    centres = 0.5 * torch.randn(8, 32, generator=torch.Generator().manual_seed(0))
    rng = torch.Generator().manual_seed(seed)
    labels = torch.randint(8, (count * 64,), generator=rng)
    inputs = centres[labels] + torch.randn(len(labels), 32, generator=rng)
    return list(zip(inputs.split(64), labels.split(64), strict=True))


def train_data():
    return make_batches(60, seed=1)


def val_data():
    return make_batches(6, seed=2)


def terms(model, batch):
    return [F.cross_entropy(model[name](batch[0]).float(), batch[1]) for name in ("main", "aux")]


def compute_loss(model, batch):
    main, aux = terms(model, batch)
    return main + 1e-4 * aux


def build_optimizer(model):
    return torch.optim.AdamW(model.parameters(), lr=3e-3)
