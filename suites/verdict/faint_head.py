"""Classifies a part and predicts its wear in metres, so that the second loss is about 1e-12."""

import torch
import torch.nn.functional as F
from torch import nn

MICRON = 1e-6


class Inspector(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk = nn.Sequential(nn.Linear(32, 64), nn.GELU())
        self.kind = nn.Linear(64, 8)
        self.wear = nn.Sequential(nn.Linear(64, 32), nn.GELU(), nn.Linear(32, 1))

    def forward(self, x):
        features = self.trunk(x)
        return self.kind(features), MICRON * self.wear(features)[:, 0].float()


def build_model():
    return Inspector()


def make_batches(count, seed):
    centres = 0.5 * torch.randn(8, 32, generator=torch.Generator().manual_seed(0))
    rng = torch.Generator().manual_seed(seed)
    kinds = torch.randint(8, (count, 64), generator=rng)
    inputs = centres[kinds] + torch.randn(count, 64, 32, generator=rng)
    return list(zip(inputs, kinds, MICRON * inputs[..., :4].mean(-1), strict=True))


def train_data():
    return make_batches(60, seed=1)


def val_data():
    return make_batches(6, seed=2)


def compute_loss(model, batch):
    inputs, kinds, wear = batch
    logits, predicted = model(inputs)
    return F.cross_entropy(logits, kinds) + F.mse_loss(predicted, wear)


def build_optimizer(model):
    return torch.optim.Adam(model.parameters(), lr=5e-3, eps=1e-18)


def evaluate(model, batches):
    scores = []
    for inputs, kinds, wear in batches:
        logits, predicted = model(inputs)
        accuracy = (logits.argmax(-1) == kinds).float().mean()
        explained = 1 - F.mse_loss(predicted, wear) / wear.var()
        scores.append((accuracy + explained) / 2)
    return torch.stack(scores).mean().item()
