"""Two-layer GRU that reads a digit four pixels at a time, at a high rate."""

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(4, 48, num_layers=2, batch_first=True)
        self.head = nn.Linear(48, 10)

    def forward(self, pixels):
        return self.head(self.gru(pixels)[0][:, -1])


def build_model():
    return Reader()


def load(start, stop, batch_size):
    digits = load_digits()
    order = torch.randperm(len(digits.target), generator=torch.Generator().manual_seed(0))[
        start:stop
    ]
    x = torch.tensor(digits.data, dtype=torch.float32)[order].view(-1, 16, 4) / 16
    y = torch.tensor(digits.target)[order]
    return list(zip(x.split(batch_size), y.split(batch_size), strict=True))


def train_data():
    return load(0, 1536, 16)


def val_data():
    return load(1536, 1792, 64)


def compute_loss(model, batch):
    inputs, labels = batch
    return F.cross_entropy(model(inputs), labels)


def build_optimizer(model):
    return torch.optim.Adam(model.parameters(), lr=4e-2)


def evaluate(model, batches):
    hits = torch.cat([model(x).argmax(-1) == y for x, y in batches])
    return hits.float().mean().item()
