from pathlib import Path

import pytest

import autoprec
from autoprec import AutoprecError

pytest.importorskip("torchao")

SUITE = Path(__file__).parents[2] / "suites" / "fp8"
ONE_LAYER = """
class Spiky(nn.Sequential):
    def forward(self, x):
        return super().forward(x * torch.tensor([1e6] + [1.0] * (len(x) - 1))[:, None])

def build_model():
    return Spiky(nn.Linear(16, 32), nn.LayerNorm(32), nn.GELU(), nn.Linear(32, 4))
"""


def tune(model, **options):
    return autoprec.tune(model, target="h100sxm", progress=False, **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "skip"),
    [("help_pages", ()), ("outlier_token", ("mix",)), ("outlier_channel", ("mix",))],
)
def test_only_the_layer_with_outliers_is_left_out(project, name, skip):
    result = tune(SUITE / f"{name}.py", precision="fp8-mixed")
    assert (result.recipe.fp8.scaling, result.recipe.fp8.skip) == ("tensorwise", skip)
    assert tuple(finding.module for finding in result.findings) == skip
    assert autoprec.check(progress=False).status == "passed"


def test_rowwise_scaling_is_found_where_leaving_out_would_leave_nothing(model_file):
    result = tune(model_file(ONE_LAYER), precision="fp8-mixed", steps=30)
    assert (result.recipe.fp8.scaling, result.recipe.fp8.skip) == ("rowwise_with_gw_hp", ())
    assert result.findings[0].module == "0"
    assert result.summary.startswith("fp8-mixed is slower than fp32")


@pytest.mark.slow
def test_a_small_model_is_told_that_fp8_would_be_slower(model_file):
    result = tune(model_file(), steps=12)
    assert (result.candidates[-1].precision, result.candidates[-1].status) == (
        "fp8-mixed",
        "slower",
    )
    assert any(note.startswith("fp8-mixed would be slower than bf16") for note in result.notes)


def test_without_torchao_its_row_says_what_to_install(model_file, monkeypatch):
    monkeypatch.setattr("autoprec.search.ranking.has_torchao", lambda: False)
    result = tune(model_file(), precision=["bf16-mixed", "fp8-mixed"], steps=12)
    assert result.candidates[-1].reason == 'needs torchao: pip install "autoprec[fp8]"'


def test_a_model_that_fp8_cannot_touch_does_not_pass_as_bf16(model_file):
    model = model_file("build_model = lambda: nn.Linear(16, 4)")
    with pytest.raises(AutoprecError, match="no linear layer whose sides are multiples of 16"):
        tune(model, precision="fp8-mixed")
