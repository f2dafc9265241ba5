import json
import subprocess
import sys
import textwrap
from collections import Counter
from pathlib import Path

import pytest
import torch
import yaml

from autoprec.healing.recording import _open
from autoprec.torch_compat.compiler import compiling_afresh

CASES = Path(__file__).parents[1] / "suites" / "cases"

# A healthy classifier that trains in milliseconds. Tests redefine the functions that they vary.
SMALL_MODEL = """\
import torch
import torch.nn.functional as F
from torch import nn


def batches(count, seed):
    centres = torch.randn(4, 16, generator=torch.Generator().manual_seed(0))
    generator = torch.Generator().manual_seed(seed)
    y = torch.randint(4, (count * 32,), generator=generator)
    x = 0.6 * centres[y] + torch.randn(len(y), 16, generator=generator)
    return list(zip(x.split(32), y.split(32)))


def build_model():
    return nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 4))


def train_data():
    return batches(30, seed=1)


def val_data():
    return batches(3, seed=2)


def compute_loss(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def build_optimizer(model):
    return torch.optim.Adam(model.parameters(), lr=5e-3)
"""


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    cases_so_far = Counter()
    for item in items:
        if marker := item.get_closest_marker("slow_after"):
            cases_so_far[item.function] += 1
            if cases_so_far[item.function] > marker.args[0]:
                item.add_marker(pytest.mark.slow)
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))


@pytest.fixture(scope="session", autouse=True)
def _one_thread():
    torch.set_num_threads(1)


@pytest.fixture(scope="session")
def python(tmp_path_factory):
    """A Python that has imported torch already, so that a trial starts in a tenth of the time."""
    if sys.platform != "linux":
        yield sys.executable
        return
    folder = tmp_path_factory.mktemp("warm")
    words = [sys.executable, str(Path(__file__).with_name("warm_python.py")), str(folder)]
    with subprocess.Popen(
        words, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as server:
        yield server.stdout.readline().strip()


@pytest.fixture(autouse=True)
def _no_open_tape():
    """A test may end between a forward pass and its `backward`."""
    yield
    for recording in list(_open):
        recording.close()


@pytest.fixture
def cases():
    return CASES


@pytest.fixture
def project(tmp_path, monkeypatch):
    """An empty working folder."""
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def model_file(project):
    """Writes the small model, with more code after it, and returns its path."""

    def write(extra="", name="model.py"):
        path = project / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{SMALL_MODEL}\n\n{textwrap.dedent(extra)}", encoding="utf-8")
        return path

    return write


@pytest.fixture
def graphs(monkeypatch):
    """Dynamo is real. Inductor is left out, since its C++ takes half a minute."""
    found = []

    def backend(self, graph, inputs, **options):
        found.append(graph)
        return graph

    monkeypatch.setattr(torch._TorchCompileInductorWrapper, "__call__", backend)
    with compiling_afresh():
        yield found


class Finished(subprocess.CompletedProcess):
    @property
    def json(self):
        return json.loads(self.stdout, parse_constant=pytest.fail)


@pytest.fixture
def command(project):
    """Runs the real command. Each call imports torch anew, so prefer the Python functions."""

    def run(*arguments, **options):
        words = [sys.executable, "-m", "autoprec", *map(str, arguments)]
        done = subprocess.run(words, capture_output=True, text=True, timeout=300, **options)
        return Finished(done.args, done.returncode, done.stdout, done.stderr)

    return run


BASELINE = Path(__file__).parent / "formats" / "2" / "emulated.yaml"


@pytest.fixture
def run(project):
    """`autoprec run` under any recipe, or under the result of a `tune`."""

    def run(recipe, command, *flags, status=0, **options):
        if isinstance(recipe, dict):
            baseline = yaml.safe_load(BASELINE.read_text()) | {"recipe": recipe}
            (project / "recipe.yaml").write_text(yaml.safe_dump(baseline, sort_keys=False))
        path = "recipe.yaml" if isinstance(recipe, dict) else recipe.baseline
        words = [sys.executable, "-m", "autoprec", "run", path, *flags, "--", *command]
        done = subprocess.run(words, capture_output=True, text=True, timeout=300, **options)
        assert done.returncode == status, done.stderr
        return done

    return run
