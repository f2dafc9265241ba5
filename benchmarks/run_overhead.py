"""A step under `autoprec run`, guard on, against the same recipe written by hand.

    python benchmarks/run_overhead.py [--memory]

Two processes take turns, A-B-B-A, on a GPU, or else on one thread each in the CPU's own half
precision. The short steps are bound by the host, as a GPU's often are. `--memory` follows one run
for 100,000 steps.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import psutil
import torch
import yaml
from tabulate import tabulate
from torch import nn

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
ANY_BASELINE = Path(__file__).parents[1] / "tests" / "formats" / "2" / "emulated.yaml"
DTYPES = {"fp16-mixed": torch.float16, "bf16-mixed": torch.bfloat16}
SCALE, SECONDS_PER_TURN = 1024.0, 0.02
# A block of short steps is as long as the guard's longest pause between looks at the headroom.
BLOCKS, STEPS_PER_BLOCK, FEWEST_ROUNDS = 5, 500, 25
# glibc otherwise gives memory back at a threshold that each process arrives at by chance.
STEADY_MALLOC = {"MALLOC_TRIM_THRESHOLD_": str(2**32), "MALLOC_MMAP_THRESHOLD_": str(2**25)}
# Blocks, width, batch and the layer between them.
MODELS = {
    "shallow": (2, 64, 96, nn.Identity),
    "deep": (6, 8, 8, nn.LayerNorm),
    "batch norm": (5, 8, 8, nn.BatchNorm1d),
    "large": (4, 256, 160, nn.LayerNorm),
    "tiny": (1, 4, 4, nn.Identity),
}


def clock():
    if DEVICE == "cpu":
        return time.process_time()
    torch.cuda.synchronize()
    return time.perf_counter()


def train(name, mode=None):
    """The training script. With `mode`, it is the loop from PyTorch's mixed-precision recipe."""
    torch.set_num_threads(1)
    torch.manual_seed(0)
    blocks, width, batch, norm = MODELS[name]
    layers = [f(width) for _ in range(blocks) for f in (lambda n: nn.Linear(n, n), norm, nn.ReLU)]
    model = nn.Sequential(*layers, nn.Linear(width, 4)).to(DEVICE)
    inputs, labels = torch.randn(batch, width).to(DEVICE), torch.randint(4, (batch,)).to(DEVICE)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6)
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

    for steps in map(int, sys.stdin):
        start = clock()
        for _ in range(steps):
            by_hand() if mode else plain()
            optimizer.zero_grad()
        print((clock() - start) / steps, flush=True)


def start(*words):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    return subprocess.Popen([sys.executable, *words], env=os.environ | STEADY_MALLOC, **pipes)


def start_under_run(name, mode, baseline):
    saved = yaml.safe_load(ANY_BASELINE.read_text())
    saved["recipe"] = {"precision": mode, "autocast_cache": True}
    saved["recipe"] |= {"loss_scale": {"init": SCALE}} if mode == "fp16-mixed" else {}
    saved["hardware"]["kind"] = DEVICE  # so that nothing is emulated
    baseline.write_text(yaml.safe_dump(saved, sort_keys=False))
    return start("-m", "autoprec", "run", baseline, "--", sys.executable, __file__, name)


def turn(process, steps):
    """Seconds per step."""
    print(steps, file=process.stdin)
    return float(process.stdout.readline())


def measure(name, mode, baseline):
    with start(__file__, name, mode) as by_hand, start_under_run(name, mode, baseline) as hooked:
        order = (by_hand, hooked, hooked, by_hand)
        steps = max(1, round(SECONDS_PER_TURN / [turn(one, 3) for one in order][-1]))
        ratios, times = [], []
        for _ in range(BLOCKS):
            rounds = -(-STEPS_PER_BLOCK // (2 * steps)) if steps > 2 else FEWEST_ROUNDS
            turns = [[turn(one, steps) for one in order] for _ in range(rounds)]
            a, b, c, d = map(sum, zip(*turns, strict=True))
            ratios.append((b + c) / (a + d))
            times.append(1000 * (a + d) / (2 * rounds))
    return name, mode, median(times), median(ratios), min(ratios), max(ratios)


def speed(baseline):
    rows = [measure(name, mode, baseline) for name in list(MODELS)[:-1] for mode in DTYPES]
    headers = ["model", "mode", "by hand, ms", "under run", "lowest", "highest"]
    print(tabulate(rows, headers, "github", floatfmt=["", "", ".1f", *[".3f"] * 3]))


def memory(baseline):
    with start_under_run("tiny", "fp16-mixed", baseline) as hooked:
        for tenth in range(1, 11):
            turn(hooked, 10_000)
            resident = psutil.Process(hooked.pid).memory_info().rss
            print(f"step {10_000 * tenth:,}: {resident / 2**20:.2f} MiB")


if __name__ == "__main__":
    if sys.argv[1:] and sys.argv[1] in MODELS:
        train(*sys.argv[1:])
    else:
        with tempfile.TemporaryDirectory() as folder:
            (memory if "--memory" in sys.argv else speed)(Path(folder, "baseline.yaml"))
