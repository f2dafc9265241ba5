"""A loop that is not autoprec's can feed the recorder, the same-step test and the diagnosis."""

from dataclasses import dataclass

import pytest
import torch
from torch import nn

import autoprec
from autoprec.diagnosis.run_diagnoser import RunDiagnoser
from autoprec.emulation.numerics import cuda_numerics
from autoprec.step.precision import Precision
from autoprec.trials.plan import Plan
from autoprec.trials.recorder import RunRecorder
from autoprec.trials.replayable import StepKind
from autoprec.trials.same_step import compare_same_step


@dataclass
class CapturedCall:
    """What a hook around a model's call could keep."""

    precision: Precision
    batch: torch.Tensor
    position: int
    kind = StepKind.TRAINING

    def prepare(self):
        return self.batch

    def forward(self, batch, layout=None):
        with (layout or self.precision.layout).autocast():
            return self.precision.model(batch).float().square().mean()

    def report(self, passes):
        pass


def train(batches):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 1))
    precision = autoprec.apply("fp16-mixed", model, torch.optim.SGD(model.parameters(), lr=0.01))
    recorder = RunRecorder(precision, Plan(recipe=precision.recipe, seed=0, steps=len(batches)))
    with recorder.recording():
        for position, batch in enumerate(batches):
            recorder.begin_step([CapturedCall(precision, batch, position)])
            with recorder.forward(), precision.autocast():
                loss = model(batch).float().square().mean()
            with recorder.backward():
                precision.backward(loss)
            if recorder.should_update():
                with recorder.update():
                    precision.step()
            recorder.end_step()
    return recorder


@pytest.fixture
def batches():
    with cuda_numerics(half=True, tf32=False):
        yield list(torch.randn(8, 16, 8, generator=torch.Generator().manual_seed(0)))


def test_a_healthy_run_is_recorded_and_its_gradients_compared(batches):
    recorder = train(batches)
    assert (recorder.run.steps, recorder.run.fault) == (8, None)
    assert recorder.run.train_losses[-1] < recorder.run.train_losses[0]
    assert 0 < compare_same_step(recorder.recent_steps, 8).total.own < 0.01


def test_a_fault_is_recorded_explained_and_given_a_remedy(batches):
    batches[4] *= 1e5
    recorder = train(batches)
    assert recorder.run.fault.summary == "NaN loss at step 5"
    diagnosis = RunDiagnoser(recorder, lambda: [recorder.recent_steps[-1]]).diagnosis()
    first = diagnosis.findings[0]
    assert (first.cause, first.module, first.batch) == ("overflow", "0", 4)
    assert diagnosis.remedies[0].keep_fp32 == ("0",)
