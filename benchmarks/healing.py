"""`autoprec run` with no tuning, on the long runs of `long_runs.py`.

    python benchmarks/healing.py faults [NAME ...]     # late faults, against fp32 and plain AMP
    python benchmarks/healing.py healthy [MODEL ...]   # audits' cost, and that they change nothing
    python benchmarks/healing.py picture               # the README's, which needs matplotlib

With no GPU, CUDA's arithmetic is emulated.
"""

import json
import math
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import fmean, median, stdev

import long_runs
from long_runs import FAULTS, MODELS, START
from tabulate import tabulate

SCRIPT = long_runs.__file__
TARGETS = {"fp16": "t4", "bf16": "a100"}
DTYPES = {"fp16": "float16", "bf16": "bfloat16"}
STEPS, HEALTHY_STEPS, SEEDS, DEVIATIONS = 1500, 5000, 3, 3


def under_run(dtype, *arguments, flags=()):
    """The script's result, and what autoprec printed."""
    choice = ["--target", TARGETS[dtype], "--precision", dtype, *flags]
    words = [sys.executable, "-m", "autoprec", "run", *choice, "--", sys.executable, SCRIPT]
    with tempfile.TemporaryDirectory() as folder:
        done = subprocess.run([*words, *arguments], cwd=folder, capture_output=True, text=True)
    told = re.findall(r"(?m)^autoprec: (?!training in|the next run)(.*)", done.stderr)
    print(*arguments, *told, sep="\n  ", file=sys.stderr, flush=True)
    if done.returncode:
        print(done.stderr[-2000:], file=sys.stderr)
    return json.loads(done.stdout or '{"score": NaN}'), "\n".join(told)


def plain(fault, seed=0, amp=None):
    try:
        return long_runs.result(FAULTS[fault].model, fault, STEPS, seed, amp)
    except RuntimeError:
        return {"score": None}


def faults(names):
    rows, delays = [], []
    for name in names or FAULTS:
        fault = FAULTS[name]
        scores = [plain(name, seed)["score"] for seed in range(SEEDS)]
        limit = fmean(scores) + DEVIATIONS * stdev(scores)
        amp = plain(name, amp=DTYPES[fault.dtype])["score"]
        healed, told = under_run(fault.dtype, fault.model, "--fault", name, "--steps", str(STEPS))
        steps = re.findall(r"step ([\d,]+): from here on", told)
        delay = int(steps[0].replace(",", "")) - START if steps else math.inf
        delays += [delay] * fault.is_silent
        rows.append(
            {
                "fault": name,
                "in": f"{fault.model}, {fault.dtype}",
                "fp32": f"{fmean(scores):.3g} ± {stdev(scores):.1g}",
                "plain AMP": "raises" if amp is None else f"{amp:.3g}",
                "run": f"{healed['score']:.3g}",
                "steps to a repair": delay,
                "fell back": "as it is written" in told,
                "AMP holds": amp is not None and amp <= limit,
                "run holds": healed["score"] <= limit,
            }
        )
        print(rows[-1], file=sys.stderr, flush=True)
    print(tabulate(rows, "keys", "github", disable_numparse=True))
    print(f"Silent faults are found after a median of {median(delays or [math.nan])} steps.")


def healthy(names):
    rows = []
    for name in names or MODELS:
        dtype = "bf16" if list(MODELS).index(name) % 2 else "fp16"
        arguments = dtype, name, "--steps", str(HEALTHY_STEPS)
        audited, told = under_run(*arguments)
        unwatched, _ = under_run(*arguments, flags=["--no-guard"])
        audits, share, repairs = re.search(r"(\d+) audits in (\S+) .*; (\d+) repair", told).groups()
        is_same = audited["weights"] == unwatched["weights"]
        rows.append([name, dtype, audits, share, repairs, is_same])
        print(rows[-1], file=sys.stderr, flush=True)
    headers = ["model", "format", "audits", "of the time", "repairs", "same weights"]
    print(tabulate(rows, headers, "github"))


def picture(names):
    import matplotlib.pyplot as plt

    [name] = names or ["an offset that creeps"]
    fault = FAULTS[name]
    healed, told = under_run(fault.dtype, fault.model, "--fault", name, "--steps", str(STEPS))
    curves = [
        ("plain AMP", plain(name, amp=DTYPES[fault.dtype]), {"color": "#c0392b"}),
        ("fp32", plain(name), {"color": "#bbbbbb", "linewidth": 5}),
        ("autoprec run", healed, {"color": "#1f5fa8"}),
    ]
    figure, axes = plt.subplots(figsize=(6.4, 2.8), layout="constrained")
    for label, result, style in curves:
        means = [fmean(result["losses"][step : step + 20]) for step in range(0, STEPS, 20)]
        axes.plot(range(10, STEPS, 20), means, label=label, **style)
    step = int(re.search(r"step ([\d,]+): from here on", told)[1].replace(",", ""))
    axes.axvline(step, color="#1f5fa8", linestyle=":", label=f"its repair, at step {step:,}")
    emulated = " (emulated)" * (long_runs.DEVICE == "cpu")
    axes.set(
        xlabel="step", ylabel="training loss", title=f"A planted fault in {fault.dtype}{emulated}"
    )
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="upper left", bbox_to_anchor=(0.12, 1))
    figure.savefig(Path(__file__).parents[1] / "docs" / "healing.png", dpi=160)


if __name__ == "__main__":
    {"faults": faults, "healthy": healthy, "picture": picture}[sys.argv[1]](sys.argv[2:])
