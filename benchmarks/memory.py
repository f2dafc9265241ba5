"""Peak memory of `tune`, as usual and with ten times the trials, the steps and the data.

    python benchmarks/memory.py [CASE ...]

Each case runs in a fresh process. Linux only: the peaks are the kernel's own (VmHWM).
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tabulate import tabulate

USUAL = {"trials": 8, "steps": 60, "samples": 50_000}
CASES = {"usual": USUAL} | {name: USUAL | {name: 10 * size} for name, size in USUAL.items()}

# A lazy data set of 48 KiB samples (2.3 GiB at the usual size), so that keeping it would show.
MODEL = """
import os, sys, weakref
from pathlib import Path

import torch
from torch import nn

SAMPLES = int(os.environ["SAMPLES"])
centres = torch.randn(10, 3, 64, 64, generator=torch.Generator().manual_seed(0))
alive = weakref.WeakValueDictionary()


class Images(torch.utils.data.Dataset):
    def __init__(self, first, count):
        self.first, self.count = first, count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        generator = torch.Generator().manual_seed(self.first + index)
        return 0.3 * centres[index % 10] + torch.randn(3, 64, 64, generator=generator), index % 10


def build_model():
    model = nn.Sequential(
        nn.AvgPool2d(4), nn.Flatten(), nn.Linear(768, 512), nn.GELU(), nn.Linear(512, 10)
    )
    alive[object()] = model[2].weight
    return model


def train_data():
    return torch.utils.data.DataLoader(Images(1000, SAMPLES), batch_size=32, shuffle=True)


def val_data():
    return torch.utils.data.DataLoader(Images(1, 128), batch_size=32)


def build_optimizer(model):
    return torch.optim.Adam(model.parameters(), lr=3e-4)


def compute_loss(model, batch):
    frame, timed = sys._getframe(), False
    while frame := frame.f_back:
        timed |= frame.f_code.co_filename.endswith("timing.py")
    peak = Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]
    with open("worker.txt", "a") as log:
        print(peak, 0 if timed else len(alive), file=log)
    return nn.functional.cross_entropy(model(batch[0]), batch[1])
"""

TUNE = """
import json, sys
from pathlib import Path

import autoprec

options = json.loads(sys.argv[1])
result = autoprec.tune("model.py", target="t4", precision="fp16-mixed", progress=False, **options)
peak = Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]
print(json.dumps([int(peak), result.training_steps, result.status]))
"""


def measure(trials: int, steps: int, samples: int) -> list[object]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "model.py").write_text(MODEL)
        printed = subprocess.check_output(
            [
                sys.executable,
                "-c",
                TUNE,
                json.dumps({"trials": trials, "steps": steps, "keep": "."}),
            ],
            cwd=folder,
            env={**os.environ, "SAMPLES": str(samples)},
        )
        lines = Path(folder, "worker.txt").read_text().splitlines()
    parent, passes, status = json.loads(printed)
    worker, models = (max(int(line.split()[column]) for line in lines) for column in (0, 1))
    return [trials, steps, samples, passes, parent // 1024, worker // 1024, models, status]


def main() -> None:
    if unknown := set(sys.argv[1:]) - CASES.keys():
        sys.exit(f"no case {min(unknown)}; choose from {', '.join(CASES)}")
    rows = [[name, *measure(**CASES[name])] for name in sys.argv[1:] or CASES]
    headers = ["Case", "Trials", "Steps", "Samples", "Passes", "Parent MiB", "Worker MiB"]
    print(tabulate(rows, [*headers, "Models outside timing", "Status"], "github", intfmt=","))


if __name__ == "__main__":
    main()
