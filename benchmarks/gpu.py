"""For a machine with a CUDA GPU: run the `gpu` tests, then hold the emulation against the card.

    python benchmarks/gpu.py [--target NAME] [--out gpu-results.md]

The tests compare dtypes. The tables compare verdicts on the suite, estimated with measured steps,
and a script by itself and under `run`. `--target` names the catalogue's nearest card if this one is
not in it. All goes into one file, which holds the card's name and the versions, and nothing of
yours.
"""

import argparse
import platform
import shutil
import subprocess
import sys
import tempfile
import textwrap
import traceback
from pathlib import Path

import torch
import yaml
from tabulate import tabulate

import autoprec
from autoprec.hardware.catalogue import match_gpu

ROOT = Path(__file__).parents[1]
CASES = ROOT / "suites" / "cases"
SCRIPTS = [ROOT / "examples" / "train.py"]


def verdict(case, precision, **where):
    try:
        result = autoprec.diagnose(case, precision=precision, progress=False, **where)
    except autoprec.AutoprecError as error:
        return f"error: {str(error).splitlines()[0]}"
    found = [f"{finding.cause} in {finding.module or '-'}" for finding in result.findings[:1]]
    return ", ".join([result.status, *found])


def verdicts(device, target):
    rows = []
    for folder in (CASES, ROOT / "suites" / "faults"):
        for name, expected in yaml.safe_load((folder / "expected.yaml").read_text()).items():
            case, precision = folder / name, expected["precision"]
            emulated = verdict(case, precision, target=target)
            real = verdict(case, precision, device=device)
            rows.append([name, precision, emulated, real, "yes" if emulated == real else "NO"])
    return tabulate(rows, ["case", "mode", "emulated", "real", "same"], "github")


def costs(model, **where):
    with tempfile.TemporaryDirectory() as out:
        result = autoprec.tune(model, out=out, steps=12, progress=False, **where)
    return {row.precision: row.performance for row in result.candidates if row.performance}


def estimates(device, target):
    rows = []
    for model in (
        ROOT / "suites" / "demo.py",
        CASES / "patch_transformer.py",
        CASES / "digits_cnn.py",
    ):
        estimated, measured = costs(model, target=target), costs(model, device=device)
        for mode in (mode for mode in estimated if mode in measured):
            guess, real = estimated[mode], measured[mode]
            rows.append(
                [model.name, mode, guess.step_ms, real.step_ms, guess.speedup, real.speedup]
            )
    headers = ["model", "mode", "estimated ms", "measured ms", "estimated gain", "measured gain"]
    return tabulate(rows, headers, "github", floatfmt=".2f")


def scripts(device, target):
    """Each example is tuned on the card, checked, and trained to its end with and without it."""
    rows = []
    for script in SCRIPTS:
        with tempfile.TemporaryDirectory() as folder:
            command = [sys.executable, shutil.copy(script, folder)]
            where = {"device": device, "progress": False}
            result = autoprec.tune(command, out=Path(folder, "out"), **where)
            rows.append(row := [script.name, result.status, result.speedup])
            if result.recipe:
                row += [result.recipe.label(autoprec.Recipe())]
                row += [autoprec.check(result.baseline, **where).status]
                under_run = [sys.executable, "-m", "autoprec", "run", Path(folder, "out"), "--"]
                row += [last_line(command, folder), last_line([*under_run, *command], folder)]
    headers = ["script", "tune", "measured gain", "recipe", "check", "by itself", "under run"]
    return tabulate(rows, headers, "github", floatfmt=".2f")


def last_line(words, folder):
    done = subprocess.run(words, cwd=folder, capture_output=True, text=True)
    return (done.stderr if done.returncode else done.stdout).strip().rpartition("\n")[2]


def overhead(device, target):
    words = [sys.executable, ROOT / "benchmarks" / "run_overhead.py", "--pairs", "1"]
    return subprocess.run(words, capture_output=True, text=True, check=True).stdout


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target")
    parser.add_argument("--out", type=Path, default="gpu-results.md")
    arguments, hardware = parser.parse_args(), autoprec.probe()
    if hardware.kind != "cuda":
        sys.exit(" ".join([f"This needs a CUDA GPU, not the {hardware.name}.", *hardware.warnings]))
    if not (target := arguments.target or getattr(match_gpu(hardware.name), "id", None)):
        sys.exit(f"The {hardware.name} is not in the catalogue; name the nearest with --target.")

    with arguments.out.open("w", encoding="utf-8") as file:

        def write(text):  # as it comes, since a notebook may be cut off
            for stream in (sys.stdout, file):
                print(text, end="\n\n", file=stream, flush=True)

        write(f"# {hardware.name} against --target {target}")
        write(
            f"autoprec {autoprec.__version__}, torch {torch.__version__}, "
            f"CUDA {torch.version.cuda}, Python {platform.python_version()}"
        )
        words = [sys.executable, "-m", "pytest", "-m", "gpu", "-q", "--tb=short"]
        tests = subprocess.run(words, cwd=ROOT, capture_output=True, text=True)
        write(f"## Tests\n\n{textwrap.indent(tests.stdout + tests.stderr, '    ')}")
        for title, table in (
            ("Steps", estimates),
            ("Scripts", scripts),
            ("A step under run", overhead),
            ("Verdicts", verdicts),
        ):
            try:
                write(f"## {title}\n\n{table(hardware.device, target)}")
            except Exception:  # that is a result too
                write(f"## {title}\n\n{textwrap.indent(traceback.format_exc(), '    ')}")
    return tests.returncode


if __name__ == "__main__":
    sys.exit(main())
