"""A classifier that is scored by looking its output up in a gallery."""

import torch
import torch.nn.functional as F
from torch import nn


class Gallery(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("entries", 400 * torch.eye(8))

    def forward(self, query):
        return (400 * query @ self.entries.T).argmax(-1)


def build_model():
    return nn.ModuleDict(
        {"net": nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 8)), "gallery": Gallery()}
    )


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


def compute_loss(model, batch):
    return F.cross_entropy(model["net"](batch[0]), batch[1])


def build_optimizer(model):
    return torch.optim.AdamW(model.parameters(), lr=1e-2)


def evaluate(model, batches):
    return (
        torch.cat([model["gallery"](model["net"](x)) == y for x, y in batches])
        .float()
        .mean()
        .item()
    )
