"""Recognise which of four tones a short clip contains."""

import torch
import torch.nn.functional as F
from torch import nn


class Envelope(nn.Module):
    def forward(self, x):
        real, imag = x.chunk(2, dim=1)
        return torch.sqrt(real * real + imag * imag)


class Detector(nn.Module):
    def __init__(self):
        super().__init__()
        self.filters = nn.Conv1d(1, 24, 16, stride=8, bias=False)
        self.envelope = Envelope()
        self.head = nn.Sequential(nn.Linear(12, 32), nn.ReLU(), nn.Linear(32, 4))

    def forward(self, clip):
        return self.head(self.envelope(self.filters(clip)).mean(-1))


def make_batches(count, seed):
    rng = torch.Generator().manual_seed(seed)
    tone = torch.randint(4, (count * 32,), generator=rng)
    time = torch.arange(96)
    clip = torch.sin(
        (0.5 + 0.4 * tone[:, None]) * time + 6.28 * torch.rand(len(tone), 1, generator=rng)
    )
    clip = clip + torch.randn(clip.shape, generator=rng)
    clip = clip * torch.sigmoid((time - 40) / 3)
    return list(zip(clip[:, None].split(32), tone.split(32), strict=True))


def build_model():
    return Detector()


def train_data():
    return make_batches(40, seed=1)


def val_data():
    return make_batches(8, seed=2)


def compute_loss(model, batch):
    inputs, labels = batch
    return F.cross_entropy(model(inputs), labels)


def build_optimizer(model):
    return torch.optim.Adam(model.parameters(), lr=6e-3)


def evaluate(model, batches):
    hits = torch.cat([model(x).argmax(-1) == y for x, y in batches])
    return hits.float().mean().item()
