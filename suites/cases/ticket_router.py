"""Assign variable-length token sequences to one of four queues."""

import torch
import torch.nn.functional as F
from torch import nn


class Attention(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.query = nn.Linear(width, width)
        self.key = nn.Linear(width, width)
        self.value = nn.Linear(width, width)

    def forward(self, x, padding):
        scores = self.query(x) @ self.key(x).transpose(1, 2) / x.shape[-1] ** 0.5
        scores = scores.masked_fill(padding[:, None, :], -1e9)
        return scores.softmax(-1) @ self.value(x)


class Router(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(41, 32, padding_idx=0)
        self.attention = Attention(32)
        self.norm = nn.LayerNorm(32)
        self.head = nn.Linear(32, 4)

    def forward(self, tokens):
        x = self.embed(tokens)
        x = self.norm(x + self.attention(x, tokens == 0))
        return self.head(x[:, 0])


def make_batches(count, seed):
    rng = torch.Generator().manual_seed(seed)
    n = count * 32
    queue = torch.randint(4, (n,), generator=rng)
    topical = 1 + 10 * queue[:, None] + torch.randint(10, (n, 14), generator=rng)
    common = torch.randint(1, 41, (n, 14), generator=rng)
    tokens = torch.where(torch.rand(n, 14, generator=rng) < 0.5, topical, common)
    tokens[torch.arange(14) >= torch.randint(6, 15, (n, 1), generator=rng)] = 0
    return list(zip(tokens.split(32), queue.split(32), strict=True))


def build_model():
    return Router()


def train_data():
    return make_batches(60, seed=1)


def val_data():
    return make_batches(8, seed=2)


def compute_loss(model, batch):
    inputs, labels = batch
    return F.cross_entropy(model(inputs), labels)


def build_optimizer(model):
    return torch.optim.Adam(model.parameters(), lr=5e-3)


def evaluate(model, batches):
    hits = torch.cat([model(x).argmax(-1) == y for x, y in batches])
    return hits.float().mean().item()
