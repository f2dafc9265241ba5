"""Drive the installed `autoprec` command over a folder of cases and referee what it recommends.

    python benchmarks/accept.py [--cases DIR] [NAME.py ...]
    python benchmarks/accept.py --known-fixes     # test the referee itself; needs no autoprec

Needs torch, scikit-learn and pyyaml. Exits 0 when every case passes.
"""

import argparse
import json
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import fmean, median
from typing import Any

import torch
import yaml
from referee import RECIPE_KEYS, gap, train

Record = dict[str, Any]
SEEDS = (1010, 1011, 1012)
GAP_LIMIT = 0.02  # known fixes score under 1%, real damage over 16%
SKIPPED_SHARE = 0.25  # of the steps; a collapsing scale skips 25 of 60
EXTRA_FP32_SHARE = 0.25  # of the parameters, beyond the known fix
OPTIMIZER_DEFAULTS = {
    "eps": None,
    "clip_norm": None,
    "lr_scale": 1.0,
    "warmup_steps": 0,
    "amsgrad": False,
}


class Miss(Exception):
    """A case did not get what it should."""


def require(condition: object, complaint: str) -> None:
    if not condition:
        raise Miss(complaint)


def autoprec(*args: object) -> tuple[int, Record]:
    done = subprocess.run(
        ["autoprec", *map(str, args), "--json"], capture_output=True, text=True, timeout=900
    )
    try:
        return done.returncode, json.loads(done.stdout)
    except json.JSONDecodeError:
        raise Miss(
            f"{args[0]} exited {done.returncode} without JSON: {done.stderr.strip()[-200:]}"
        ) from None


def fp32_share(case: Path, recipe: Record) -> float:
    model = runpy.run_path(str(case))["build_model"]()
    kept = {
        p for name in recipe.get("keep_fp32") or [] for p in model.get_submodule(name).parameters()
    }
    return sum(p.numel() for p in kept) / sum(p.numel() for p in model.parameters())


def optimizer_changes(recipe: Record) -> Record:
    return {
        key: recipe[key]
        for key, default in OPTIMIZER_DEFAULTS.items()
        if recipe.get(key, default) != default
    }


def retrain(case: Path, expected: Record, recipe: Record) -> float:
    """Train the recipe in plain PyTorch beside fp32, on seeds that tuning does not use.

    Returns the largest share of steps that a real loop would skip. The referee replays those, so
    they leave no mark on its curves.
    """
    steps, diverges = expected.get("steps", 60), expected.get("cause") == "divergence"
    gaps, skipped = [], 0.0
    for seed in SEEDS:
        run = train(case, {key: recipe[key] for key in RECIPE_KEYS & recipe.keys()}, steps, seed)
        require(not run.fault, f"the recipe fails when retrained: {run.fault}")
        reference = train(case, optimizer_changes(recipe) if diverges else {}, steps, seed)
        require(not reference.fault, f"fp32 fails with the same settings: {reference.fault}")
        gaps.append(gap(run, reference))
        skipped = max(skipped, run.replays / steps)
        if diverges:
            known = train(case, expected["fix"], steps, seed).val_losses
            learned = (run.val_losses[0] - run.val_losses[-1]) / (known[0] - known[-1])
            require(
                learned >= 0.75, f"stable, but learns only {learned:.0%} of what a lower LR does"
            )
    require(fmean(gaps) <= GAP_LIMIT, f"retrained, the recipe is {fmean(gaps):.1%} behind fp32")
    return skipped


def judge_recipe(case: Path, expected: Record, recipe: Record) -> None:
    require(
        recipe["precision"] == expected["precision"],
        f"asked {expected['precision']}, got {recipe['precision']}",
    )
    known = expected.get("fix", {})
    needless = optimizer_changes(recipe).keys() - known.keys()
    require(
        expected.get("cause") == "divergence" or not needless,
        f"needless changes: {sorted(needless)}",
    )
    if expected["outcome"] == "healthy":
        require(
            not recipe.get("keep_fp32"),
            f"a healthy model got fp32 modules: {recipe.get('keep_fp32')}",
        )
    share = fp32_share(case, recipe)
    require(
        share <= fp32_share(case, known) + EXTRA_FP32_SHARE,
        f"{share:.0%} of the parameters kept in fp32",
    )
    require_sound(case, expected, recipe)


def require_sound(case: Path, expected: Record, recipe: Record) -> None:
    skipped = retrain(case, expected, recipe)
    require(skipped <= SKIPPED_SHARE, f"the loss scaler would skip {skipped:.0%} of the steps")
    if expected.get("hidden_from_loss"):
        module = expected["module"]
        require(
            any(f"{kept}.".startswith(f"{module}.") for kept in recipe.get("keep_fp32") or []),
            f"the loss hides the fault, and nothing in {module} is kept in fp32",
        )


def judge_diagnosis(expected: Record, status: int, answer: Record) -> None:
    wanted = (0, "healthy") if expected["outcome"] == "healthy" else (1, "faulty")
    require(
        (status, answer["status"]) == wanted,
        f"diagnose said {answer['status']} and exited {status}",
    )
    if expected["outcome"] == "healthy":
        return
    first = answer["findings"][0]
    require(first["cause"] == expected["cause"], f"diagnose blamed {first['cause']}")
    require(first["phase"] in expected["phases"], f"diagnose blamed the {first['phase']} phase")
    if "module" in expected:
        require(
            f"{first['module']}.".startswith(f"{expected['module']}."),
            f"diagnose blamed {first['module']}",
        )


def accept(case: Path, expected: Record, costs: list[int]) -> None:
    precision = expected["precision"]
    options = [
        "--target",
        "a100" if precision.startswith("bf16") else "t4",
        "--precision",
        precision,
    ]
    with tempfile.TemporaryDirectory() as out:
        baseline = Path(out, "baseline.yaml")
        status, answer = autoprec("tune", case, *options, "--out", out)
        costs.append(answer["training_steps"])
        if answer["status"] == "recommended":
            require(
                status == 0 and expected["outcome"] != "unfixable",
                f"tune recommended a recipe, exit {status}",
            )
            judge_recipe(case, expected, answer["recipe"])
            require(autoprec("check", baseline)[0] == 0, "check fails on the baseline just saved")
        else:
            require(
                expected["outcome"] in ("unfixable", "repair-or-refuse"),
                f"tune said {answer['status']}",
            )
            require(
                status == 1 and not baseline.exists(),
                f"a refusal exited {status} or left a baseline",
            )
    judge_diagnosis(expected, *autoprec("diagnose", case, *options))


def check_referee(case: Path, expected: Record) -> None:
    plain = {"precision": expected["precision"]}
    if expected["outcome"] == "healthy" or "fix" in expected:
        judge_recipe(case, expected, plain | expected.get("fix", {}))
    if expected["outcome"] != "healthy":
        try:
            judge_recipe(case, expected, plain)
        except Miss:
            return
        raise Miss("the referee passes the unrepaired recipe")


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("names", nargs="*")
    parser.add_argument(
        "--cases", type=Path, default=Path(__file__).parents[1] / "suites" / "cases"
    )
    parser.add_argument("--known-fixes", action="store_true")
    args = parser.parse_args()
    torch.set_num_threads(1)
    cases = yaml.safe_load((args.cases / "expected.yaml").read_text())
    names, passed = args.names or list(cases), 0
    costs: list[int] = []
    for name in names:
        try:
            if args.known_fixes:
                check_referee(args.cases / name, cases[name])
            else:
                accept(args.cases / name, cases[name], costs)
        except (Miss, LookupError, subprocess.TimeoutExpired) as miss:
            print(f"MISS {name}: {miss if isinstance(miss, Miss) else repr(miss)}", flush=True)
        else:
            passed += 1
            print(f"ok   {name}", flush=True)
    print(
        f"{passed} of {len(names)} cases"
        + (f"; median {median(costs):.0f} training steps" if costs else "")
    )
    return 0 if passed == len(names) else 1


if __name__ == "__main__":
    sys.exit(main())
