import gc
import sys
from unittest.mock import patch

import pytest
import torch

import autoprec
from autoprec.frontends.model_file.file_context import ModelFileContext
from autoprec.frontends.model_file.loading import import_workload
from autoprec.frontends.model_file.resolved import ResolvedWorkload
from autoprec.jobs.options import Method
from autoprec.torch_compat.tf32_switches import allow_tf32
from autoprec.trials.basic_tasks import Inspect
from autoprec.trials.plan import Plan
from autoprec.trials.setup import Setup


@pytest.fixture
def like_a_worker(project, monkeypatch):
    """Undoes what importing a model file and running a trial do to their process."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "argv", list(sys.argv))
    matmul, convolution = torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32
    gc.freeze()  # as a worker does, or each collection walks all of torch
    yield
    gc.unfreeze()
    allow_tf32(matmul=matmul, convolution=convolution)
    for name, module in list(sys.modules.items()):
        if str(getattr(module, "__dict__", {}).get("__file__")).startswith(str(project)):
            del sys.modules[name]


@pytest.fixture
def job(model_file, like_a_worker):
    """The job of the small model with more code after it, in this process."""

    def make(extra="", **method):
        return ResolvedWorkload(
            import_workload(model_file(extra)), Method(**method), torch.device("cpu")
        )

    return make


class Trials:
    """What a worker does with a model file, in this process."""

    def __init__(self, path, method):
        self.context = ModelFileContext(Setup(model_path=str(path), method=method, device="cpu"))

    @property
    def notes(self):
        return "\n".join(Inspect().execute(self.context).notes)

    def run(self, precision="fp32", seed=0):
        recipe = autoprec.Recipe(precision=precision)
        plan = Plan(recipe=recipe, seed=seed, steps=self.context.method.steps)
        build = self.context.build

        def keeping_the_model(*args, **kwargs):
            self.model = (built := build(*args, **kwargs)).precision.model
            return built

        with patch.object(self.context, "build", keeping_the_model):
            return self.context.train(plan)


@pytest.fixture
def trials(model_file, like_a_worker):
    made = []

    def make(extra="", steps=12, **method):
        made.append(Trials(model_file(extra), Method(steps=steps, **method)))
        assert made[-1].context.workload  # imported now, before the file is written again
        return made[-1]

    yield make
    for one in reversed(made):
        one.context.lifetime.close()


@pytest.fixture
def tune(model_file):
    def run(extra="", **options):
        options = {"target": "t4", "precision": "fp16-mixed", "steps": 12} | options
        return autoprec.tune(model_file(extra), progress=False, **options)

    return run
