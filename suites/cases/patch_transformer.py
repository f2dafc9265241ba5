"""Transformer encoder over the rows of digit images."""

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn


class RowTransformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Linear(16, 32)
        self.position = nn.Parameter(0.3 * torch.randn(4, 32))
        self.encoder = nn.TransformerEncoderLayer(
            32, 4, 64, dropout=0.0, batch_first=True, norm_first=True
        )
        self.norm = nn.LayerNorm(32)
        self.head = nn.Linear(32, 10)

    def forward(self, x):
        x = self.encoder(self.embed(x) + self.position)
        return self.head(self.norm(x).mean(1))


def build_model():
    return RowTransformer()


def load(start, stop):
    digits = load_digits()
    order = torch.randperm(len(digits.target), generator=torch.Generator().manual_seed(0))
    x = torch.tensor(digits.data, dtype=torch.float32)[order].view(-1, 4, 16) / 16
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
    return torch.optim.AdamW(model.parameters(), lr=4e-3)


def build_scheduler(optimizer):
    return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1.0, (step + 1) / 5))


def evaluate(model, batches):
    hits = torch.cat([model(x).argmax(-1) == y for x, y in batches])
    return hits.float().mean().item()
