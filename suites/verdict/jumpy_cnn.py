"""A healthy CNN whose early training is chaotic: any tiny change sends it down another path."""

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn


def digits():
    data = load_digits()
    images = F.interpolate(torch.tensor(data.images).float()[:, None] / 16, 16, mode="bilinear")
    order = torch.randperm(len(images), generator=torch.Generator().manual_seed(0))
    return torch.utils.data.TensorDataset(
        (images[order] - 0.13) / 0.31, torch.tensor(data.target)[order]
    )


def build_model():
    return nn.Sequential(
        nn.Conv2d(1, 16, 3),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Dropout(0.25),
        nn.Flatten(),
        nn.Linear(1152, 128),
        nn.ReLU(),
        nn.Dropout(0.5),
        nn.Linear(128, 10),
    )


def train_data():
    return torch.utils.data.DataLoader(
        torch.utils.data.Subset(digits(), range(1536)), 32, shuffle=True
    )


def val_data():
    return torch.utils.data.DataLoader(torch.utils.data.Subset(digits(), range(1536, 1792)), 64)


def compute_loss(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def build_optimizer(model):
    return torch.optim.Adadelta(model.parameters(), lr=1.0)


def evaluate(model, batches):
    return torch.cat([model(x).argmax(1) == y for x, y in batches]).float().mean().item()
