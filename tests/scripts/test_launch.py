"""Ways to start a script other than `python train.py`."""

import json
import sys

import pytest

import autoprec
from autoprec.jobs.script import Script

SAYS_ITS_DTYPE = """
model[3].register_forward_hook(lambda _, __, output: print(output.dtype))
for step in range(STEPS):
    x, y = batch()
    optimizer.zero_grad()
    F.cross_entropy(model(x), y).backward()
    optimizer.step()
"""
FP16 = {"precision": "fp16-mixed"}


@pytest.mark.parametrize(
    ("words", "name"),
    [
        ("env WIDTH=3 python train.py", "train"),
        ("bash scripts/start.sh --fast", "start"),
        ("srun -n 1 python -m lab.fit", "fit"),
        ("sh -c 'cd lab && python fit.py --lr 1'", "fit"),
        ("lab/first.ipynb", "first"),
        ("yolo train", "yolo"),
    ],
)
def test_a_baseline_is_named_after_what_trains(words, name):
    assert Script(command=words).name == name


def test_a_shell_script_is_tuned_and_changes_no_file(script, tune, project):
    python, _ = script(SAYS_ITS_DTYPE.replace("STEPS", "100"))
    (project / "ask.py").write_text("import torch; print(int(torch.tensor(8)))")
    (project / "start.sh").write_text(f"set -e\n{python} ask.py > width.txt\n{python} train.py\n")
    result = tune(["sh", "start.sh"], steps=12)
    assert (result.status, result.baseline) == ("recommended", "reports/start-t4/baseline.yaml")
    assert not (project / "width.txt").exists()


def test_a_shell_script_may_set_pythonpath_anew(script, run, project):
    script(SAYS_ITS_DTYPE.replace("STEPS", "1"))
    (project / "start.sh").write_text(f"export PYTHONPATH=.\n{sys.executable} train.py\n")
    assert run(FP16, ["sh", "start.sh"]).stdout == "torch.float16\n"


def notebook(project, *sources):
    cells = [{"cell_type": "markdown", "source": ["# Not code"]}]
    cells += [{"cell_type": "code", "source": source.splitlines(True)} for source in sources]
    (project / "lab").mkdir()
    (project / "lab" / "first.ipynb").write_text(json.dumps({"nbformat": 4, "cells": cells}))
    return "lab/first.ipynb"


def test_a_notebook_runs_in_its_own_folder_with_its_magics(script, run, project):
    script(loop="")
    cells = (project / "train.py").read_text(), "%%time\n" + SAYS_ITS_DTYPE.replace("STEPS", "1")
    path = notebook(project, "!echo made > here.txt", *cells, "1 / 0")
    ended = run(FP16, [path], status=1)
    assert ended.stdout.startswith("torch.float16\n")
    assert 'first.ipynb cell 4", line 1' in ended.stderr
    assert (project / "lab" / "here.txt").read_text() == "made\n"


def test_a_notebook_with_a_target_needs_no_baseline(script, command, project):
    script(SAYS_ITS_DTYPE.replace("STEPS", "1"))
    path = notebook(project, (project / "train.py").read_text())
    assert command("run", "--target", "t4", path).stdout == "torch.float16\n"


@pytest.mark.slow
def test_a_notebook_is_tuned_and_checked(script, tune, project):
    script()
    result = tune(notebook(project, (project / "train.py").read_text()), steps=12)
    assert (result.status, result.baseline) == ("recommended", "reports/first-t4/baseline.yaml")
    assert autoprec.check("lab/first.ipynb", strict=True, progress=False).status == "passed"


@pytest.mark.parametrize(
    ("content", "cause"),
    [(b"print(1)", "Invalid JSON"), (b'{"worksheets": []}', "Field required"), (b"\xff", "UTF-8")],
)
def test_what_is_no_notebook_is_refused(project, content, cause):
    (project / "a.ipynb").write_bytes(content)
    with pytest.raises(autoprec.AutoprecError, match=f"a.ipynb is not a Jupyter.*{cause}"):
        autoprec.tune("a.ipynb", target="t4", progress=False)


def test_fastai_s_optimizer_skips_overflows_and_keeps_its_own_settings(script, run):
    pytest.importorskip("fastai")
    loop = """
    from fastai.optimizer import Adam
    optimizer = Adam(model.parameters(), lr=5e-3)
    for step in range(3):
        x, y = batch()
        (F.cross_entropy(model(x), y) * (1e9 if step == 1 else 1)).backward()
        optimizer.step()
        optimizer.zero_grad()
    weight = model[0].weight
    print(optimizer.state[weight]["step"], optimizer.hypers[0]["lr"], bool(weight.isfinite().all()))
    """
    recipe = FP16 | {"loss_scale": {"init": 256}, "lr_scale": 0.5}
    assert run(recipe, script(loop, "model = network()")).stdout == "2 0.005 True\n"
