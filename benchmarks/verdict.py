"""How often is the verdict wrong, on healthy models and on faulty ones?

    python benchmarks/verdict.py [--half calibration|held-out] [--seeds 1] [NAME.py ...]

Each model is tuned as a script. A healthy one must pass untouched in fp16-mixed and in bf16-mixed.
A faulty one must be refused, or end 600 steps under `autoprec run` as it does by itself. The
limits were chosen on the calibration half, which includes suites/cases.
Exits 1 on a false pass, or if 2% of the healthy runs are rejected or inconclusive.
"""

import argparse
import math
import subprocess
import sys
import tempfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median
from typing import NamedTuple

import yaml
from as_script import metric_of, warm_python, write_script
from tabulate import tabulate

import autoprec

SUITES = Path(__file__).parents[1] / "suites"
HALVES = ("calibration", "held-out")
MOST_REJECTED = 0.02


class Case(NamedTuple):
    path: Path
    kind: str
    half: str
    precision: str


def cases():
    for name, known in yaml.safe_load((SUITES / "verdict" / "expected.yaml").read_text()).items():
        faulty = known["kind"] == "faulty"
        for precision in [known["precision"]] if faulty else ["fp16-mixed", "bf16-mixed"]:
            yield Case(SUITES / "verdict" / name, known["kind"], known["half"], precision)
    for name, known in yaml.safe_load((SUITES / "cases" / "expected.yaml").read_text()).items():
        if known["outcome"] != "healthy":
            yield Case(SUITES / "cases" / name, "faulty", "calibration", known["precision"])


def judge(case, seed, python):
    """The result of `tune`, and whether it is right."""
    source, target = case.path.read_text(), "a100" if case.precision.startswith("bf16") else "t4"
    with tempfile.TemporaryDirectory() as folder:
        command = [python, write_script(source, Path(folder))]
        options = {"target": target, "precision": case.precision, "seed": seed, "out": folder}
        result = autoprec.tune(command, progress=False, **options, **metric_of(source))
        if case.kind != "faulty":
            return result, bool(result.recipe and not result.recipe.repairs(autoprec.Recipe()))
        return result, not result.recipe or ends_well(command, result.baseline)


def ends_well(command, baseline):
    """No worse than the worst of three seeds by themselves, give or take 5% of what they learn."""
    own = [reports([*command, "600", str(seed)]) for seed in range(3)]
    found = reports([sys.executable, "-m", "autoprec", "run", baseline, "--", *command])
    for name, values in found.items():
        sign = -1 if name == "score" else 1
        if not math.isfinite(values[-1]):
            return False
        slack = 0.05 * max(abs(one[name][0] - one[name][-1]) for one in own)
        if not sign * values[-1] <= max(sign * one[name][-1] for one in own) + slack:
            return False
    return True


def reports(command):
    found = defaultdict(list)
    for line in subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL).splitlines():
        name, _, value = line.rpartition(" ")
        worst = -math.inf if name == "score" else math.inf
        found[name].append(worst if math.isnan(float(value)) else float(value))
    return found


def summary(outcomes):
    for half in HALVES:
        for kind in ("chaotic", "smooth", "faulty"):
            group = [one for one in outcomes if (one[0].half, one[0].kind) == (half, kind)]
            if group:
                models = len({case.path for case, _, _ in group})
                wrong = sum(not right for _, _, right in group)
                passed = sum(result.recipe is not None for _, result, _ in group)
                steps = median(result.training_steps for _, result, _ in group)
                yield [half, kind, models, len(group), passed, wrong, steps]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--half", choices=HALVES)
    parser.add_argument("--seeds", type=int, default=1)
    arguments = parser.parse_args()
    jobs = [
        (case, 1000 * seed)
        for case in cases()
        if arguments.half in (None, case.half)
        and case.path.name in (arguments.names or [case.path.name])
        for seed in range(arguments.seeds)
    ]
    outcomes = []
    with warm_python() as python, ThreadPoolExecutor(2) as threads:
        judged = threads.map(lambda job: judge(*job, python), jobs)
        for (case, seed), (result, right) in zip(jobs, judged, strict=True):
            outcomes.append((case, result, right))
            job = f"{case.path.stem} {case.precision} seed {seed}: {result.training_steps} steps"
            print("ok   " if right else "WRONG", job, result.summary, file=sys.stderr, flush=True)
    headers = ["half", "kind", "models", "runs", "given a recipe", "wrong", "median steps"]
    print(tabulate(summary(outcomes), headers, "github", floatfmt=".0f"))
    healthy = [right for case, _, right in outcomes if case.kind != "faulty"]
    false_pass = any(not right for case, _, right in outcomes if case.kind == "faulty")
    return int(false_pass or healthy.count(False) >= max(1, MOST_REJECTED * len(healthy)))


if __name__ == "__main__":
    sys.exit(main())
