"""Hold the estimate against training steps that others measured on real GPUs.

    python benchmarks/published_speedups.py [--cache FOLDER]

The constants were fitted to these rows. fit_estimate.py gives the misses on rows left out.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from published_steps import Row, Step, counts_of, published_rows
from tabulate import tabulate

from autoprec.cost.prediction import estimate
from autoprec.hardware.catalogue import find_gpu


class Ratios(NamedTuple):
    """Estimated over measured."""

    speedups: list[float]
    step_times: list[float]


def ratios_of(rows: Sequence[Row], step_ms: dict[tuple[str, Step], float]) -> Ratios:
    ratios = Ratios([], [])
    for row in rows:
        estimated = [step_ms[row.gpu, step] for step in row.steps]
        ratios.step_times.extend(a / b for a, b in zip(estimated, row.step_ms, strict=False))
        if row.speedup:
            ratios.speedups.append(row.estimated_speedup(estimated) / row.speedup)
    return ratios


def summary(by_source: dict[str, Ratios]) -> str:
    table = [[source, *_misses(ratios)] for source, ratios in by_source.items()]
    table.append(["all", *_misses(pooled(by_source))])
    headers = ["Source", "Speed-ups", "Median miss", "90th", "Step times", "Median miss", "90th"]
    return tabulate(table, headers, tablefmt="github")


def pooled(by_source: dict[str, Ratios]) -> Ratios:
    parts = zip(*by_source.values(), strict=True)
    return Ratios(*([ratio for ratios in part for ratio in ratios] for part in parts))


def _misses(ratios: Ratios) -> list[object]:
    cells: list[object] = []
    for part in ratios:
        misses = np.quantile(np.abs(np.subtract(part, 1)), [0.5, 0.9]) if part else []
        cells += [len(part), *([f"{miss:.0%}" for miss in misses] or ["", ""])]
    return cells


def _line(row: Row, estimated: list[float]) -> dict[str, str]:
    return {
        "GPU": row.gpu,
        "Model, batch": f"{row.steps[-1].model.partition(':')[2]}, {row.steps[-1].batch}",
        "Modes": " to ".join(map(_label, row.steps)),
        "Published": f"{row.speedup:.2f}x" if row.speedup else "",
        "Estimated": f"{row.estimated_speedup(estimated):.2f}x" if row.speedup else "",
        "Published ms": " to ".join(f"{ms:.0f}" for ms in row.step_ms),
        "Estimated ms": " to ".join(f"{ms:.0f}" for ms in estimated),
    }


def _label(step: Step) -> str:
    return step.mode + " channels-last" * step.channels_last + " compiled" * step.compiled


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cache", type=Path, help="a folder to keep the counts in")
    cache, rows = parser.parse_args().cache, published_rows()
    step_ms = {
        (row.gpu, step): estimate(counts_of(step, cache), find_gpu(row.gpu)).step_ms
        for row in rows
        for step in row.steps
    }
    lines = [_line(row, [step_ms[row.gpu, step] for step in row.steps]) for row in rows]
    print(tabulate(lines, headers="keys", tablefmt="github"), end="\n\n")
    sources = dict.fromkeys(row.source for row in rows)
    print(summary({s: ratios_of([r for r in rows if r.source == s], step_ms) for s in sources}))


if __name__ == "__main__":
    main()
