"""Post-norm transformer with dropout that reads a digit row by row, at a high rate."""

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn


class Classifier(nn.Module):
    def __init__(self, width=32):
        super().__init__()
        self.embed = nn.Linear(8, width)
        self.position = nn.Parameter(0.2 * torch.randn(8, width))
        self.layers = nn.Sequential(
            *(nn.TransformerEncoderLayer(width, 4, 64, 0.1, batch_first=True) for _ in range(2))
        )
        self.head = nn.Linear(width, 10)

    def forward(self, rows):
        return self.head(self.layers(self.embed(rows) + self.position).mean(1))


def build_model():
    return Classifier()


def load(start, stop, batch_size):
    digits = load_digits()
    order = torch.randperm(len(digits.target), generator=torch.Generator().manual_seed(0))[
        start:stop
    ]
    x = torch.tensor(digits.data, dtype=torch.float32)[order].view(-1, 8, 8) / 16
    y = torch.tensor(digits.target)[order]
    return list(zip(x.split(batch_size), y.split(batch_size), strict=True))


def train_data():
    return load(0, 1536, 32)


def val_data():
    return load(1536, 1792, 64)


def compute_loss(model, batch):
    inputs, labels = batch
    return F.cross_entropy(model(inputs), labels)


def build_optimizer(model):
    return torch.optim.Adam(model.parameters(), lr=2e-2, betas=(0.9, 0.98))


def evaluate(model, batches):
    hits = torch.cat([model(x).argmax(-1) == y for x, y in batches])
    return hits.float().mean().item()
