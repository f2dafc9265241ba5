"""Does `check` catch planted regressions, let harmless edits through, and never cry wolf?

    python benchmarks/regressions.py [--repeats 100] [--refactors 50]

Every edited model is checked in a moved copy of its project. Exits 1 on any miss.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

import yaml
from edits import HARMLESS, REGRESSIONS, reseeded
from tabulate import tabulate

import autoprec

SUITES = Path(__file__).parents[1] / "suites"
SCRATCH = tempfile.TemporaryDirectory()


@cache
def tuned(case, native, folder="cases"):
    """A project with that model and its baseline."""
    project = Path(tempfile.mkdtemp(dir=SCRATCH.name))
    model = shutil.copy(SUITES / folder / f"{case}.py", project / "model.py")
    options = {"precision": "bf16-mixed"} if native else {"target": "t4", "precision": "fp16-mixed"}
    autoprec.tune(model, out=project / "reports", progress=False, **options)
    return project


def checked(project):
    result = autoprec.check(project / "reports", progress=False)
    return result, [check.name for check in result.checks if check.status == "failed"]


def try_edit(edit):
    moved = Path(tempfile.mkdtemp(dir=SCRATCH.name), "checkout")
    shutil.copytree(tuned(edit.case, edit.native), moved)
    (moved / "model.py").write_text(edit.apply((moved / "model.py").read_text()))
    result, failed = checked(moved)
    right = edit.row in failed if edit.row else result.status == "passed"
    return [edit.about, edit.case, edit.row or "", ", ".join(failed) or result.status, right]


def false_alarms(repeats):
    """Half of the checks gate a measured speed-up, which is the figure that load can disturb."""
    projects = [tuned("patch_transformer", True), tuned("sensor_events", False)]
    projects += [tuned("digits_cnn", True), tuned("next_token", False)]
    load = subprocess.Popen([sys.executable, "-c", "while True: pass"])
    try:
        results = [checked(projects[index % len(projects)]) for index in range(repeats)]
    finally:
        load.kill()
        load.wait()
    return [failed for result, failed in results if result.status != "passed"]


def refactor_alarms(count):
    """Edits that change nothing but the random draws, on the models where those matter most."""
    known = yaml.safe_load((SUITES / "verdict" / "expected.yaml").read_text())
    chaotic = [name.removesuffix(".py") for name in known if known[name]["kind"] == "chaotic"]
    for number in range(count):
        case = chaotic[number % len(chaotic)]
        moved = Path(tempfile.mkdtemp(dir=SCRATCH.name), "checkout")
        shutil.copytree(tuned(case, False, "verdict"), moved)
        source = (moved / "model.py").read_text()
        (moved / "model.py").write_text(reseeded(source, number // len(chaotic)))
        result, failed = checked(moved)
        if result.status != "passed":
            yield case, number, failed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=100)
    parser.add_argument("--refactors", type=int, default=50)
    arguments = parser.parse_args()
    repeats, refactors = arguments.repeats, arguments.refactors
    rows = [try_edit(edit) for edit in (*REGRESSIONS, *HARMLESS)]
    print(tabulate(rows, ["edit", "model", "must fail", "failed", "right"], "github"), flush=True)
    noise = list(refactor_alarms(refactors))
    print(f"\nRe-seeding refactors: {len(noise)} false alarms in {refactors}", *noise, flush=True)
    alarms = false_alarms(repeats)
    print(f"\nUnchanged code, one core busy: {len(alarms)} false alarms in {repeats}", *alarms)
    return 0 if all(row[-1] for row in rows) and not alarms and not noise else 1


if __name__ == "__main__":
    sys.exit(main())
