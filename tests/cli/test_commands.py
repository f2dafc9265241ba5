import subprocess
import sys

import pytest

from autoprec.cli.commands import _FRAMEWORKS
from autoprec.cli.flags import ALL
from autoprec.core.options import Options
from autoprec.reporting.snippets import FRAMEWORKS


def test_from_an_empty_folder_to_a_guarded_baseline(command, project):
    assert command("init").returncode == 0
    tuned = command("tune", "model.py", "--steps", 18)
    assert tuned.returncode == 0
    assert "recommended" in tuned.stdout
    assert "left)" in tuned.stderr
    assert max(map(len, tuned.stdout.splitlines())) <= 100

    checked = command("check", "--json", "--junit", "junit.xml", "--markdown", "summary.md")
    assert (checked.returncode, checked.json["status"]) == (0, "passed")
    assert {"baseline", "name", "status", "saved", "now", "limit"} <= checked.json["checks"][
        0
    ].keys()
    assert "<testcase" in (project / "junit.xml").read_text()
    assert "finite" in (project / "summary.md").read_text()

    [baseline] = project.glob("reports/*/baseline.yaml")
    shown = command("show", baseline, "--for", "Lightning")
    assert "recommended" in shown.stdout
    assert "Trainer(" in shown.stdout
    assert shown.stdout.startswith("model.py on the ")


def test_a_refusal_is_strict_json_and_exits_1(command, cases):
    done = command("tune", cases / "tumour_mlp.py", "--target", "t4", "--json")
    assert (done.returncode, done.json["status"], done.json["recipe"]) == (1, "none", None)
    assert {
        "baseline",
        "speedup",
        "speed_source",
        "numerics",
        "training_steps",
        "candidates",
    } <= done.json.keys()
    assert {"cause", "phase", "step", "module", "op", "source", "message"} <= done.json["findings"][
        0
    ].keys()


def test_diagnose_prints_the_place_and_the_fix(command, cases):
    done = command("diagnose", cases / "ticket_router.py", "--target", "t4", "--precision", "fp16")
    assert done.returncode == 1
    assert "ticket_router.py:17" in done.stdout
    assert "keep_fp32:\n  - attention" in done.stdout


def test_probe_a_target(command):
    answer = command("probe", "--target", "T4", "--json").json
    assert (answer["name"], answer["compute_capability"], answer["tensor_cores"]) == (
        "Tesla T4",
        "7.5",
        True,
    )
    assert answer["precisions"]["fp16-mixed"] == "accelerated"
    assert answer["precisions"]["tf32"] == "unavailable"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["tune", "absent.py"], "absent.py does not exist"),
        (["tune", "model.py", "--objective", "style"], "objective should be 'speed' or 'memory'"),
        (["tune", "model.py", "--target", "t5"], "nearest are t4"),
        (["tune", "model.py", "--stpes", "9"], "--steps"),
        (["check"], "no reports"),
        (["show", "model.py"], "model.py is a model file"),
        (["show", "absent.yaml"], "cannot read absent.yaml"),
        (["init"], "already exists"),
    ],
)
def test_bad_usage_exits_2_with_the_cause(command, model_file, arguments, message):
    model_file()
    done = command(*arguments, "--json")
    assert (done.returncode, done.json["status"]) == (2, "error")
    assert message in done.stderr
    assert "Traceback" not in done.stderr


def test_help_imports_nothing_heavy():
    words = [sys.executable, "-X", "importtime", "-m", "autoprec", "--help"]
    imports = subprocess.run(words, capture_output=True, text=True, check=True).stderr
    modules = {line.rpartition("|")[2].strip() for line in imports.splitlines()}
    assert "click" in modules
    assert not modules & {"torch", "optuna", "pydantic", "numpy"}


def test_the_flags_are_the_options():
    assert {name.replace("-", "_") for name in ALL} == Options.model_fields.keys()
    assert _FRAMEWORKS == FRAMEWORKS
