"""For a machine with a CUDA GPU: run the `gpu` tests, then hold the emulation against the card.

    python benchmarks/gpu.py [--target NAME]

The tests compare dtypes. The tables compare verdicts on the suite, and estimated with measured
speed-ups. `--target` names the catalogue's nearest card if this one is not in it.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import yaml
from tabulate import tabulate

import autoprec
from autoprec.hardware.catalogue import match_gpu

ROOT = Path(__file__).parents[1]
CASES = ROOT / "suites" / "cases"


def verdict(case, precision, **where):
    result = autoprec.diagnose(case, precision=precision, progress=False, **where)
    found = [f"{finding.cause} in {finding.module or '-'}" for finding in result.findings[:1]]
    return ", ".join([result.status, *found])


def verdicts(device, target):
    for name, expected in yaml.safe_load((CASES / "expected.yaml").read_text()).items():
        case, precision = CASES / name, expected["precision"]
        emulated, real = (
            verdict(case, precision, target=target),
            verdict(case, precision, device=device),
        )
        yield [name, precision, emulated, real, "yes" if emulated == real else "NO"]


def speedups(model, **where):
    with tempfile.TemporaryDirectory() as out:
        result = autoprec.tune(model, out=out, steps=12, progress=False, **where)
    return {row.precision: row.performance.speedup for row in result.candidates if row.performance}


def estimates(device, target):
    for model in (
        ROOT / "suites" / "demo.py",
        CASES / "patch_transformer.py",
        CASES / "digits_cnn.py",
    ):
        estimated, measured = speedups(model, target=target), speedups(model, device=device)
        for mode in (mode for mode in estimated if mode in measured):
            yield [model.name, mode, estimated[mode], measured[mode]]


def compare(device, target):
    headers = ["case", "mode", "emulated", "real", "same"]
    print(tabulate(verdicts(device, target), headers, "github"), end="\n\n", flush=True)
    headers = ["model", "mode", "estimated speed-up", "measured speed-up"]
    print(tabulate(estimates(device, target), headers, "github", floatfmt=".2f"))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target")
    target, hardware = parser.parse_args().target, autoprec.probe()
    if hardware.kind != "cuda":
        sys.exit(f"This needs a CUDA GPU; the best device here is the {hardware.name}.")
    tests = subprocess.run([sys.executable, "-m", "pytest", "-m", "gpu"], cwd=ROOT)
    if not (target := target or getattr(match_gpu(hardware.name), "id", None)):
        sys.exit(f"The {hardware.name} is not in the catalogue; name the nearest with --target.")
    print(f"\n{hardware.name} against --target {target}\n")
    compare(hardware.device, target)
    return tests.returncode


if __name__ == "__main__":
    sys.exit(main())
