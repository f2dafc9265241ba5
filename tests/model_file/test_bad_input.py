"""Each mistake is an AutoprecError that names the cause and the user's line."""

import os
import re
from pathlib import Path

import pytest

import autoprec
from autoprec.core.errors import AutoprecError

# The line to be named ends in `# here`.
MISTAKES = {
    "syntax": ("def build_model(:  # here", "syntax error"),
    "import": ("import no_such_package  # here", "importing model.py raised ModuleNotFoundError"),
    "exit on import": ("raise SystemExit(3)  # here", "called sys.exit(3)"),
    "syntax in eval": ("eval('1 +')  # here", "raised SyntaxError"),
    "misspelt": (
        "del build_optimizer\ndef build_optimiser(model): ...  # here",
        "found build_optimiser() but no build_optimizer()",
    ),
    "misspelt and decorated": (
        "@torch.no_grad()  # here\ndef evalute(model, batches): ...",
        "found evalute() but no evaluate()",
    ),
    "wrong arguments": ("def compute_loss(model): ...  # here", "takes 1 positional argument"),
    "inside torch": (
        "def compute_loss(model, batch):\n    return model(batch[0].T)  # here",
        "shapes cannot be multiplied",
    ),
    "inside a generator": (
        "def train_data():\n    yield from batches(5, 1)\n    raise OSError('disk')  # here",
        "train_data() raised OSError: disk",
    ),
    "inside a loader's worker": (
        "class Rows(torch.utils.data.Dataset):\n"
        "    def __len__(self): return 64\n"
        "    def __getitem__(self, index): return {}['label']  # here\n"
        "def train_data(): return torch.utils.data.DataLoader(Rows(), 8, num_workers=1)",
        "train_data() raised KeyError: 'label'",
    ),
    "inside a scheduler": (
        "def factor(step): return 1 if step < 5 else 1 + None  # here\n"
        "def build_scheduler(o): return torch.optim.lr_scheduler.LambdaLR(o, factor)",
        "the scheduler's step() raised TypeError",
    ),
    "empty list": ("def train_data(): return []  # here", "train_data() gave no batches"),
    "empty stream": ("def val_data(): yield from ()  # here", "val_data() gave no batches"),
    "used-up iterator": (
        "once = iter(batches(3, 1))\ndef train_data(): return once  # here",
        "it must start afresh",
    ),
    "no data": ("def train_data(): pass  # here", "train_data() returned NoneType"),
    "no validation data": ("def val_data(): pass  # here", "val_data() returned NoneType"),
    "data set": (
        "def train_data(): return torch.utils.data.TensorDataset(torch.ones(4))  # here",
        "wrap it in a DataLoader",
    ),
    "two loaders": (
        "def train_data(): return [torch.utils.data.DataLoader([1])] * 2  # here",
        "a collection of DataLoaders",
    ),
    "loss per sample": (
        "def compute_loss(model, batch): return model(batch[0])[:, 0]  # here",
        "shape (32,); the loss must be a scalar",
    ),
    "loss as a float": ("def compute_loss(model, batch): return 1.0  # here", "returned float"),
    "detached loss": (
        "def compute_loss(model, batch): return model(batch[0]).sum().detach()  # here",
        "no gradient",
    ),
    "model class": ("def build_model(): return nn.Linear  # here", "not a torch.nn.Module"),
    "no weights": ("def build_model(): return nn.ReLU()  # here", "no parameters"),
    "no optimizer": ("def build_optimizer(model): pass  # here", "not an optimizer"),
    "two optimizers": (
        "def build_optimizer(m): return [torch.optim.SGD(m[i].parameters()) for i in (0, 2)]"
        "  # here",
        "several optimizers are not supported",
    ),
    "another model's optimizer": (
        "def build_optimizer(model): return torch.optim.SGD(build_model().parameters())  # here",
        "must optimise the model that it is given",
    ),
    "weights outside the model": (
        "scale = nn.Parameter(torch.ones(()))\n"
        "def build_optimizer(model): return torch.optim.SGD([scale, *model.parameters()])  # here",
        "from outside the model",
    ),
    "no scheduler": ("def build_scheduler(optimizer): return 0.9  # here", "not a scheduler"),
    "another optimizer's scheduler": (
        "def build_scheduler(optimizer):  # here\n"
        "    return torch.optim.lr_scheduler.LinearLR(build_optimizer(build_model()))",
        "some other optimizer",
    ),
    "metrics": ("def evaluate(model, batches): return {'f1': 1}  # here", "must return one number"),
    "metric as text": ("def evaluate(model, batches): return '1'  # here", "returned str"),
    "DataParallel": (
        "def build_model(): return nn.DataParallel(nn.Linear(16, 4))  # here",
        "give autoprec the bare model",
    ),
}
MISTAKES |= {
    f"exception in {name}": (
        f"def {name}(*arguments):\n    return 1 / 0  # here",
        f"{name}() raised ZeroDivisionError",
    )
    for name in (
        *("build_model", "train_data", "val_data", "compute_loss"),
        *("build_optimizer", "build_scheduler", "evaluate"),
    )
}


@pytest.mark.parametrize(("code", "cause"), MISTAKES.values(), ids=MISTAKES)
def test_a_mistake_is_named_with_its_line(trials, project, code, cause):
    with pytest.raises(AutoprecError) as caught:
        trials(code).run()
    lines = (project / "model.py").read_text().splitlines()
    line = next(number for number, text in enumerate(lines, 1) if text.endswith("# here"))
    assert f"model.py:{line}: " in str(caught.value)
    assert cause in str(caught.value)


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("del train_data", "model.py does not define train_data()"),
        ("train_data = batches(3, 1)", "train_data must be a function, not a list"),
        ("build_model = build_model()", "build_model must be a function, not a Sequential"),
        ("del compute_loss", "compute_loss(model, batch) is not defined"),
        (
            "del compute_loss\ndef val_data(): return [{'x': torch.ones(2, 16)}]",
            "compute_loss(model, batch) is not defined",
        ),
    ],
)
def test_a_missing_function_is_named(trials, code, cause):
    with pytest.raises(AutoprecError, match=re.escape(cause)):
        trials(code).run()


def test_a_syntax_error_in_a_sibling_names_the_sibling(job, project):
    (project / "layers.py").write_text("width = 3\ndef block(:\n")
    with pytest.raises(AutoprecError, match=r"layers\.py:2: .*syntax error"):
        job("import layers")


def test_fsdp_is_refused(job):
    code = """
        from torch.distributed.fsdp import FSDPModule

        def build_model():  # as fully_shard marks a module, without needing a process group
            layer = nn.Linear(16, 4)
            layer.__class__ = type("FSDPLinear", (FSDPModule, nn.Linear), {})
            return nn.Sequential(layer)
    """
    with pytest.raises(AutoprecError, match="FSDP is not supported"):
        job(code).build(0)


def test_bad_input_leaves_an_earlier_baseline_alone(tune, project):
    baseline = project / tune().baseline
    before = baseline.read_bytes()
    for name in ("syntax", "empty list", "loss per sample", "exception in evaluate"):
        code, cause = MISTAKES[name]
        with pytest.raises(AutoprecError, match=re.escape(cause)):
            tune(code)
    (project / "model.py").unlink()
    with pytest.raises(AutoprecError, match=r"model\.py does not exist"):
        autoprec.tune("model.py", target="t4", progress=False)
    assert baseline.read_bytes() == before


def test_the_file_is_imported_as_a_script_but_keeps_off_stdout(model_file, command, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(autoprec.__file__).parents[1]), prepend=os.pathsep)
    path = model_file(
        """
        import argparse, dataclasses, os
        from sizes import WIDTH

        @dataclasses.dataclass
        class Config:
            width: "int" = WIDTH

        argparse.ArgumentParser().parse_args()
        print("from Python", Config().width)
        os.write(1, b"from native code\\n")

        def compute_loss(model, batch):
            return model(batch[0])

        if __name__ == "__main__":
            print("the main block ran")
        """,
        name="src/my-model.py",
    )
    path.with_name("sizes.py").write_text("WIDTH = 48\n")
    done = command("tune", path, "--target", "t4", "--json")
    assert done.returncode == 2
    assert "must be a scalar" in done.json["error"]
    assert "from Python 48" in done.stderr
    assert "from native code" in done.stderr
    assert "main block" not in done.stderr
    assert "Traceback" not in done.stderr
