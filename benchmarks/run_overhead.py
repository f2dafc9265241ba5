"""A step under `autoprec run`, guard on, against the same recipe written by hand.

    python benchmarks/run_overhead.py [--memory] [--pairs N] [MODEL ...]

Two processes take turns, A-B-B-A, on a GPU, or else on one thread each in the CPU's own half
precision. The short steps are bound by the host, as a GPU's often are. `--memory` follows one run
for 100,000 steps.
"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import NamedTuple

import psutil
import torch
import yaml
from tabulate import tabulate
from torch import nn

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
ANY_BASELINE = Path(__file__).parents[1] / "tests" / "formats" / "2" / "emulated.yaml"
DTYPES = {"fp16-mixed": torch.float16, "bf16-mixed": torch.bfloat16}
SCALE, SECONDS_PER_TURN = 1024.0, 0.02
OPENING = 50  # steps, with the audits that any run begins with
# glibc otherwise gives memory back at a threshold that each process arrives at by chance.
STEADY_MALLOC = {"MALLOC_TRIM_THRESHOLD_": str(2**32), "MALLOC_MMAP_THRESHOLD_": str(2**25)}


class Model(NamedTuple):
    blocks: int | None
    """With None, it has as many as make a step take `seconds`. Otherwise the batch is so sized."""
    width: int
    norm: type
    seconds: float = 0.002
    steps: int = 5000
    fused: bool | None = None


MODELS = {
    "shallow": Model(2, 64, nn.Identity),
    "deep": Model(None, 8, nn.LayerNorm),
    "batch-norm": Model(None, 8, nn.BatchNorm1d),
    "fused": Model(None, 8, nn.LayerNorm, fused=True),
    "large": Model(4, 256, nn.LayerNorm, 0.05, 1000),
}


def clock():
    if DEVICE == "cpu":
        return time.process_time()
    torch.cuda.synchronize()
    return time.perf_counter()


def stepper(name, size, mode):
    """With `mode`, it is the loop from PyTorch's mixed-precision recipe."""
    torch.set_num_threads(1)
    torch.manual_seed(0)
    blocks, width, norm, *_, fused = MODELS[name]
    blocks, batch = (blocks, size) if blocks else (size, 8)
    layers = [f(width) for _ in range(blocks) for f in (lambda n: nn.Linear(n, n), norm, nn.ReLU)]
    model = nn.Sequential(*layers, nn.Linear(width, 4)).to(DEVICE)
    inputs, labels = torch.randn(batch, width).to(DEVICE), torch.randint(4, (batch,)).to(DEVICE)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6, fused=fused if mode else None)
    scaler = torch.amp.GradScaler(DEVICE, SCALE, enabled=mode == "fp16-mixed")

    def by_hand():
        with torch.autocast(DEVICE, DTYPES[mode]):
            loss = nn.functional.cross_entropy(model(inputs), labels)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()

    def plain():
        nn.functional.cross_entropy(model(inputs), labels).backward()
        optimizer.step()

    def seconds_per_step(steps):
        start = clock()
        for _ in range(steps):
            by_hand() if mode else plain()
            optimizer.zero_grad()
        return (clock() - start) / steps

    return seconds_per_step


def train(name, size, mode=None):
    """The training script. It takes as many steps as each line of its input says."""
    take, wall, waited = stepper(name, int(size), mode), time.perf_counter, 0.0
    # Audits get a share of the run's time, and the other process's turns are no part of that.
    time.perf_counter = lambda: wall() - waited
    idle_since = wall()
    for steps in map(int, sys.stdin):
        waited += wall() - idle_since
        print(take(steps), flush=True)
        idle_since = wall()


def size_for(name, mode):
    size = 8
    for _ in range(12):
        take = stepper(name, size, mode)
        size = max(2, round(size * MODELS[name].seconds / median(take(1) for _ in range(9))))
    return size


def start(folder, *words):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    command = [sys.executable, *map(str, words)]
    return subprocess.Popen(command, cwd=folder, env=os.environ | STEADY_MALLOC, **pipes)


def start_under_run(folder, name, size, mode):
    saved = yaml.safe_load(ANY_BASELINE.read_text())
    saved["recipe"] = {"precision": mode, "autocast_cache": True}
    saved["recipe"] |= {"loss_scale": {"init": SCALE}} if mode == "fp16-mixed" else {}
    saved["recipe"]["fused_optimizer"] = bool(MODELS[name].fused)
    saved["hardware"]["kind"] = DEVICE  # so that nothing is emulated
    Path(folder, "baseline.yaml").write_text(yaml.safe_dump(saved, sort_keys=False))
    script = (sys.executable, __file__, "--train", name, size)
    return start(folder, "-m", "autoprec", "run", "baseline.yaml", "--", *script)


def turn(process, steps):
    """Seconds per step."""
    print(steps, file=process.stdin)
    return float(process.stdout.readline())


def one_pair(name, size, mode):
    """Seconds per step by hand, and the ratio of the two total times."""
    with (
        TemporaryDirectory() as folder,
        start(folder, __file__, "--train", name, size, mode) as by_hand,
        start_under_run(folder, name, size, mode) as hooked,
    ):
        turn(hooked, OPENING)
        turn(by_hand, OPENING - 10)
        steps = max(1, round(SECONDS_PER_TURN / turn(by_hand, 10)))
        rounds, order = MODELS[name].steps // (2 * steps), (by_hand, hooked, hooked, by_hand)
        turns = [[turn(one, steps) for one in order] for _ in range(rounds)]
    a, b, c, d = map(sum, zip(*turns, strict=True))
    return (a + d) / (2 * rounds), (b + c) / (a + d)


def measure(name, mode, pairs):
    size = size_for(name, mode)
    times, ratios = zip(*(one_pair(name, size, mode) for _ in range(pairs)), strict=True)
    return name, mode, size, 1000 * median(times), median(ratios), min(ratios), max(ratios)


def speed(names, pairs):
    rows = [measure(name, mode, pairs) for name in names for mode in DTYPES]
    headers = ["model", "mode", "batch or blocks", "by hand, ms", "under run", "lowest", "highest"]
    print(tabulate(rows, headers, "github", floatfmt=["", "", "", ".1f", *[".3f"] * 3]))


def memory():
    with (
        TemporaryDirectory() as folder,
        start_under_run(folder, "shallow", 8, "fp16-mixed") as hooked,
    ):
        for tenth in range(1, 11):
            turn(hooked, 10_000)
            resident = psutil.Process(hooked.pid).memory_info().rss
            print(f"step {10_000 * tenth:,}: {resident / 2**20:.2f} MiB")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS))
    # Two like processes differ by up to 2%, with where their memory happens to lie.
    parser.add_argument("--pairs", type=int, default=5)
    parser.add_argument("--memory", action="store_true")
    parser.add_argument("--train", nargs="+", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.train:
        train(*arguments.train)
    elif arguments.memory:
        memory()
    else:
        speed(arguments.models, arguments.pairs)


if __name__ == "__main__":
    main()
