"""Digit classifier with two mixture-of-experts layers and top-2 routing."""

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn


class Experts(nn.Module):
    def __init__(self, width, count=6):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.router = nn.Linear(width, count)
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(width, 64), nn.ReLU(), nn.Linear(64, width))
            for _ in range(count)
        )

    def forward(self, x):
        h = self.norm(x)
        scores, chosen = self.router(h).topk(2)
        gates = scores.softmax(-1)
        for index, expert in enumerate(self.experts):
            rows, slots = torch.where(chosen == index)
            x = x.index_add(0, rows, (gates[rows, slots, None] * expert(h[rows])).to(x.dtype))
        return x


def build_model():
    return nn.Sequential(
        nn.Linear(64, 32), Experts(32), Experts(32), nn.LayerNorm(32), nn.Linear(32, 10)
    )


def load(start, stop, batch_size):
    digits = load_digits()
    order = torch.randperm(len(digits.target), generator=torch.Generator().manual_seed(0))[
        start:stop
    ]
    x = torch.tensor(digits.data, dtype=torch.float32)[order].view(-1, 64) / 16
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
    return torch.optim.AdamW(model.parameters(), lr=1e-2)


def evaluate(model, batches):
    hits = torch.cat([model(x).argmax(-1) == y for x, y in batches])
    return hits.float().mean().item()
