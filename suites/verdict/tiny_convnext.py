"""ConvNeXt-style digit classifier whose layer scales start at 1e-6."""

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.depthwise = nn.Conv2d(width, width, 3, padding=1, groups=width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width, eps=1e-6),
            nn.Linear(width, 4 * width),
            nn.GELU(),
            nn.Linear(4 * width, width),
        )
        self.scale = nn.Parameter(torch.full((width,), 1e-6))

    def forward(self, x):
        update = self.scale * self.mlp(self.depthwise(x).permute(0, 2, 3, 1))
        return x + update.permute(0, 3, 1, 2)


def build_model():
    return nn.Sequential(
        nn.Conv2d(1, 16, 2, stride=2),
        Block(16),
        Block(16),
        nn.Conv2d(16, 32, 2, stride=2),
        Block(32),
        nn.Flatten(),
        nn.LayerNorm(128),
        nn.Linear(128, 10),
    )


def load(start, stop, batch_size):
    digits = load_digits()
    order = torch.randperm(len(digits.target), generator=torch.Generator().manual_seed(0))[
        start:stop
    ]
    x = torch.tensor(digits.data, dtype=torch.float32)[order].view(-1, 1, 8, 8) / 16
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
    return torch.optim.AdamW(model.parameters(), lr=2e-3, weight_decay=0.05)


def evaluate(model, batches):
    hits = torch.cat([model(x).argmax(-1) == y for x, y in batches])
    return hits.float().mean().item()
