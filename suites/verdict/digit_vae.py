"""Variational autoencoder for 8x8 digits."""

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn


class VAE(nn.Module):
    def __init__(self, latent=8):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(64, 96), nn.SiLU(), nn.Linear(96, 2 * latent))
        self.decoder = nn.Sequential(nn.Linear(latent, 96), nn.SiLU(), nn.Linear(96, 64))

    def forward(self, x):
        mean, log_var = self.encoder(x).chunk(2, -1)
        noise = torch.randn(mean.shape, device=x.device).to(mean.dtype) if self.training else 0
        return self.decoder(mean + noise * (0.5 * log_var).exp()), mean, log_var


def build_model():
    return VAE()


def load(start, stop, batch_size):
    digits = load_digits()
    order = torch.randperm(len(digits.target), generator=torch.Generator().manual_seed(0))[
        start:stop
    ]
    x = torch.tensor(digits.data, dtype=torch.float32)[order].view(-1, 64) / 16
    y = torch.tensor(digits.target)[order]
    return list(zip(x.split(batch_size), y.split(batch_size), strict=True))


def train_data():
    return load(0, 1536, 64)


def val_data():
    return load(1536, 1792, 64)


def compute_loss(model, batch):
    x = batch[0]
    logits, mean, log_var = model(x)
    error = F.binary_cross_entropy_with_logits(logits, x, reduction="sum")
    divergence = 0.5 * (mean.pow(2) + log_var.exp() - 1 - log_var).sum()
    return (error + divergence) / len(x)


def build_optimizer(model):
    return torch.optim.Adam(model.parameters(), lr=2e-3)
