"""What a user has before the search is over."""

import signal

import pytest

import autoprec
from autoprec.jobs.progress import Progress
from tests.processes.support import QUICK_FLAGS, tune

BASELINE = "reports/model-a100/baseline.yaml"
# Each is smaller than the one before, so the search goes on after confirming the first.
MODES = {"target": "a100", "objective": "memory", "precision": ["bf16-mixed", "bf16-true"]}


def test_the_budget_leaves_the_best_confirmed_recipe(model_file, monkeypatch):
    def stage(self, description, passes_left):
        if description.startswith("bf16-true"):
            self.started -= 3600

    with monkeypatch.context() as patch:
        patch.setattr(Progress, "stage", stage)
        result = tune(model_file(), budget="1h", **MODES)
    assert (result.status, result.recipe.precision) == ("recommended", "bf16-mixed")
    assert "did not finish" in result.summary
    assert autoprec.load_recipe(BASELINE) == result.recipe
    assert tune(model_file(), **MODES).recipe.precision == "bf16-true"


def interrupt():
    signal.default_int_handler(signal.SIGINT, None)


def fail():
    raise autoprec.AutoprecError("the model file changed")


@pytest.mark.parametrize(
    ("happen", "error", "left"),
    [(interrupt, KeyboardInterrupt, "bf16-mixed"), (fail, autoprec.AutoprecError, "fp16-mixed")],
)
@pytest.mark.slow_after(1)
def test_ctrl_c_leaves_it_too_but_an_error_puts_the_earlier_baseline_back(
    model_file, monkeypatch, happen, error, left
):
    tune(model_file(), target="a100")

    def stage(self, description, passes_left):
        if description.startswith("bf16-true"):
            happen()

    monkeypatch.setattr(Progress, "stage", stage)
    with pytest.raises(error):
        tune(model_file(), **MODES)
    assert autoprec.load_recipe(BASELINE).precision == left


def test_speeds_come_before_any_training_and_a_slow_down_comes_first(model_file, command):
    done = command("tune", model_file(), *QUICK_FLAGS, "--json")
    places = [done.stderr.index(text) for text in ("is slower than fp32", "speed-up", "reference")]
    assert places == sorted(places)
    assert done.json["summary"].startswith("fp16-mixed is slower than fp32")
