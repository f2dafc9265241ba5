"""Digit classifier with a feature diversity term."""

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk = nn.Sequential(
            nn.Linear(64, 64),
            nn.LeakyReLU(0.5),
            nn.Linear(64, 64),
            nn.LeakyReLU(0.5),
            nn.Linear(64, 64),
            nn.LeakyReLU(0.5),
            nn.Linear(64, 32),
        )
        self.norm = nn.LayerNorm(32)
        self.head = nn.Linear(32, 10)

    def forward(self, x):
        features = self.trunk(x)
        return self.head(self.norm(features)), features


def build_model():
    return Classifier()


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
    x, y = batch
    logits, features = model(x)
    loss = F.cross_entropy(logits, y)
    if model.training:
        loss = loss - 0.25 * features.float().var(0).add(1e-4).log().mean()
    return loss


def build_optimizer(model):
    return torch.optim.Adam(model.parameters(), lr=8e-3, betas=(0.9, 0.95))
