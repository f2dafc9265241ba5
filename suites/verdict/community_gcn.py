"""Graph convolutional network that assigns the nodes of random graphs to communities."""

import torch
import torch.nn.functional as F
from torch import nn

NODES, CLASSES = 96, 4


class GCN(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(16, 32)
        self.second = nn.Linear(32, CLASSES)

    def forward(self, graph):
        features, adjacency = graph
        return self.second(adjacency @ F.relu(self.first(adjacency @ features)))


def build_model():
    return GCN()


def make_batches(count, seed):
    centres = 0.3 * torch.randn(CLASSES, 16, generator=torch.Generator().manual_seed(0))
    rng = torch.Generator().manual_seed(seed)
    graphs = []
    for labels in torch.randint(CLASSES, (count, NODES), generator=rng):
        chance = torch.where(labels[:, None] == labels, 0.15, 0.02)
        edges = torch.bernoulli(chance, generator=rng).triu(1)
        edges = edges + edges.T + torch.eye(NODES)
        scale = edges.sum(1).rsqrt()
        features = centres[labels] + torch.randn(NODES, 16, generator=rng)
        graphs.append(((features, scale[:, None] * edges * scale), labels))
    return graphs


def train_data():
    return make_batches(60, seed=1)


def val_data():
    return make_batches(6, seed=2)


def compute_loss(model, batch):
    inputs, labels = batch
    return F.cross_entropy(model(inputs), labels)


def build_optimizer(model):
    return torch.optim.Adam(model.parameters(), lr=1e-2, weight_decay=5e-4)


def evaluate(model, batches):
    hits = torch.cat([model(x).argmax(-1) == y for x, y in batches])
    return hits.float().mean().item()
