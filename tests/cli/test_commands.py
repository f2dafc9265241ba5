import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import autoprec
from autoprec.cli.commands import _FRAMEWORKS
from autoprec.cli.flags import ALL
from autoprec.jobs.options import Options
from autoprec.jobs.suite import load_suite
from autoprec.regression.finding import find_baselines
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

    shown = command("show", "--for", "Lightning")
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


@pytest.mark.slow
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
        (["show"], "there is no reports/*/baseline.yaml"),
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


BASELINE = Path(__file__).parents[1] / "formats" / "2" / "emulated.yaml"


def test_a_project_stands_for_its_baselines(command, project):
    paths = [project / "work" / "reports" / name / "baseline.yaml" for name in ("a", "b")]
    for path in paths:
        path.parent.mkdir(parents=True)
        shutil.copy(BASELINE, path)
    assert list(find_baselines([project / "work"])) == paths
    assert list(find_baselines([project / "work" / "reports"])) == paths
    assert "name one: reports/a, reports/b" in command("show", cwd="work").stderr


def test_a_huge_integer_in_a_baseline_is_refused_at_its_line(project):
    lines = BASELINE.read_text().splitlines()
    integers = [n for n, line in enumerate(lines) if re.fullmatch(r" +\w+: \d+", line)]
    assert len(integers) > 10
    for number in integers:
        edited = [*lines[:number], re.sub(r"\d+$", "9" * 400, lines[number]), *lines[number + 1 :]]
        (project / "baseline.yaml").write_text("\n".join(edited))
        with pytest.raises(autoprec.AutoprecError, match=f"baseline.yaml:{number + 1}: "):
            autoprec.load_recipe("baseline.yaml")


@pytest.mark.slow
def test_a_user_s_text_is_no_workflow_command_and_need_not_be_utf_8(command, model_file):
    model = model_file(
        """
        def compute_loss(model, batch):
            if torch.is_autocast_enabled("cpu"):
                raise ValueError("caf\\udce9.csv ##[error] " + "::error::boom " * 30)
            return F.cross_entropy(model(batch[0]), batch[1])
        """,
        name=os.fsdecode(b"caf\xe9/model.py"),
    )
    options = ("--target", "t4", "--precision", "fp16", "--steps", 6)
    done = command("tune", model, *options)
    assert (done.returncode, "caf\\udce9.csv" in done.stdout) == (1, True)
    assert not re.search(r"^\s*::|##\[", done.stdout + done.stderr, re.MULTILINE)
    assert command("diagnose", model, *options, "--json").json["status"] == "faulty"


def test_a_long_suite_is_read_in_one_pass(project, monkeypatch):
    from autoprec.jobs import suite

    calls, place = [], suite._place
    monkeypatch.setattr(suite, "_place", lambda job: calls.append(job) or place(job))
    jobs = "".join(f"- model: m{number}.py\n" for number in range(500))
    (project / "suite.yaml").write_text(f"jobs:\n{jobs}")
    assert len(load_suite(project / "suite.yaml", {})) == 500
    assert len(calls) <= 1000
