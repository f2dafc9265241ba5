"""The script and the model file that the frozen files were made from."""

import torch
import torch.nn.functional as F
from torch import nn


def build_model():
    first = nn.Sequential(nn.Linear(16, 32), nn.LayerNorm(32))
    return nn.Sequential(first, nn.GELU(), nn.Linear(32, 4))


def train_data():
    values = torch.randn(40, 32, 16, generator=torch.Generator().manual_seed(0))
    return [(4e4 * x, x[:, :4].argmax(1)) for x in values]


def compute_loss(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


if __name__ == "__main__":
    torch.manual_seed(0)
    model = build_model()
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)
    for batch in 10 * train_data():
        optimizer.zero_grad()
        compute_loss(model, batch).backward()
        optimizer.step()
