"""Commands that cannot be tuned."""

import re
import sys

import pytest

import autoprec
from autoprec import AutoprecError


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["no-such-program", "x"], "'no-such-program' was not found"),
        (["train.py", "--lr", "1"], "start it as `python train.py --lr 1`"),
        (["SEED=1", "python", "train.py"], "put `env` before the variables"),
        (["train.sh"], "start it as `bash train.sh`"),
        (["train.ipynb"], "the notebook train.ipynb cannot be read"),
        ([sys.executable, "-uI", "train.py"], "would keep autoprec out"),
        ([], "a list of words"),
    ],
)
def test_a_command_that_cannot_be_entered_is_not_started(project, words, cause):
    with pytest.raises(AutoprecError, match=re.escape(cause)):
        autoprec.tune(words, target="t4", progress=False)


def test_options_that_the_script_has_for_itself_are_refused(script):
    with pytest.raises(AutoprecError, match="--clip-norm is for model files"):
        autoprec.tune(script(), clip_norm=1.0)


BY_HAND = """
while True:
    x, y = batch()
    model.zero_grad()
    F.cross_entropy(model(x), y).backward()
    for weight in model.parameters():
        weight.data -= 0.1 * weight.grad
"""
LATE_FAILURE = """
for step in range(9):
    x, y = batch()
    F.cross_entropy(model(x), y).backward()
    optimizer.step()
    print("step", step)
open("missing.txt")
"""
FSDP = "torch.distributed.fsdp.FullyShardedDataParallel(model)"


@pytest.mark.parametrize(
    ("loop", "cause"),
    [
        ("print('no data'); sys.exit(3)", r"fails by itself, with status 3\n.*\n  \| no data"),
        ("model(batch()[0])", "ended without training"),
        (BY_HAND, "updates its weights with no optimizer"),
        ("model(batch()[0]).sum().backward()", "no optimizer's step.. followed 1 call of"),
        (LATE_FAILURE, r"(?s)train.py:\d+: the script raised FileNotFoundError.*\| step 8"),
        (f"import torch.distributed.fsdp\n{FSDP}", "FSDP1 is not supported"),
        ("torch.vmap(model)(batch()[0])", r"train.py:\d+: a model is called inside a torch.func"),
    ],
    ids=["fails", "never trains", "no optimizer", "no step", "fails later", "FSDP", "vmap"],
)
def test_a_script_that_cannot_be_judged_says_why(script, tune, loop, cause):
    with pytest.raises(AutoprecError, match=cause):
        tune(script(loop))


@pytest.mark.parametrize(
    "code",
    [
        "",
        "def build_model(): ...",
        "exec('lr = 1')\nloss.backward()",
        "from helpers import *\ndef main(): loss.backward()\nmain()",
    ],
)
def test_a_script_given_as_a_model_file_is_not_run(project, code):
    (project / "my train.py").write_text(f"open('ckpt.pt', 'w')\n{code}")
    with pytest.raises(AutoprecError, match=re.escape("autoprec tune -- python 'my train.py'")):
        autoprec.tune("my train.py", progress=False)
    assert [path.name for path in project.iterdir()] == ["my train.py"]


def test_the_commands_own_flags_are_not_autoprecs(command):
    done = command("tune", "--", "no-such-program", "--json")
    assert (done.returncode, done.stdout) == (2, "")
    assert "go after `--`" in command("tune", "train.py", "--lr", "1").stderr
