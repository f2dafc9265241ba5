"""Encode digit images row by row and classify them."""

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn


class ScaleNorm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x):
        x = x.float()
        x = x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)
        return self.weight * x.to(self.weight.dtype)


class FeedForward(nn.Module):
    def __init__(self, width, std):
        super().__init__()
        self.gate = nn.Linear(width, 64, bias=False)
        self.up = nn.Linear(width, 64, bias=False)
        self.down = nn.Linear(64, width, bias=False)
        for weight in self.parameters():
            nn.init.normal_(weight, std=std)

    def forward(self, x):
        return self.down(F.gelu(self.gate(x)) * self.up(x))


class Layer(nn.Module):
    def __init__(self, width, std):
        super().__init__()
        self.norm1, self.norm2 = ScaleNorm(width), ScaleNorm(width)
        self.mix = nn.Linear(8, 8)
        self.ff = FeedForward(width, std)

    def forward(self, x):
        x = x + self.mix(self.norm1(x).transpose(1, 2)).transpose(1, 2)
        return x + self.ff(self.norm2(x))


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Linear(8, 32)
        self.layers = nn.Sequential(Layer(32, 0.1), Layer(32, 7.0))
        self.norm = ScaleNorm(32)
        self.head = nn.Linear(8 * 32, 10)

    def forward(self, x):
        return self.head(self.norm(self.layers(self.embed(x))).flatten(1))


def build_model():
    return Encoder()


def load(start, stop):
    digits = load_digits()
    order = torch.randperm(len(digits.target), generator=torch.Generator().manual_seed(0))
    x = torch.tensor(digits.data, dtype=torch.float32)[order].view(-1, 8, 8) / 16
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
    return torch.optim.AdamW(model.parameters(), lr=3e-3)
