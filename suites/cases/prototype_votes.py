"""Classify digits by similarity to learned prototypes."""

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn


class Votes(nn.Module):
    def __init__(self, width, classes, per_class=3, temperature=0.03):
        super().__init__()
        self.prototypes = nn.Parameter(torch.randn(classes * per_class, width))
        self.classes, self.temperature = classes, temperature

    def forward(self, x):
        similarity = F.normalize(x, dim=-1) @ F.normalize(self.prototypes, dim=-1).t()
        weight = torch.exp(similarity / self.temperature)
        return weight.view(len(x), self.classes, -1).sum(-1).log()


class PrototypeNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(64, 48), nn.GELU(), nn.Linear(48, 16))
        self.votes = Votes(16, 10)

    def forward(self, x):
        return self.votes(self.encoder(x))


def build_model():
    return PrototypeNet()


def load(start, stop):
    digits = load_digits()
    order = torch.randperm(len(digits.target), generator=torch.Generator().manual_seed(0))
    x = torch.tensor(digits.data, dtype=torch.float32)[order] / 16
    y = torch.tensor(digits.target)[order]
    return list(zip(x[start:stop].split(32), y[start:stop].split(32), strict=True))


def train_data():
    return load(0, 1536)


def val_data():
    return load(1536, 1792)


def compute_loss(model, batch):
    inputs, labels = batch
    return F.cross_entropy(model(inputs), labels)


def build_optimizer(model):
    return torch.optim.Adam(model.parameters(), lr=3e-3)


def evaluate(model, batches):
    hits = torch.cat([model(x).argmax(-1) == y for x, y in batches])
    return hits.float().mean().item()
