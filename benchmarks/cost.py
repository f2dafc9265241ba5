"""autoprec beside a plain Optuna search: right answers, training steps and wall time.

    python benchmarks/cost.py [--no-download] [NAME.py ...]

Both run as commands, with one precision asked for and CUDA's arithmetic emulated. The referee
retrains each answer on seeds that neither search saw. Each row and its recipes go to stderr.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import torch
import yaml
from accept import EXTRA_FP32_SHARE, Miss, fp32_share, require_sound
from tabulate import tabulate

HERE = Path(__file__).parent
SUITES = HERE.parent / "suites"
MINILM_STEPS = 20
# autoprec gives its workers these. Without them the rival's threads would spin on a busy machine.
THREAD_WAITING = {"OMP_WAIT_POLICY": "PASSIVE", "GOMP_SPINCOUNT": "3000"}


def timed(*arguments):
    """A search's recipe, training steps and seconds."""
    command, start = [sys.executable, *map(str, arguments)], time.perf_counter()
    done = subprocess.run(command, capture_output=True, text=True, env=THREAD_WAITING | os.environ)
    seconds = time.perf_counter() - start
    if not done.stdout:  # a crash must not count as a refusal
        raise SystemExit(f"{' '.join(command)} gave no answer:\n{done.stderr}")
    answer = json.loads(done.stdout)
    return answer["recipe"], answer["training_steps"], seconds


def with_autoprec(model, precision, *options):
    target = "a100" if precision.startswith("bf16") else "t4"
    with tempfile.TemporaryDirectory() as out:
        options = ["--target", target, "--precision", precision, "--out", out, *options]
        return timed("-m", "autoprec", "tune", model, *options, "--json")


def with_plain_optuna(model, precision, *options):
    return timed(HERE / "plain_optuna.py", model, "--precision", precision, *options)


def judged(case, expected, recipe):
    """Right is a recipe that holds when retrained and is not largely fp32, or a fair refusal."""
    if recipe is None:
        return "right" if expected["outcome"] in ("unfixable", "repair-or-refuse") else "no recipe"
    try:
        require_sound(case, expected, recipe)
    except Miss:
        return "false pass"
    share = fp32_share(case, recipe)
    if share > fp32_share(case, expected.get("fix", {})) + EXTRA_FP32_SHARE:
        return f"holds, {share:.0%} in fp32"
    return "right"


def compare(name, expected):
    case, row, recipes = SUITES / "cases" / name, [name.removesuffix(".py")], []
    for search in (with_autoprec, with_plain_optuna):
        recipe, steps, seconds = search(case, expected["precision"])
        row += [judged(case, expected, recipe), steps, seconds]
        recipes.append(recipe)
    print(row, *recipes, sep="\n  ", file=sys.stderr)
    return row


def totals(rows):
    columns, summary = list(zip(*rows, strict=True)), ["right, or median"]
    for verdicts, steps, seconds in (columns[1:4], columns[4:7]):
        summary += [f"{verdicts.count('right')} of {len(rows)}", median(steps), median(seconds)]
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
