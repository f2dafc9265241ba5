"""What only a GPU would meet. Each has a test with a stand-in, and one for the real thing."""

import gc
import os
import sys

import pytest
import torch
from torch import nn

import autoprec
from autoprec import Recipe
from autoprec.cost import timing
from autoprec.emulation.host_checks import host_checks
from autoprec.frontends.model_file import data_sources as sources
from autoprec.frontends.model_file.data import Data
from autoprec.frontends.model_file.file_context import ModelFileContext
from autoprec.frontends.model_file.packing import accept_lengths_anywhere
from autoprec.search.study import Study
from autoprec.torch_compat.overrides import overriding
from autoprec.torch_compat.patching import Patches
from autoprec.trials.basic_tasks import Inspect
from autoprec.trials.setup import Setup

EMULATED = pytest.param({"target": "a100"}, id="emulated")
REAL = pytest.param({"device": "cuda"}, id="cuda", marks=pytest.mark.gpu)
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def tune(model, precision="fp16-mixed", **where):
    return autoprec.tune(model, precision=precision, steps=12, progress=False, **where)


@pytest.fixture
def context_of(monkeypatch):
    """A worker's context, in this process."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "argv", [])
    contexts = []

    def make(model, device):
        contexts.append(ModelFileContext(Setup(model_path=str(model), device=device)))
        return contexts[-1]

    yield make
    for context in contexts:
        context.lifetime.close()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("weight", [1, 1e7])
@pytest.mark.parametrize("mode", ["fp16-master", "fp16-true"])
def test_timing_keeps_the_weights_finite(model_file, context_of, mode, weight, device):
    model = model_file(f"""
        def compute_loss(model, batch):
            target = F.one_hot(batch[1], 4).float()
            return {weight} * nn.BCELoss()(model(batch[0]).float().sigmoid(), target)
    """)
    context, recipe = context_of(model, device), Recipe(precision=mode)
    with context.numerics(recipe):
        stopwatch = timing.Stopwatch(context, recipe)
        stopwatch.count()
        stopwatch.time(6)
    assert stopwatch.precision.updater.updates == 7
    assert all(weight.isfinite().all() for weight in stopwatch.precision.model.parameters())


@pytest.mark.parametrize("device", DEVICES)
def test_a_fresh_worker_s_first_timing_has_one_model(model_file, context_of, monkeypatch, device):
    model = model_file("""
        class Cyclic(nn.Sequential):
            pass

        def build_model():
            model = Cyclic(nn.Linear(16, 4))
            model.__dict__["itself"] = model
            return model
    """)
    counts, peak = [], timing._allocator_peak

    def counting(*args):
        counts.append(sum(type(found).__name__ == "Cyclic" for found in gc.get_objects()))
        return peak(*args)

    monkeypatch.setattr(timing, "_allocator_peak", counting)
    timing.Time(recipe=Recipe(), against=None).execute(context_of(model, device))
    assert counts == [1]


LOOKUP = """
class Bin(nn.Module):
    def forward(self, x):
        return ((x[:, 0].sigmoid() * 0 + 0.9999) * 1000).long()

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.bin, self.table = nn.Linear(16, 4), Bin(), nn.Embedding(1000, 4)

    def forward(self, x):
        hidden = self.stem(x)
        return hidden + self.table(self.bin(hidden))

build_model = Net
"""
# From the bad index on, everything that waits for the device raises.
STICKY_ASSERT = """
def assert_later(table, inputs):
    def fail(*_):
        raise torch.AcceleratorError("CUDA error: device-side assert triggered")

    if inputs[0].max() >= 1000:
        torch.Tensor.item = torch.Tensor.tolist = torch.Tensor.__bool__ = fail
    return inputs[0].clamp(max=999)

def build_model():
    model = Net()
    model.table.register_forward_pre_hook(assert_later)
    return model
"""


@pytest.mark.parametrize("where", [EMULATED, REAL])
def test_a_device_side_assert_costs_one_trial_and_names_the_likely_op(model_file, where):
    result = tune(model_file(LOOKUP + (STICKY_ASSERT if "target" in where else "")), **where)
    [finding] = result.findings
    assert (finding.op, finding.module) == ("embedding", "table")
    assert (result.recipe.keep_fp32, len(result.trials)) == (("bin",), 2)


@pytest.mark.parametrize("device", DEVICES)
def test_a_nan_raises_before_it_can_trip_an_assert(device):
    nan = torch.full((2,), torch.nan, device=device)
    with overriding(host_checks(device.upper())):
        with pytest.raises(RuntimeError, match="not all from 0 to 1"):
            nn.BCELoss()(nan, torch.ones_like(nan))
        with pytest.raises(RuntimeError, match="weights of multinomial"):
            torch.multinomial(nan, 1)
        assert torch.multinomial(torch.tensor([0.0, 1.0], device=device), 1).item() == 1


@pytest.mark.parametrize("where", [EMULATED, REAL])
@pytest.mark.parametrize(
    "switch",
    [
        "torch.set_float32_matmul_precision('high')",
        "torch.backends.cuda.matmul.fp32_precision = 'tf32'",
        "torch.backends.fp32_precision = 'tf32'; torch.backends.cudnn.conv.fp32_precision = 'ieee'",
    ],
)
def test_tf32_that_build_model_turns_on_stays_out_of_the_reference(model_file, switch, where):
    model = model_file(f"""
        plain = build_model

        def build_model():
            {switch}
            return plain()

        def compute_loss(model, batch):
            assert not torch.backends.cuda.matmul.allow_tf32
            return F.cross_entropy(model(batch[0]), batch[1])
    """)
    result = tune(model, **where)
    assert result.status == "recommended"
    assert "ieee" in switch or any("turns TF32 matmuls on" in note for note in result.notes)


def test_batches_are_read_whatever_the_default_device():
    batches = [torch.ones(2)] * 6
    workload = autoprec.Workload(build_model=nn.Identity, train_data=lambda: batches)
    expected = Data(workload, seed=0, val_batches=1).fingerprint(0, 3)
    with torch.device("meta"):
        assert Data(workload, seed=0, val_batches=1).fingerprint(0, 3) == expected


def test_batches_are_drawn_with_the_device_seeded(monkeypatch):
    seeded, gpu = [], torch.device("cuda")
    monkeypatch.setattr(sources, "seed_everything", lambda seed, device: seeded.append(device))
    workload = autoprec.Workload(build_model=nn.Identity, train_data=lambda: iter(torch.ones(9, 2)))
    next(Data(workload, seed=0, val_batches=1, device=gpu).training(0))
    assert set(seeded) == {gpu}


def test_lengths_on_the_device_are_moved_back_and_reported():
    class OnDevice(torch.Tensor):
        is_cpu = False

    notes = {}
    with Patches() as patches:
        accept_lengths_anywhere(patches, notes)
        lengths = torch.tensor([2, 1]).as_subclass(OnDevice)
        packed = nn.utils.rnn.pack_padded_sequence(torch.ones(2, 2, 1), lengths)
    assert packed.batch_sizes.tolist() == [2, 1]
    assert "test_cuda_path.py:" in notes["lengths"]


@pytest.mark.gpu
def test_a_model_file_that_lives_on_the_gpu(model_file):
    model = model_file("""
        torch.set_default_device("cuda")

        def train_data():
            for _ in range(30):
                y = torch.randint(4, (32,))
                yield torch.randn(32, 5, 16) + y[:, None, None], torch.full((32,), 5).cpu(), y

        val_data = None

        def build_model():
            return nn.GRU(16, 4, batch_first=True)

        def compute_loss(model, batch):
            packed = nn.utils.rnn.pack_padded_sequence(batch[0], batch[1], batch_first=True)
            return F.cross_entropy(model(packed)[1][0].float(), batch[2])
    """)
    result = tune(model, device="cuda")
    assert result.status == "recommended"
    assert "not repeatable" not in result.summary


def test_the_model_file_is_imported_before_a_device_is_chosen(model_file, context_of, monkeypatch):
    from autoprec.trials import context

    seen, probe = [], context.probe_device
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.setattr(
        context,
        "probe_device",
        lambda _: seen.append(os.environ["CUDA_VISIBLE_DEVICES"]) or probe("cpu"),
    )
    model = model_file("import os\nos.environ['CUDA_VISIBLE_DEVICES'] = '3'")
    Inspect().execute(context_of(model, None))
    assert seen == ["3"]


@pytest.mark.gpu
def test_a_model_file_can_hide_the_gpu(model_file):
    model = model_file("import os\nos.environ['CUDA_VISIBLE_DEVICES'] = ''")
    assert tune(model, "fp32").hardware.kind == "cpu"


def test_the_study_needs_no_symlinks(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(95, "Operation not supported")

    monkeypatch.setattr(os, "symlink", refuse)
    Study(tmp_path / "study.log", [Recipe()], seed=0, steps=6).enqueue(Recipe(), Recipe())
    assert (tmp_path / "study.log").stat().st_size


def test_a_gpu_that_cannot_be_used_is_the_first_thing_said(model_file, capsys):
    model = model_file("""
        from autoprec.trials import context

        probe = context.probe_device
        context.probe_device = lambda _: probe("cpu").replace(warnings=("No kernels for it.",))
    """)
    result = autoprec.tune(model, precision="fp32", steps=6)
    assert capsys.readouterr().err.splitlines()[1] == "model.py: warning: No kernels for it."
    assert result.summary.startswith("This answer is for the CPU. No kernels for it.")


def test_half_batches_and_half_weights_come_with_notes(model_file):
    model = model_file("train_data = lambda: [(x.half(), y) for x, y in batches(30, seed=1)]")
    notes = tune(model, "bf16-true", target="a100").notes
    assert any("batches hold half-precision values" in note for note in notes)
    assert any("moving average" in note for note in notes)
