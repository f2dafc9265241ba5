"""One job, as a script, a model file and a module. It logs each update's rate and weights."""

import json

import torch
from torch import nn

STEPS = 12
_values = torch.randn(STEPS, 16, 8, generator=torch.Generator().manual_seed(0))
BATCHES = [{"x": x, "y": x[:, :3].argmax(1)} for x in _values]


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 3))

    def forward(self, x, y):
        return {"loss": nn.functional.cross_entropy(self.layers(x).float(), y)}


build_model = Classifier


def train_data():
    return BATCHES


val_data = train_data


def compute_loss(model, batch):
    return model(**batch)["loss"]


def build_optimizer(model):
    def log(optimizer, *_):
        [group] = optimizer.param_groups
        weights = torch.cat([weight.detach().flatten() for weight in group["params"]])
        with open("updates.jsonl", "a") as file:  # noqa: PTH123
            print(json.dumps([group["lr"], weights.tolist()]), file=file)

    optimizer = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.5)
    optimizer.register_step_post_hook(log)
    return optimizer


def build_scheduler(optimizer):
    return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)


if __name__ == "__main__":
    model = build_model()
    scheduler = build_scheduler(optimizer := build_optimizer(model))
    for batch in BATCHES:
        compute_loss(model, batch).backward()
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
