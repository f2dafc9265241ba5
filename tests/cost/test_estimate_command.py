import sys

import pytest

import autoprec
from autoprec.hardware.catalogue import all_gpus
from autoprec.jobs.baseline import load_baseline
from autoprec.recipes.modes import Mode
from autoprec.reporting.estimates import estimate_text

WIDE = """
def build_model():
    return nn.Sequential(nn.Linear(16, 512), nn.GELU(), nn.Linear(512, 512), nn.Linear(512, 4))
"""
BRANCHING = """
class Halting(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.again = nn.Linear(16, 512), nn.Linear(512, 512)

    def forward(self, x):
        x = self.again(self.first(x))
        if {condition}:
            x = self.again(self.again(x))
        return x[:, :4]

build_model = Halting
"""
SCRIPT = """\
import math, sys, torch
from torch import nn
width, batches = int(sys.argv[1]), int(sys.argv[2])
model = nn.Sequential(nn.Linear(width, width), nn.Linear(width, width))
optimizer = torch.optim.AdamW(model.parameters())
open("results.txt", "w").write("overwritten")
with torch.no_grad():
    print([math.log(model(torch.ones(64, width)).square().mean().item()) for _ in range(20)])
while True:
    for _ in range(batches):
        model(torch.randn(64, width)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
"""


def estimate(model, **options):
    options = {"target": "t4", "precision": "fp16-mixed", "progress": False} | options
    return autoprec.estimate(model, **options)


def test_every_card_has_every_mode_or_a_mark(model_file):
    result = estimate(model_file(WIDE), target=None, precision=None)
    cells = [(one.target, one.precision) for one in (*result.estimates, *result.missing)]
    assert sorted(cells) == sorted((gpu.id, mode) for gpu in all_gpus() for mode in Mode)
    missing = {(one.target, one.precision): one.status for one in result.missing}
    assert missing["t4", Mode.TF32] == "unavailable"
    assert ("a100", Mode.TF32) not in missing
    assert not [note for note in result.notes if "fp8" not in note]
    assert max(map(len, estimate_text(result).splitlines())) <= 100


def test_a_model_too_large_for_this_machine_is_estimated(model_file):
    path = model_file("""
        def build_model():
            hidden = (nn.Linear(2**14, 2**14) for _ in range(64))
            return nn.Sequential(nn.Linear(16, 2**14), *hidden, nn.Linear(2**14, 4))
    """)
    (found,) = estimate(path).estimates
    assert found.memory_bytes > 4 * 2**36
    assert (found.fits, found.largest_batch) == (False, 0)
    assert found.speedup_range[0] < found.speedup < found.speedup_range[1]


@pytest.mark.slow
def test_a_batch_size_gives_what_such_data_would(model_file):
    asked = estimate(model_file(WIDE), batch_size=4096)
    data = "def train_data(): return [(torch.ones(4096, 16), torch.zeros(4096).long())]"
    assert asked.estimates == estimate(model_file(WIDE + data)).estimates


def test_a_branch_on_values_is_followed_on_a_real_batch(model_file):
    result = estimate(model_file(BRANCHING.format(condition="x.min() < 0")))
    assert "model.py:" in result.notes[0]
    assert "counted on a real batch of 32" in result.notes[0]
    (always,) = estimate(model_file(BRANCHING.format(condition="True"))).estimates
    (found,) = result.estimates
    assert found.memory_bytes == always.memory_bytes


@pytest.mark.parametrize(("width", "batch"), [(2**15, 32), (2**11, 2**19)])
@pytest.mark.slow_after(1)
def test_a_step_that_branches_is_not_run_if_its_weights_or_activations_are_large(
    model_file, width, batch
):
    code = BRANCHING.format(condition="x.min() < 0").replace("512", str(width))
    data = f"def train_data(): return [(torch.ones({batch}, 16), torch.zeros(1).long())]\n"
    loss = "def compute_loss(model, batch): return model(batch[0]).mean()"
    assert "too large to run for real" in estimate(model_file(code + data + loss)).notes[0]


def test_weights_that_the_placeholders_path_misses_still_need_their_memory(model_file):
    code = BRANCHING.replace("512", str(2**15)).replace(
        "self.again(self.first(x))", "self.first(x)"
    )
    guessed = estimate(model_file(code.format(condition="x.min() < 0")), precision="fp32")
    assert "that path misses 100% of the trainable weights" in guessed.notes[1]
    assert guessed.estimates[0].memory_bytes > 4 * 4 * 2**30  # with gradients and two moments


@pytest.mark.slow
def test_a_random_graph_that_is_built_with_the_model_keeps_its_edges(model_file):
    path = model_file("""
        class Graph(nn.Linear):
            def __init__(self):
                super().__init__(16, 4)
                self.register_buffer("edges", (torch.rand(512, 512) < 0.2).nonzero()[:, 0] % 32)

            def forward(self, x):
                return super().forward(x) + super().forward(x[self.edges]).mean(0)

        build_model = Graph
    """)
    assert estimate(path).estimates[0].memory_bytes > 50_000 * 16 * 4


def test_a_fixed_cast_to_half_is_explained(model_file):
    path = model_file("""
        def build_model():
            return nn.Sequential(nn.Linear(16, 8).half().requires_grad_(False), nn.Linear(8, 4))

        def compute_loss(model, batch):
            return model[1](model[0](batch[0].half()).float()).mean()
    """)
    with pytest.raises(autoprec.AutoprecError, match="half weights were cast up"):
        estimate(path)


def test_a_detection_batch_is_counted_in_images(model_file):
    code = """
        def build_model():
            return nn.Conv2d(3, 64, 3)

        def train_data():
            return [([torch.ones(3, 99, 99)] * {0}, [dict(boxes=torch.ones(3, 4))] * {0})]

        def compute_loss(model, batch):
            return model(torch.stack(batch[0])).mean() + batch[1][-1]["boxes"].sum()
    """
    eight = estimate(model_file(code.format(8)))
    (resized,) = estimate(model_file(code.format(2)), batch_size=8).estimates
    assert eight.batch_size == 8
    assert resized.memory_bytes == pytest.approx(eight.estimates[0].memory_bytes, rel=0.05)


@pytest.mark.parametrize("condition", ["x.min() < 0", "batch.min() < 0"])
@pytest.mark.slow_after(1)
def test_a_small_model_says_that_it_branches(model_file, condition):
    code = BRANCHING.format(condition=condition).replace("512", "8")
    code = code.replace("x = self.again(self.first(x))", "batch, x = x, self.first(x)")
    (note,) = estimate(model_file(code), target="a100", precision="tf32").notes
    assert "branches on values" in note


@pytest.mark.slow
def test_a_script_that_branches_runs_for_real(project):
    model = BRANCHING.format(condition="x.min() < 0")
    script = SCRIPT.replace("model = ", f"{model}\nmodel = Halting() or ")
    (project / "train.py").write_text(script)
    (note,) = estimate([sys.executable, "train.py", "16", "1"]).notes
    assert "counted on a real batch of 64" in note


@pytest.mark.slow
def test_a_compiled_model_is_estimated_so_unasked(model_file):
    eager, asked = (estimate(model_file(WIDE), compile=on) for on in (False, True))
    code = WIDE.replace("return ", "return torch.compile(").rstrip() + ")"
    assert estimate(model_file(code)).estimates == asked.estimates != eager.estimates


def test_the_users_own_failure_is_an_error(model_file):
    path = model_file(WIDE + "def compute_loss(model, batch): return model(batch[0].T).sum()")
    with pytest.raises(autoprec.AutoprecError, match=r"model.py:\d+.*shapes cannot be multiplied"):
        estimate(path)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"precision": "tf32"}, "cannot run tf32"),
        ({"target": ["t4", "t5"]}, "'t5' does not name one GPU"),
        ({"batch_size": 0}, "batch_size should be greater than 0"),
        ({"batchsize": 4}, "did you mean 'batch_size'"),
    ],
)
def test_bad_input_is_named(model_file, options, cause):
    with pytest.raises(autoprec.AutoprecError, match=cause):
        estimate(model_file(), **options)


@pytest.mark.slow
def test_a_mode_that_raises_is_marked_and_the_rest_are_estimated(model_file, command):
    path = model_file("""
        def compute_loss(model, batch):
            return F.binary_cross_entropy(model(batch[0]).sigmoid(), F.one_hot(batch[1], 4).float())
    """)
    flags = ["--target", "t4", "--precision", "fp32", "--precision", "fp16-mixed", "--json"]
    result = command("estimate", path, *flags).json
    assert (result["status"], [one["speedup"] for one in result["estimates"]]) == ("ok", [1])
    assert "unsafe to autocast" in result["missing"][0]["reason"]


@pytest.mark.slow
def test_tune_and_estimate_agree(model_file):
    path, options = model_file(WIDE), {"target": "t4", "precision": "fp16-mixed", "progress": False}
    tuned = autoprec.tune(path, steps=12, pin="fused_optimizer", **options).evidence.performance
    (found,) = estimate(path).estimates
    assert (found.step_ms, found.memory_bytes) == (tuned.step_ms, tuned.memory_bytes)


@pytest.mark.slow
def test_a_script_is_estimated_without_its_arithmetic_or_its_writes(project):
    (project / "train.py").write_text(SCRIPT)
    (project / "results.txt").write_text("mine")
    result = estimate([sys.executable, "train.py", str(2**15), "6"])
    assert (result.parameters, result.batch_size) == (2 * (2**30 + 2**15), 64)
    (found,) = result.estimates
    assert found.samples_per_second == pytest.approx(6 * 64 * 1000 / found.step_ms)
    assert (project / "results.txt").read_text() == "mine"


@pytest.mark.slow
def test_many_accumulated_batches_each_cost_what_a_few_do(project):
    (project / "train.py").write_text(SCRIPT)
    two, three, ten = (
        estimate([sys.executable, "train.py", "4096", batches], precision="fp32").estimates[0]
        for batches in ("2", "3", "10")
    )
    assert ten.step_ms - two.step_ms == pytest.approx(8 * (three.step_ms - two.step_ms), rel=0.01)
    assert ten.memory_bytes == pytest.approx(three.memory_bytes, rel=0.01)


@pytest.mark.slow
def test_accumulated_batches_of_different_lengths_all_count_as_samples(project):
    script = SCRIPT.replace("for _ in range(batches)", "for extra in range(batches)")
    (project / "train.py").write_text(script.replace("randn(64,", "randn(64, 50 + extra,"))
    result = estimate([sys.executable, "train.py", "512", "4"])
    assert (result.batches_per_step, result.batch_size) == (4, 64)


@pytest.mark.slow
def test_a_script_s_frozen_half_weights_stay_in_half(project):
    frozen = "model[0].half().requires_grad_(False)\noptimizer ="
    (project / "train.py").write_text(SCRIPT.replace("optimizer =", frozen))
    (project / "wide.py").write_text(SCRIPT.replace("optimizer =", frozen.replace(".half()", "")))
    modes = ["fp16-mixed", "fp16-master"]
    half, wide = (
        estimate([sys.executable, name, "4096", "1"], precision=modes).estimates
        for name in ("train.py", "wide.py")
    )
    saved = [b.memory_bytes - a.memory_bytes for a, b in zip(half, wide, strict=True)]
    assert saved == pytest.approx([2 * 4096**2] * 2, rel=0.01)


# A step is 200 GFLOPs, and each call logs its batch size unless it only got placeholders.
LONG_STEP = """
def batches(count, seed, draw=batches):
    return [(x.repeat(4096, 1), y.repeat(4096)) for x, y in draw(min(count, 3), seed)]

def compute_loss(model, batch):
    loss = F.cross_entropy(model(batch[0]), batch[1])
    if loss.item() != 1:
        print(len(batch[0]), file=open("sizes.log", "a"))
    return loss
"""


@pytest.mark.slow
def test_a_long_step_is_tested_on_part_of_each_batch_and_check_does_the_same(model_file, project):
    path = model_file(WIDE + LONG_STEP)
    options = {"precision": "fp16-mixed", "pin": "fused_optimizer", "steps": 6, "progress": False}
    result = autoprec.tune(path, target="t4", keep=".", **options)
    part = load_baseline(project / result.baseline).options.trial_batch
    assert part < 2**17 / 4
    assert any(f"first {part:,} of each batch's 131,072" in note for note in result.notes)
    assert result.evidence.performance.memory_bytes == estimate(path).estimates[0].memory_bytes
    assert autoprec.check(strict=True, keep=".", progress=False).status == "passed"
    assert set((project / "sizes.log").read_text().split()) == {str(part)}


def test_a_batch_that_cannot_be_cut_is_named(model_file):
    path = model_file("def train_data(): return [(torch.ones(8, 16), torch.zeros(3))]")
    with pytest.raises(autoprec.AutoprecError, match="do not share their first dimension"):
        autoprec.tune(path, target="t4", trial_batch=2, progress=False)
