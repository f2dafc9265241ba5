"""Classify spectra from raw detector counts. Needs no download.

The counts go up to 100,000, which is more than fp16 holds.
"""

import torch
import torch.nn.functional as F
from torch import nn

CHANNELS, CLASSES, WIDTH, BATCH_SIZE = 32, 10, 512, 2048


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.calibrate = nn.Sequential(nn.Linear(CHANNELS, WIDTH), nn.LayerNorm(WIDTH))
        self.body = nn.Sequential(
            nn.Linear(WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH), nn.ReLU()
        )
        self.head = nn.Linear(WIDTH, CLASSES)

    def forward(self, counts):
        return self.head(self.body(self.calibrate(counts)))


def build_model():
    return Classifier()


def make_batches(count, seed):
    spectra = torch.rand(CLASSES, CHANNELS, generator=torch.Generator().manual_seed(0))
    rng = torch.Generator().manual_seed(seed)
    labels = torch.randint(CLASSES, (count * BATCH_SIZE,), generator=rng)
    counts = 3e4 * spectra[labels] + 7e4 * torch.rand(len(labels), CHANNELS, generator=rng)
    return list(zip(counts.split(BATCH_SIZE), labels.split(BATCH_SIZE), strict=True))


def train_data():
    return make_batches(30, seed=1)


def val_data():
    return make_batches(1, seed=2)


def compute_loss(model, batch):
    counts, labels = batch
    return F.cross_entropy(model(counts), labels)


def build_optimizer(model):
    return torch.optim.AdamW(model.parameters(), lr=3e-4)
