"""Small U-Net that labels each inked pixel with its digit and the rest as background."""

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn


def conv(inputs, outputs):
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, padding=1, bias=False),
        nn.BatchNorm2d(outputs),
        nn.ReLU(),
        nn.Conv2d(outputs, outputs, 3, padding=1, bias=False),
        nn.BatchNorm2d(outputs),
        nn.ReLU(),
    )


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.ModuleList([conv(1, 16), conv(16, 24)])
        self.middle = conv(24, 32)
        self.up = nn.ModuleList([conv(32 + 24, 24), conv(24 + 16, 16)])
        self.head = nn.Conv2d(16, 11, 1)

    def forward(self, x):
        skips = []
        for stage in self.down:
            skips.append(stage(x))
            x = F.max_pool2d(skips[-1], 2)
        x = self.middle(x)
        for stage in self.up:
            x = stage(torch.cat([F.interpolate(x, scale_factor=2), skips.pop()], 1))
        return self.head(x)


def build_model():
    return UNet()


def load(start, stop, batch_size):
    digits = load_digits()
    order = torch.randperm(len(digits.target), generator=torch.Generator().manual_seed(0))[
        start:stop
    ]
    x = torch.tensor(digits.data, dtype=torch.float32)[order].view(-1, 1, 8, 8) / 16
    y = torch.tensor(digits.target)[order]
    y = torch.where(x[:, 0] > 0.3, y[:, None, None] + 1, 0)
    return list(zip(x.split(batch_size), y.split(batch_size), strict=True))


def train_data():
    return load(0, 1536, 8)


def val_data():
    return load(1536, 1792, 64)


def compute_loss(model, batch):
    inputs, labels = batch
    return F.cross_entropy(model(inputs), labels)


def build_optimizer(model):
    return torch.optim.Adam(model.parameters(), lr=1e-2)


def evaluate(model, batches):
    hits = torch.cat([(model(x).argmax(1) == y)[y > 0] for x, y in batches])
    return hits.float().mean().item()
