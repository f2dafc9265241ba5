"""The peak memory of each rank under `autoprec tune`, as an FSDP job is given more ranks.

python benchmarks/sharded_memory.py
"""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress

import psutil
import torch
import torch.distributed as dist
from tabulate import tabulate
from torch import nn
from torch.distributed.fsdp import fully_shard

WIDTH, LAYERS, RANKS = 1024, 24, (1, 2, 4)
# glibc would otherwise keep what has been freed.
FREEING_MALLOC = {"MALLOC_MMAP_THRESHOLD_": str(2**17)}


class Block(nn.Linear):
    def forward(self, x):
        return x + super().forward(x).relu() / LAYERS


def train(steps):
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    model = nn.Sequential(*(fully_shard(Block(WIDTH, WIDTH)) for _ in range(LAYERS)))
    optimizer = torch.optim.AdamW(fully_shard(model).parameters(), 1e-3)
    torch.manual_seed(dist.get_rank())
    for _ in range(steps):
        x = torch.randn(8, WIDTH)
        nn.functional.mse_loss(model(x), x + 1).backward()
        optimizer.step()
        optimizer.zero_grad()


def peak_mib(words):
    """Of the largest rank."""
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | FREEING_MALLOC
        top, peak = psutil.Popen(words, cwd=folder, env=environment, stdout=subprocess.DEVNULL), 0
        while top.poll() is None:
            with suppress(psutil.Error):
                ranks = (p for p in top.children(recursive=True) if "RANK" in p.environ())
                peak = max([peak, *(rank.memory_info().rss for rank in ranks)])
            time.sleep(0.05)
    if top.returncode:
        sys.exit(f"{words} failed")
    return round(peak / 2**20)


def measure(ranks):
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    command = [*launcher, "--master-addr=127.0.0.1", __file__]
    tune = [sys.executable, "-m", "autoprec", "tune", "--target=a100", "--precision=bf16-mixed"]
    return ranks, peak_mib([*command, "3"]), peak_mib([*tune, "--steps=10", "--", *command, "12"])


if __name__ == "__main__":
    if sys.argv[1:]:
        train(int(sys.argv[1]))
    else:
        print(tabulate(map(measure, RANKS), ["ranks", "the script, MiB", "tune, MiB"], "github"))
