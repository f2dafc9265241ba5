"""Carry on fine-tuning minilm.py's classifier after its training loss has fallen below 1e-3."""

import copy
import functools
import runpy
from pathlib import Path

import torch
from filelock import FileLock

base = runpy.run_path(str(Path(__file__).with_name("minilm.py")))
train_data, val_data = base["train_data"], base["val_data"]
compute_loss, build_optimizer = base["compute_loss"], base["build_optimizer"]

# Delete this file after changing minilm.py or converge().
WEIGHTS = Path(torch.hub.get_dir()) / "autoprec_minilm_converged.pt"  # trials keep this cache


def converge(model):
    # The new head takes a higher rate, or its logits would need thousands of steps to grow.
    groups = [
        {"params": model.base_model.parameters(), "lr": 5e-5},
        {"params": model.classifier.parameters(), "lr": 1e-2},
    ]
    optimizer, batches = torch.optim.AdamW(groups), train_data()
    model.train()
    for _ in range(20):
        total = 0.0
        for batch in batches:
            loss = compute_loss(model, batch)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            total += loss.item()
        if total / len(batches) < 1e-3:
            return
    raise RuntimeError("the training loss did not fall below 1e-3")


@functools.cache
def pretrained():
    with torch.random.fork_rng(devices=[]), FileLock(f"{WEIGHTS}.lock"):
        torch.default_generator.manual_seed(0)
        model = base["build_model"]()
        if not WEIGHTS.exists():
            converge(model)
            partial = WEIGHTS.with_suffix(".partial")
            torch.save(model.state_dict(), partial)
            partial.replace(WEIGHTS)
    model.load_state_dict(torch.load(WEIGHTS, weights_only=True))
    return model


def build_model():
    return copy.deepcopy(pretrained())
