"""`autoprec estimate` against published memory peaks and throughputs, on one GPU and sharded.

    python benchmarks/large/score.py [held-out]

`train.py` builds each job from its configuration. The sharded rows were measured with FSDP1, and
all with older libraries. The costs of FSDP were chosen on the rows marked `fitted`.
"""

import csv
import os
import sys
from pathlib import Path
from statistics import median

from tabulate import tabulate

import autoprec

HERE = Path(__file__).parent


def misses(row):
    gpus, words = int(row["gpus"]), row["arguments"].split()
    launcher = [sys.executable]
    if gpus > 1:
        launcher += ["-m", "torch.distributed.run", f"--nnodes={max(gpus // 8, 1)}"]
        launcher += [f"--nproc-per-node={min(gpus, 8)}"]
    options = {"target": row["gpu"], "precision": row["precision"], "progress": False}
    [found] = autoprec.estimate([*launcher, "train.py", *words], **options).estimates
    pairs = (found.memory_bytes / 2**30, row["gib"]), (found.tokens_per_s, row["tokens_per_gpu"])
    return [estimate / float(true) - 1 if true else None for estimate, true in pairs]


if __name__ == "__main__":
    os.chdir(HERE)
    rows = list(csv.DictReader(Path("published.csv").read_text().splitlines()))
    for half in sys.argv[1:] or ("fitted", "held-out"):
        table = [
            [r["gpus"], r["gpu"], r["arguments"], *misses(r)] for r in rows if r["half"] == half
        ]
        headers = ["GPUs", "card", half, "memory", "tokens/s"]
        print(tabulate(table, headers, "github", floatfmt="+.0%"))
        for column in (3, 4):
            sizes = [abs(row[column]) for row in table if row[column] is not None]
            print(f"{headers[column]}: median {median(sizes):.0%}, worst {max(sizes):.0%}")
