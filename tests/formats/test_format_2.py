"""Files as format 2 wrote them. They are never edited, and must always open whole."""

import shutil
from pathlib import Path

import pytest
import torch
import yaml

import autoprec
from autoprec.jobs.baseline import load_baseline
from tests.formats import train
from tests.formats.test_format_1 import contains

FILES = Path(__file__).with_name("2")


@pytest.mark.parametrize("name", ["emulated.yaml", "script.yaml"])
def test_every_value_of_a_baseline_is_read(name):
    baseline = load_baseline(FILES / name)
    assert contains(baseline.to_dict(), yaml.safe_load((FILES / name).read_text()))
    assert baseline.evidence.gradient_error > 0


def test_a_script_s_baseline_passes_check(project, python, monkeypatch):
    monkeypatch.setenv("PATH", str(Path(python).parent), prepend=":")
    shutil.copy(train.__file__, project)
    baseline = shutil.copytree(FILES, project / "2") / "script.yaml"
    result = autoprec.check(baseline, strict=True, progress=False)
    assert result.status == "passed"
    assert {"gradients", "headroom", "fp32-modules"} <= {row.name for row in result.checks}


def test_a_saved_step_replays():
    result = autoprec.diagnose(
        train.__file__, replay=FILES / "step-1.pt", target="t4", progress=False
    )
    assert (result.findings[0].cause, result.findings[0].module) == ("overflow", "0.0")


def test_a_state_dict_loads():
    model, saved = train.build_model(), torch.load(FILES / "state_dict.pt", weights_only=True)
    recipe = {"precision": "fp16-master", "keep_fp32": ["0"]}
    precision = autoprec.apply(recipe, model, torch.optim.SGD(model.parameters()), guard=True)
    precision.load_state_dict(saved)
    assert precision.loss_scale == 256
    assert (precision.updater.updates, precision.guard.step) == (3, 4)
    torch.testing.assert_close(
        list(model[2].parameters()), saved["updater"]["masters"], rtol=0, atol=0
    )
