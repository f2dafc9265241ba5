"""Match digit images with short token captions."""

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn


class DualEncoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.image = nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 24))
        self.tokens = nn.Embedding(64, 32)
        self.text = nn.Linear(32, 24)
        self.logit_scale = nn.Parameter(torch.tensor(2.0))

    def forward(self, images, captions):
        a = F.normalize(self.image(images), dim=-1)
        b = F.normalize(self.text(self.tokens(captions).mean(1)), dim=-1)
        return self.logit_scale.exp() * a @ b.t()


def load(start, stop):
    digits = load_digits()
    rng = torch.Generator().manual_seed(0)
    order = torch.randperm(len(digits.target), generator=rng)
    images = torch.tensor(digits.data, dtype=torch.float32)[order] / 16
    labels = torch.tensor(digits.target)[order]
    filler = torch.randint(20, 40, labels.shape, generator=rng)
    captions = torch.stack([labels, labels + 10, filler], dim=1)
    return list(zip(images[start:stop].split(32), captions[start:stop].split(32), strict=True))


def build_model():
    return DualEncoder()


def train_data():
    return load(0, 1536)


def val_data():
    return load(1536, 1792)


def compute_loss(model, batch):
    logits = model(*batch)
    target = torch.arange(len(logits), device=logits.device)
    return (F.cross_entropy(logits, target) + F.cross_entropy(logits.t(), target)) / 2


def build_optimizer(model):
    return torch.optim.Adam(model.parameters(), lr=3e-3)
