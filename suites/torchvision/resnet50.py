"""torchvision's ResNet-50, trained from scratch with Adam on digits enlarged to 32x32."""

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torchvision.models import resnet50


def build_model():
    return resnet50(num_classes=10)


def load(start, stop, batch_size):
    digits = load_digits()
    order = torch.randperm(len(digits.target), generator=torch.Generator().manual_seed(0))[
        start:stop
    ]
    x = torch.tensor(digits.data, dtype=torch.float32)[order].view(-1, 1, 8, 8) / 16
    y = torch.tensor(digits.target)[order]
    x = F.interpolate((x - 0.3) / 0.38, 32, mode="bilinear").repeat(1, 3, 1, 1)
    return list(zip(x.split(batch_size), y.split(batch_size), strict=True))


def train_data():
    return load(0, 1536, 16)


def val_data():
    return load(1536, 1664, 16)


def compute_loss(model, batch):
    inputs, labels = batch
    return F.cross_entropy(model(inputs), labels)


def build_optimizer(model):
    return torch.optim.Adam(model.parameters(), lr=1e-3)


def evaluate(model, batches):
    hits = torch.cat([model(x).argmax(-1) == y for x, y in batches])
    return hits.float().mean().item()
