"""Files as format 1 wrote them. They are never edited, and must always open whole."""

import shutil
from pathlib import Path

import optuna
import pytest
import yaml
from optuna.storages.journal import JournalFileBackend

import autoprec
from autoprec.jobs.baseline import load_baseline
from autoprec.jobs.suite import load_suite

FILES = Path(__file__).with_name("1")


def contains(whole, part):
    if isinstance(part, dict):
        return all(key in whole and contains(whole[key], value) for key, value in part.items())
    if isinstance(part, list):
        return len(whole) == len(part) and all(map(contains, whole, part))
    return whole == part


@pytest.mark.parametrize("name", ["emulated.yaml", "measured.yaml"])
def test_every_value_of_a_baseline_is_read(name):
    baseline = load_baseline(FILES / name)
    assert contains(baseline.to_dict(), yaml.safe_load((FILES / name).read_text()))
    assert baseline.source(FILES / name).is_file()


def test_its_recipe():
    recipe = autoprec.load_recipe(FILES / "emulated.yaml")
    assert recipe == autoprec.Recipe(precision="fp16-mixed", keep_fp32=["calibrate.0"])


def test_a_suite():
    demo, text = load_suite(FILES / "suite.yaml", {})
    assert (demo.name, demo.options.target, demo.options.steps) == ("demo", "t4", 100)
    assert (text.name, text.options.tolerance, text.options.pin) == ("text", 0.02, ("lr_scale",))


def test_a_study(tmp_path):
    journal = JournalFileBackend(shutil.copy(FILES / "study.log", str(tmp_path)))
    study = optuna.load_study(study_name=None, storage=optuna.storages.JournalStorage(journal))
    assert study.trials[-1].params == {"precision": "fp16-mixed", "fp32 calibrate.0": True}
