"""Classify digits from their pixel columns."""

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn


class Norm(nn.Module):
    def __init__(self, width, eps=1e-12):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
        self.bias = nn.Parameter(torch.zeros(width))
        self.eps = eps

    def forward(self, x):
        centred = x - x.mean(-1, keepdim=True)
        variance = (centred * centred).mean(-1, keepdim=True)
        return self.weight * (centred / torch.sqrt(variance + self.eps)) + self.bias


class Embeddings(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.project = nn.Linear(8, width, bias=False)
        self.norm = Norm(width)

    def forward(self, images):
        return self.norm(self.project(images.transpose(1, 2)))


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.embeddings = Embeddings(16)
        self.hidden = nn.Linear(8 * 16, 48)
        self.norm = Norm(48)
        self.head = nn.Linear(48, 10)

    def forward(self, images):
        x = self.hidden(self.embeddings(images).flatten(1))
        return self.head(F.gelu(self.norm(x)))


def build_model():
    return Reader()


def load(start, stop):
    digits = load_digits()
    order = torch.randperm(len(digits.target), generator=torch.Generator().manual_seed(0))
    x = torch.tensor(digits.data, dtype=torch.float32)[order].view(-1, 8, 8) / 16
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
