import subprocess
import textwrap

import pytest

import autoprec

# A healthy classifier and its loop. A test replaces any of the parts.
START = """\
import copy, sys
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
centres = torch.randn(4, 16)


def batch():
    y = torch.randint(4, (32,))
    return 0.6 * centres[y] + torch.randn(32, 16), y


def network(inputs=16, outputs=4):
    return nn.Sequential(nn.Linear(inputs, 32), nn.LayerNorm(32), nn.GELU(), nn.Linear(32, outputs))
"""
SET_UP = """
model = network()
optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)
"""
LOOP = """
for step in range(1000):
    x, y = batch()
    optimizer.zero_grad()
    F.cross_entropy(model(x), y).backward()
    optimizer.step()
"""


@pytest.fixture
def script(project, python):
    """Writes train.py, and returns its command."""

    def write(loop=LOOP, set_up=SET_UP, name="train.py"):
        parts = (START, textwrap.dedent(set_up), textwrap.dedent(loop))
        (project / name).write_text("\n".join(parts), encoding="utf-8")
        return [python, name]

    return write


@pytest.fixture
def tune():
    def tune(command, precision="fp16-mixed", **options):
        target = "t4" if precision.startswith("fp16") else "a100"
        options = {"target": target, "steps": 30, "progress": False} | options
        return autoprec.tune(command, precision=precision, **options)

    return tune


@pytest.fixture
def alone():
    """What a command prints without autoprec."""
    return lambda command: (
        subprocess.run(command, capture_output=True, text=True, check=True).stdout
    )


@pytest.fixture
def line_of(project):
    def find(text, name="train.py"):
        lines = (project / name).read_text().splitlines()
        return f"{name}:{next(n for n, line in enumerate(lines, 1) if text in line)}"

    return find


@pytest.fixture
def untuned(command):
    """`autoprec run` with no baseline."""

    def run(target, words, *flags, status=0):
        done = command("run", "--target", target, *flags, "--", *words)
        assert done.returncode == status, done.stderr
        return done

    return run
