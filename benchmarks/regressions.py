"""Does `check` catch planted regressions, let harmless edits through, and never cry wolf?

    python benchmarks/regressions.py [--repeats 8] [--refactors 16]

Each model is tuned as a script, then edited and checked in a moved copy of its project.
Exits 1 on any miss.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from functools import cache
from pathlib import Path

import yaml
from as_script import metric_of, warm_python, write_script
from edits import HARMLESS, REGRESSIONS, reseeded
from tabulate import tabulate

import autoprec

SUITES = Path(__file__).parents[1] / "suites"
SCRATCH = tempfile.TemporaryDirectory()
LIFETIME = ExitStack()
PYTHON = LIFETIME.enter_context(warm_python())


@cache
def tuned(case, native, folder="cases"):
    """A project with that model as a script, and its baseline."""
    project = Path(tempfile.mkdtemp(dir=SCRATCH.name))
    source = Path(shutil.copy(SUITES / folder / f"{case}.py", project / "model.py")).read_text()
    write_script(source, project)
    options = {"precision": "bf16-mixed"} if native else {"target": "t4", "precision": "fp16-mixed"}
    job = {"command": [PYTHON, "train.py"], "out": "reports", **options, **metric_of(source)}
    (project / "suite.yaml").write_text(yaml.safe_dump({"jobs": [job]}))
    autoprec.tune(project / "suite.yaml", progress=False)
    return project


def checked(project):
    result = autoprec.check(project / "reports", progress=False)
    return result, [check.name for check in result.checks if check.status == "failed"]


def try_edit(edit):
    moved = Path(tempfile.mkdtemp(dir=SCRATCH.name), "checkout")
    shutil.copytree(tuned(edit.case, edit.native), moved)
    write_script(edit.apply((moved / "model.py").read_text()), moved)
    result, failed = checked(moved)
    right = result.status == ("failed" if edit.row else "passed")
    return [edit.about, edit.case, bool(edit.row), ", ".join(failed) or result.status, right]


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
        write_script(reseeded(source, number // len(chaotic)), moved)
        result, failed = checked(moved)
        if result.status != "passed":
            yield case, number, failed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=8)
    parser.add_argument("--refactors", type=int, default=16)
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
    with LIFETIME:
        sys.exit(main())
