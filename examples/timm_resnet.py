"""Fine-tuning timm's resnet18 on digits. Downloads the model; needs timm and scikit-learn.

autoprec tune examples/timm_resnet.py --target t4 --precision fp16-mixed --steps 12
"""

import timm.optim
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch.utils.data import DataLoader, TensorDataset


def build_model():
    return timm.create_model("resnet18.a1_in1k", pretrained=True, in_chans=1, num_classes=10)


def build_optimizer(model):
    return timm.optim.create_optimizer_v2(model, "adamw", lr=1e-3, weight_decay=0.05)


def train_data():
    return DataLoader(_digits(slice(64, None)), batch_size=16, shuffle=True, drop_last=True)


def val_data():
    return DataLoader(_digits(slice(64)), batch_size=32)


def compute_loss(model, batch):
    images, labels = batch
    return F.cross_entropy(model(images), labels)


def _digits(part):
    digits = load_digits()
    images = torch.tensor(digits.images[part], dtype=torch.float32)[:, None] / 8 - 1
    images = F.interpolate(images, size=48, mode="bilinear")
    return TensorDataset(images, torch.tensor(digits.target[part]))
