"""Files as format 3 wrote them. They are never edited, and must always open whole."""

import shutil
from pathlib import Path

import optuna
import torch
import yaml
from optuna.storages.journal import JournalFileBackend

import autoprec
from autoprec.jobs.baseline import load_baseline
from tests.formats import train
from tests.formats.test_format_1 import contains

FILES = Path(__file__).with_name("3")


def test_every_value_of_a_baseline_is_read():
    path = FILES / "script.yaml"
    assert contains(load_baseline(path).to_dict(), yaml.safe_load(path.read_text()))


def test_a_script_s_baseline_passes_check(project, python, monkeypatch):
    monkeypatch.setenv("PATH", str(Path(python).parent), prepend=":")
    shutil.copy(train.__file__, project)
    baseline = shutil.copytree(FILES, project / "3") / "script.yaml"
    assert autoprec.check(baseline, strict=True, progress=False).status == "passed"


def test_a_run_starts_from_saved_repairs(project, python, command):
    (project / "autoprec-faults").mkdir()
    shutil.copy(FILES / "train-fp16-mixed.yaml", project / "autoprec-faults")
    shutil.copy(train.__file__, project)
    said = command("run", "--target", "t4", "--", python, "train.py").stderr
    assert "fp16-mixed + 1 fp32 module" in said
    assert "0 repairs" in said


def test_a_script_s_saved_step_replays(project, python):
    """It was saved by a run with a NaN put in its third batch."""
    shutil.copy(train.__file__, project)
    result = autoprec.diagnose(
        [python, "train.py"], replay=FILES / "step-3.pt", target="t4", progress=False
    )
    assert (result.findings[0].cause, result.findings[0].step) == ("bad-data", 3)


def test_a_state_dict_loads_with_its_repairs():
    model = train.build_model()
    precision = autoprec.apply("fp16-master", model, torch.optim.SGD(model.parameters()))
    precision.load_state_dict(torch.load(FILES / "state_dict.pt", weights_only=True))
    assert (precision.loss_scale, precision.recipe.keep_fp32) == (256, ("0",))
    assert (precision.updater.updates, precision.guard.step) == (3, 4)


def test_a_study(tmp_path):
    journal = JournalFileBackend(shutil.copy(FILES / "study.log", str(tmp_path)))
    study = optuna.load_study(study_name=None, storage=optuna.storages.JournalStorage(journal))
    recipe = autoprec.Recipe(**study.best_trial.user_attrs["recipe"])
    assert recipe == autoprec.load_recipe(FILES / "script.yaml")
