from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file, save_model

from autoprec.core.errors import AutoprecError

WARM_UP = """
    def build_scheduler(optimizer):
        return torch.optim.lr_scheduler.LinearLR(optimizer, 0.01, total_iters=10)
"""


@pytest.fixture
def trained(job):
    """The states of the small model after 4 steps of its warm-up."""
    made = job(WARM_UP)
    model = made.definition.build_model()
    optimizer = made.definition.build_optimizer(model)
    scheduler = made.definition.build_scheduler(optimizer)
    for batch in made.definition.train_data()[:4]:
        optimizer.zero_grad()
        (1e-3 * made.loss(model, batch)).backward()  # second moments that fp16 cannot hold
        optimizer.step()
        scheduler.step()
    parts = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    return {name: part.state_dict() for name, part in parts.items()}


def assert_same(model, weights):
    torch.testing.assert_close(dict(model.state_dict()), dict(weights), rtol=0, atol=0)


FORMATS = {
    "last.safetensors": save_file,
    "bare.pt": torch.save,
    "nested.pt": lambda weights, path: torch.save({"model_state_dict": weights, "epoch": 3}, path),
    "wrapped.pt": lambda weights, path: torch.save(
        {f"module._orig_mod.{key}": value for key, value in weights.items()}, path
    ),
}


@pytest.mark.parametrize("name", FORMATS)
def test_weights_load(job, trained, name):
    FORMATS[name](trained["model"], name)
    made = job(checkpoint=name)
    assert_same(made.build(0)[0], trained["model"])
    assert "fresh optimizer" in made.notes["checkpoint"]


def test_a_tied_weight_is_stored_once(job):
    code = """
        def build_model():
            model = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16))
            model[1].weight = model[0].weight
            return model
    """
    saved = job(code).build(5)[0]
    save_model(saved, "tied.safetensors")
    assert_same(job(code, checkpoint="tied.safetensors").build(0)[0], saved.state_dict())


def test_training_resumes_with_the_optimizer_and_the_schedule(job, trained):
    torch.save(trained, "last.pt")
    made = job(WARM_UP, checkpoint="last.pt")
    _, optimizer, schedule = made.build(0)
    torch.testing.assert_close(optimizer.state_dict()["state"], trained["optimizer"]["state"])
    schedule.step()
    assert optimizer.param_groups[0]["lr"] == pytest.approx(5e-3 * (0.01 + 0.99 * 5 / 10))
    assert "its place in the schedule" in made.notes["checkpoint"]


def test_a_schedule_that_was_not_saved_keeps_its_own_peak(job, trained):
    del trained["scheduler"]
    torch.save(trained, "last.pt")
    made = job(WARM_UP, checkpoint="last.pt")
    _, optimizer, schedule = made.build(0)
    for _ in range(20):
        schedule.step()
    assert optimizer.param_groups[0]["lr"] == pytest.approx(5e-3)
    assert "starts over" in made.notes["checkpoint"]


def test_a_half_model_rounds_neither_the_weights_nor_the_optimizer_state(job, trained):
    torch.save(trained, "last.pt")
    code = "full = build_model\ndef build_model(): return full().half()"
    model, optimizer, _ = job(code, checkpoint="last.pt").build(0)
    assert_same(model, trained["model"])
    state = optimizer.state_dict()["state"]
    torch.testing.assert_close(state, trained["optimizer"]["state"], rtol=0, atol=0)


def test_half_weights_in_a_checkpoint_are_noticed(trials, trained):
    save_file({key: value.half() for key, value in trained["model"].items()}, "half.safetensors")
    made = trials(checkpoint="half.safetensors")
    assert "half-precision weights" in made.notes
    made.run()
    assert {parameter.dtype for parameter in made.model.parameters()} == {torch.float32}


def test_a_pickle_that_would_run_code_is_refused(job, trained, project):
    class Touch:
        def __reduce__(self):
            return Path.touch, (project / "ran",)

    torch.save({"model": trained["model"], "extra": Touch()}, "unsafe.pt")
    with pytest.raises(AutoprecError, match="weights_only"):
        job(checkpoint="unsafe.pt").build(0)
    assert not (project / "ran").exists()


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda saved: saved["model"].pop("2.bias"), "1 missing .first: 2.bias"),
        (lambda saved: saved["model"].update(extra=torch.ones(1)), "1 unexpected"),
        (lambda saved: saved["model"].update({"2.bias": torch.ones(9)}), "size mismatch"),
        (lambda saved: saved.pop("model"), "has no weights"),
        (lambda saved: saved["optimizer"]["param_groups"][0].pop("betas"), "not Adam's"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused(job, trained, spoil, cause):
    spoil(trained)
    torch.save(trained, "last.pt")
    with pytest.raises(AutoprecError, match=cause):
        job(checkpoint="last.pt").build(0)


@pytest.mark.parametrize("name", ["cut.pt", "cut.safetensors"])
def test_a_damaged_file_is_refused(job, trained, name):
    FORMATS["bare.pt" if name == "cut.pt" else "last.safetensors"](trained["model"], name)
    Path(name).write_bytes(Path(name).read_bytes()[:200])
    with pytest.raises(AutoprecError, match=f"cannot read {name}"):
        job(checkpoint=name).build(0)
