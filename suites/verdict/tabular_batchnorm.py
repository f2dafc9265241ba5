"""Batch-norm MLP on a synthetic table, with batches of eight."""

import torch
import torch.nn.functional as F
from sklearn.datasets import make_classification
from torch import nn


def layer(inputs, outputs):
    return nn.Sequential(
        nn.Linear(inputs, outputs, bias=False), nn.BatchNorm1d(outputs), nn.ReLU(), nn.Dropout(0.1)
    )


def build_model():
    return nn.Sequential(layer(20, 64), *(layer(64, 64) for _ in range(4)), nn.Linear(64, 4))


def load(start, stop, batch_size):
    x, y = make_classification(
        1280,
        20,
        n_informative=8,
        n_classes=4,
        n_clusters_per_class=1,
        class_sep=1.5,
        random_state=0,
    )
    x, y = torch.tensor(x[start:stop], dtype=torch.float32), torch.tensor(y[start:stop])
    return list(zip(x.split(batch_size), y.split(batch_size), strict=True))


def train_data():
    return load(0, 1024, 8)


def val_data():
    return load(1024, 1280, 64)


def compute_loss(model, batch):
    inputs, labels = batch
    return F.cross_entropy(model(inputs), labels)


def build_optimizer(model):
    return torch.optim.Adam(model.parameters(), lr=2e-2)


def evaluate(model, batches):
    hits = torch.cat([model(x).argmax(-1) == y for x, y in batches])
    return hits.float().mean().item()
