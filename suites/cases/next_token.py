"""Predict the next token of a repeating pattern, behind causal and padding masks."""

import torch
import torch.nn.functional as F
from torch import nn


class Attention(nn.Module):
    def __init__(self, width, length):
        super().__init__()
        self.qkv = nn.Linear(width, 3 * width)
        self.register_buffer("future", torch.full((length, length), float("-inf")).triu(1))

    def forward(self, x, padding):
        q, k, v = self.qkv(x).chunk(3, dim=-1)
        scores = q @ k.transpose(1, 2) / x.shape[-1] ** 0.5
        scores = scores.masked_fill(padding[:, None], torch.finfo(scores.dtype).min)
        return (scores + self.future.to(scores.dtype)).softmax(-1) @ v


class Predictor(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(13, 32)
        self.attention = Attention(32, 10)
        self.dropout = nn.Dropout(0.1)
        self.head = nn.Linear(32, 13)

    def forward(self, tokens):
        x = self.embed(tokens)
        return self.head(x + self.dropout(self.attention(x, tokens == 0)))


def build_model():
    return Predictor()


def make_batches(count, seed):
    rng = torch.Generator().manual_seed(seed)
    start, stride = (torch.randint(1, high, (count * 32, 1), generator=rng) for high in (13, 3))
    tokens = 1 + (start + stride * torch.arange(11)) % 12
    tokens[torch.arange(11) >= torch.randint(6, 12, (len(tokens), 1), generator=rng)] = 0
    return list(tokens.split(32))


def train_data():
    return make_batches(60, seed=1)


def val_data():
    return make_batches(6, seed=2)


def compute_loss(model, tokens):
    return F.cross_entropy(model(tokens[:, :-1]).transpose(1, 2), tokens[:, 1:], ignore_index=0)


def build_optimizer(model):
    return torch.optim.Adam(model.parameters(), lr=5e-3)
