"""Speed switches are kept where they gain, and lost where they break."""

import pytest

import autoprec

# Large enough for the layout to matter in an estimate.
CONVOLUTIONS = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(16, 32, 3, padding=1), nn.Conv2d(32, 32, 3, padding=1))
        self.head = nn.Linear(32 * 4, 4)

    def forward(self, x):
        y = self.body(x[:, :, None, None].expand(-1, -1, 2, 2).contiguous())
        return self.head(y.{flatten})

build_model = Net
"""
COMPILED = """
def build_model():
    return torch.compile(nn.Sequential(nn.Linear(16, 32), nn.Dropout(0.3), nn.Linear(32, 4)))
"""


def tune(model, **options):
    options = {"target": "t4", "precision": "fp16-mixed", "steps": 12} | options
    return autoprec.tune(model, progress=False, **options)


@pytest.fixture
def any_gain(monkeypatch):
    """So that a model small enough for a test keeps every switch."""
    monkeypatch.setattr("autoprec.search.switches.LEAST_GAIN", 0.0)


def test_a_switch_that_gains_is_kept_with_its_figure_and_costs_no_further_trial(model_file):
    result = tune(model_file())
    assert (result.recipe.fused_optimizer, result.recipe.channels_last) == (True, False)
    assert result.changes[0].endswith("the speed without it (estimated).")
    pinned = tune(model_file(), pin="fused")
    assert not pinned.recipe.fused_optimizer
    assert result.speedup > 1.03 * pinned.speedup
    assert result.training_steps < pinned.training_steps + 12


def test_a_switch_that_gains_too_little_is_left_out(model_file, monkeypatch):
    monkeypatch.setattr("autoprec.search.switches.LEAST_GAIN", 100.0)
    result = tune(model_file())
    assert not result.recipe.fused_optimizer
    assert any(n.startswith("Left out") and "fused optimizer" in n for n in result.notes)


@pytest.mark.parametrize(
    "flatten",
    [
        "view(len(x), -1)",
        # Only validation meets this one, so only the confirming trial can.
        "reshape(len(x), -1) if self.training else y.view(len(x), -1)",
    ],
)
def test_a_view_costs_only_the_layout_and_is_told_by_its_line(model_file, any_gain, flatten):
    path = model_file(CONVOLUTIONS.format(flatten=flatten))
    result = tune(path)
    line = next(n for n, text in enumerate(path.read_text().splitlines(), 1) if "y.view" in text)
    assert (result.recipe.channels_last, result.recipe.fused_optimizer) == (False, True)
    (finding,) = result.findings
    assert (finding.source, ".reshape" in finding.remedy) == (f"model.py:{line}", True)


@pytest.mark.slow
def test_the_layout_is_confirmed_and_checked(model_file, any_gain):
    result = tune(model_file(CONVOLUTIONS.format(flatten="flatten(1)")))
    assert result.curves.candidate.recipe.channels_last
    assert autoprec.check(progress=False).status == "passed"


@pytest.mark.slow
def test_code_that_compiles_is_judged_compiled_with_the_same_dropout(model_file):
    result = tune(model_file(COMPILED), target="a100", precision="bf16-mixed")
    assert result.recipe.compile
    assert result.curves.candidate.compilation.seconds > 0
    assert result.evidence.gradient_error < 0.02
    assert "No graph breaks" in result.changes[0]


@pytest.mark.slow
def test_damage_that_only_compiled_code_has_loses_the_switch(model_file, any_gain):
    model = model_file("""
        class Net(nn.Linear):
            def forward(self, x):
                return super().forward(x.flip(1) if torch.compiler.is_compiling() else x)

        build_model = lambda: Net(16, 4)
    """)
    result = tune(model, target="a100", precision="bf16-mixed", compile=True)
    assert (result.status, result.recipe.compile) == ("recommended", False)
    assert result.findings[0].message.startswith("torch.compile is left out")
