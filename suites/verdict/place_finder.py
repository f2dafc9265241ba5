"""Classifies a photo's district, and is scored by how near its coordinates come to the truth."""

import torch
import torch.nn.functional as F
from torch import nn

PLACES = torch.tensor([48.86, 2.35]) + 0.08 * torch.randn(
    8, 2, generator=torch.Generator().manual_seed(3)
)
KM_PER_DEGREE = torch.tensor([111.0, 73.0])


class Geocoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("places", PLACES.clone())

    def forward(self, logits):
        return logits.softmax(-1) @ self.places


def build_model():
    net = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 8))
    return nn.ModuleDict({"net": net, "geocoder": Geocoder()})


def make_batches(count, seed):
    centres = 0.6 * torch.randn(8, 32, generator=torch.Generator().manual_seed(0))
    rng = torch.Generator().manual_seed(seed)
    labels = torch.randint(8, (count * 64,), generator=rng)
    inputs = centres[labels] + torch.randn(len(labels), 32, generator=rng)
    return list(zip(inputs.split(64), labels.split(64), strict=True))


def train_data():
    return make_batches(60, seed=1)


def val_data():
    return make_batches(6, seed=2)


def compute_loss(model, batch):
    inputs, labels = batch
    return F.cross_entropy(model["net"](inputs), labels)


def build_optimizer(model):
    return torch.optim.AdamW(model.parameters(), lr=5e-3)


def evaluate(model, batches):
    errors = [model["geocoder"](model["net"](x)).cpu() - PLACES[y.cpu()] for x, y in batches]
    return ((torch.cat(errors) * KM_PER_DEGREE).norm(dim=1) < 3).float().mean().item()
