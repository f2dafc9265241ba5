import dataclasses
import runpy
import warnings
from itertools import cycle, islice

import pytest
import torch
from torch import nn

import autoprec
from autoprec import Guard, GuardWarning
from autoprec.emulation.numerics import cuda_numerics
from autoprec.step.saved_step import SavedStep, retyped


def guarded(recipe, project, **settings):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 1))
    optimizer = torch.optim.Adam(model.parameters())
    precision = autoprec.apply(recipe, model, optimizer, guard=Guard(folder=project, **settings))

    def step(batch, weight=1.0):
        with precision.autocast():
            loss = weight * (model(precision.cast(batch)).float().square().mean() + 1)
        precision.backward(loss)
        return precision.step()

    return model, precision, step


def state(model):
    return {name: value.tolist() for name, value in model.state_dict().items()}


@pytest.mark.parametrize("mode", ["fp32", "bf16-mixed", "fp16-mixed", "fp16-master"])
def test_a_non_finite_step_leaves_no_trace(mode, project):
    model, precision, step = guarded({"precision": mode, "loss_scale": {"init": 8}}, project)
    assert step(torch.randn(16, 4))
    before = state(model)
    with pytest.warns(GuardWarning, match="step 2: the loss is nan.*--replay"):
        assert not step(torch.full((16, 4), torch.nan))
    assert state(model) == before
    assert precision.loss_scale == 8
    assert step(torch.randn(16, 4))


def test_only_the_first_fault_is_saved_and_no_file_is_overwritten(project):
    for _ in range(2):
        _, _, step = guarded("bf16-mixed", project)
        with pytest.warns(GuardWarning):
            assert not any(step(torch.full((16, 4), torch.inf)) for _ in range(3))
    assert sorted(path.name for path in project.glob("*.pt")) == ["step-1-2.pt", "step-1.pt"]


def test_start_up_skips_are_no_fault_and_a_collapse_is_repaired(project, capsys):
    _, _, step = guarded({"precision": "fp16-mixed", "loss_scale": {"init": 2**22}}, project)
    with warnings.catch_warnings():
        warnings.simplefilter("error", GuardWarning)
        applied = [step(torch.randn(16, 4)) for _ in range(12)]
    assert (applied[0], applied[-1]) == (False, True)
    applied = [step(torch.randn(16, 4), weight=1e6) for _ in range(24)]
    assert (applied[0], applied[-1]) == (False, True)
    assert "its scale collapses" in capsys.readouterr().err


@pytest.mark.filterwarnings("ignore::autoprec.GuardWarning")
@pytest.mark.parametrize(("spike", "applied"), [(None, True), (5.0, False)])
def test_a_spike_is_skipped_if_asked(project, spike, applied):
    _, _, step = guarded("fp32", project, spike=spike)
    assert all(step(torch.randn(16, 4)) for _ in range(12))
    assert step(torch.randn(16, 4), weight=20.0) is applied


def test_a_folder_that_cannot_be_written_does_not_end_training(project):
    (project / "file").touch()
    _, _, step = guarded("fp32", project / "file")
    with pytest.warns(GuardWarning, match="was not saved"):
        assert not step(torch.full((16, 4), torch.nan))


@dataclasses.dataclass(frozen=True)
class Example:
    features: dict
    label: int


def test_a_saved_batch_comes_back_in_its_own_types(project):
    model = nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    precision = autoprec.apply("fp32", model, optimizer, guard=Guard(folder=project))
    with precision.autocast():
        batch = precision.cast(Example({"x": (torch.full((2, 4), torch.inf),)}, 3))
        precision.backward(model(batch.features["x"][0]).sum())
    with pytest.warns(GuardWarning):
        precision.step()
    loaded = retyped(
        SavedStep.load(project / "step-1.pt").batch, Example({"x": (torch.zeros(1),)}, 0)
    )
    assert (type(loaded), type(loaded.features["x"]), loaded.label) == (Example, tuple, 3)
    assert loaded.features["x"][0].isinf().all()


def test_growth_is_warned_of_before_it_overflows_and_the_saved_step_replays(cases, project):
    case = cases / "spread_features.py"
    job = runpy.run_path(str(case))
    torch.manual_seed(0)
    model = job["build_model"]()
    precision = autoprec.apply("fp16-mixed", model, job["build_optimizer"](model), guard=True)
    with cuda_numerics(half=True, tf32=False), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", GuardWarning)
        for batch in islice(cycle(job["train_data"]()), 600):
            with precision.autocast():
                loss = job["compute_loss"](model, precision.cast(batch))
            precision.backward(loss)
            precision.step()
    messages = [str(warning.message) for warning in caught if warning.category is GuardWarning]
    assert "headroom" in messages[0]
    assert "trunk" in messages[0]
    assert all(parameter.isfinite().all() for parameter in model.parameters())

    [saved] = (project / "autoprec-faults").glob("*.pt")
    result = autoprec.diagnose(case, replay=saved, target="t4", progress=False)
    assert (result.status, result.findings[0].cause) == ("faulty", "overflow")
    assert result.findings[0].module.startswith("trunk.")
