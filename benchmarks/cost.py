"""autoprec beside a plain Optuna search: right answers, training steps and wall time.

    python benchmarks/cost.py [--no-download] [NAME.py ...]

Both run as commands, with one precision asked for and CUDA's arithmetic emulated. The referee
retrains each answer on seeds that neither search saw.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import torch
import yaml
from accept import Miss, retrain
from plain_optuna import DTYPES
from tabulate import tabulate

HERE = Path(__file__).parent
SUITES = HERE.parent / "suites"
MINILM_STEPS = 20


def timed(*arguments):
    start = time.perf_counter()
    done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True)
    return json.loads(done.stdout or "{}"), time.perf_counter() - start


def with_autoprec(model, precision, *options):
    target = "a100" if precision.startswith("bf16") else "t4"
    with tempfile.TemporaryDirectory() as out:
        options = ["--target", target, "--precision", precision, "--out", out, *options]
        answer, seconds = timed("-m", "autoprec", "tune", model, *options, "--json")
    return answer["recipe"], answer["training_steps"], seconds


def with_plain_optuna(model, precision, *options):
    """Steps are None where it gave up or crashed without a count."""
    options = ["--emulate", "--precision", precision, *options]
    answer, seconds = timed(HERE / "plain_optuna.py", model, *options)
    recipe = None
    if pick := answer.get("pick"):
        config = pick["config"]
        recipe = {"precision": precision, "eps": config["eps"], "clip_norm": config["clip"]}
        recipe["lr_scale"] = config["lr_mult"]
        if "log2_init_scale" in config:
            init, interval = 2.0 ** config["log2_init_scale"], config["growth_interval"]
            recipe["loss_scale"] = {"init": init, "growth_interval": interval}
    return recipe, answer.get("total_training_steps"), seconds


def judged(case, expected, recipe):
    """Right is a recipe that holds when retrained, or none where none is known."""
    if recipe is None:
        return "right" if expected["outcome"] in ("unfixable", "repair-or-refuse") else "no recipe"
    try:
        retrain(case, expected, recipe)
    except Miss:
        return "false pass"
    return "right"


def compare(name, expected):
    case, row = SUITES / "cases" / name, [name.removesuffix(".py")]
    for search in (with_autoprec, with_plain_optuna):
        if search is with_plain_optuna and expected["precision"] not in DTYPES:
            row += ["no such mode", None, None]
            continue
        recipe, steps, seconds = search(case, expected["precision"])
        row += [judged(case, expected, recipe), steps, seconds]
    print(*row, file=sys.stderr)
    return row


def totals(rows):
    def column(index):
        return [row[index] for row in rows if row[index] is not None]

    summary = ["right, or median"]
    for first in (1, 4):
        summary.append(f"{column(first).count('right')} of {len(column(first + 2))}")
        summary += [median(column(index) or [0]) for index in (first + 1, first + 2)]
    return summary


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--no-download", action="store_true", help="leave MiniLM out")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    cases = yaml.safe_load((SUITES / "cases" / "expected.yaml").read_text())
    rows = [compare(name, cases[name]) for name in arguments.names or cases]
    headers = ["case", "autoprec", "steps", "seconds", "plain Optuna", "steps", "seconds"]
    print(tabulate([*rows, totals(rows)], headers, "github", floatfmt=".0f"), flush=True)
    if not arguments.no_download:
        job = (SUITES / "pretrained" / "minilm.py", "fp16-mixed", "--steps", MINILM_STEPS)
        (recipe, steps, seconds), plain = with_autoprec(*job), with_plain_optuna(*job)
        print(f"\nMiniLM, --steps {MINILM_STEPS}")
        print(f"autoprec: {steps} steps, {seconds:.0f} s, {recipe}")
        print(f"plain Optuna: {plain[1]} steps, {plain[2]:.0f} s, {plain[0]}")
        print(f"wall time: {seconds / plain[2]:.2f} of plain Optuna's")


if __name__ == "__main__":
    main()
