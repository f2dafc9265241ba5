"""Contrastive two-tower model with a learned temperature, on paired views of one latent."""

import math

import torch
import torch.nn.functional as F
from torch import nn


def tower(inputs):
    return nn.Sequential(nn.Linear(inputs, 64), nn.GELU(), nn.Linear(64, 16))


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.item = tower(24), tower(40)
        self.log_scale = nn.Parameter(torch.tensor(math.log(1 / 0.07)))

    def forward(self, queries, items):
        similarity = F.normalize(self.query(queries)) @ F.normalize(self.item(items)).T
        return self.log_scale.exp() * similarity


def build_model():
    return Towers()


def make_batches(count, seed):
    mixing = torch.randn(8, 64, generator=torch.Generator().manual_seed(0)) / 3
    rng = torch.Generator().manual_seed(seed)
    views = (torch.randn(count, 64, 8, generator=rng) @ mixing).tanh()
    views += 0.4 * torch.randn(views.shape, generator=rng)
    return [(view[:, :24].clone(), view[:, 24:].clone()) for view in views]


def train_data():
    return make_batches(60, seed=1)


def val_data():
    return make_batches(6, seed=2)


def compute_loss(model, batch):
    logits = model(*batch)
    labels = torch.arange(len(logits), device=logits.device)
    return (F.cross_entropy(logits, labels) + F.cross_entropy(logits.T, labels)) / 2


def build_optimizer(model):
    return torch.optim.AdamW(model.parameters(), lr=2e-3)


def evaluate(model, batches):
    scores = [model(*batch) for batch in batches]
    hits = torch.cat([s.argmax(1) == torch.arange(len(s), device=s.device) for s in scores])
    return hits.float().mean().item()
