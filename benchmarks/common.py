"""Models and timing shared by the benchmarks."""

import time
from collections.abc import Callable
from statistics import median

import torch
from torch import Tensor, nn

Batch = tuple[Tensor, Tensor]

_CLASSES = 10
_WARM_UP_STEPS = 3


def _mlp() -> tuple[nn.Module, Batch]:
    hidden = [layer for _ in range(3) for layer in (nn.Linear(1024, 1024), nn.ReLU())]
    model = nn.Sequential(*hidden, nn.Linear(1024, _CLASSES))
    return model, (torch.randn(512, 1024), torch.randint(_CLASSES, (512,)))


def _cnn() -> tuple[nn.Module, Batch]:
    def block(inputs: int, outputs: int, stride: int) -> list[nn.Module]:
        convolution = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
        return [convolution, nn.BatchNorm2d(outputs), nn.ReLU()]

    model = nn.Sequential(
        *block(3, 64, 1),
        *block(64, 128, 2),
        *block(128, 128, 1),
        *block(128, 256, 2),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(256, _CLASSES),
    )
    return model, (torch.randn(16, 3, 32, 32), torch.randint(_CLASSES, (16,)))


def _transformer() -> tuple[nn.Module, Batch]:
    vocabulary, width = 1000, 256
    layers = [
        nn.TransformerEncoderLayer(width, 4, 4 * width, 0.0, "gelu", batch_first=True)
        for _ in range(3)
    ]
    model = nn.Sequential(nn.Embedding(vocabulary, width), *layers, nn.Linear(width, vocabulary))
    return model, (torch.randint(vocabulary, (8, 64)), torch.randint(vocabulary, (8, 64)))


MODELS: dict[str, Callable[[], tuple[nn.Module, Batch]]] = {
    "mlp": _mlp,
    "cnn": _cnn,
    "transformer": _transformer,
}


def loss(model: nn.Module, batch: Batch) -> Tensor:
    inputs, targets = batch
    return nn.functional.cross_entropy(model(inputs).flatten(0, -2), targets.flatten())


def interleaved_ratio(
    baseline_step: Callable[[], object], other_step: Callable[[], object], blocks: int = 8
) -> tuple[float, float]:
    """The baseline's step in milliseconds, and the other's as a multiple of it.

    Medians over A-B-B-A blocks of process time, which cancels drift and other programs' load.
    """
    for _ in range(_WARM_UP_STEPS):
        baseline_step()
        other_step()
    baselines, ratios = [], []
    for _ in range(blocks):
        a, b, c, d = map(_seconds, (baseline_step, other_step, other_step, baseline_step))
        baselines.append((a + d) / 2)
        ratios.append((b + c) / (a + d))
    return 1000 * median(baselines), median(ratios)


def _seconds(step: Callable[[], object]) -> float:
    start = time.process_time()
    step()
    return time.process_time() - start
