"""The verdict on real training: chaos passes, and damage that a curve hides does not."""

from pathlib import Path

import pytest

import autoprec
from autoprec import Recipe

MODELS = Path(__file__).parents[2] / "suites" / "verdict"


def tune(model, precision="fp16-mixed", **options):
    target = "a100" if precision.startswith("bf16") else "t4"
    options = {"pin": ["fused_optimizer", "channels_last"], "progress": False} | options
    return autoprec.tune(model, target=target, precision=precision, **options)


def test_a_chaotic_model_passes_untouched_and_is_told_how_finely_the_curve_saw(project):
    result = tune(MODELS / "residual_cnn.py", steps=30)
    assert (result.recipe.changes(Recipe()), result.findings) == ([], ())
    assert abs(result.evidence.gap) > 0.05
    assert result.evidence.gap_scatter > 0.01
    assert any("fp32's own scatter" in line for line in result.shown)
    assert "fp32 controls" in Path(result.report).read_text(encoding="utf-8")


def test_a_smooth_model_pays_for_no_control(model_file):
    result = tune(model_file(), "bf16-mixed", steps=18)
    assert (result.evidence.gap_scatter, result.evidence.control_gradient_error) == (None, None)
    assert result.training_steps == 3 * 18 + 3 * 2 + 2  # runs, same steps, and counted steps


@pytest.mark.parametrize(
    ("name", "precision", "cause", "phase", "module"),
    [
        ("gallery_search", "fp16-mixed", "overflow", "validation", "gallery"),
        ("place_finder", "bf16-mixed", "rounding", "validation", "geocoder"),
        ("faint_head", "fp16-mixed", "underflow", "backward", "wear"),
    ],
)
def test_damage_that_the_loss_hides_is_found_and_repaired(
    project, name, precision, cause, phase, module
):
    result = tune(MODELS / f"{name}.py", precision, steps=30)
    first = result.findings[0]
    assert (first.cause, first.phase, first.module.partition(".")[0]) == (cause, phase, module)
    assert {kept.partition(".")[0] for kept in result.recipe.keep_fp32} == {module}


def test_chaos_does_not_excuse_damage_or_take_the_blame_for_it(project):
    result = tune(MODELS / "dark_frame_cnn.py", "bf16-mixed", steps=30, pin="keep_fp32")
    assert result.status == "none"
    assert [(found.cause, found.module) for found in result.findings] == [("rounding", "0")]


def test_an_eps_that_freezes_a_faint_head_is_refused(project):
    result = tune(MODELS / "two_heads.py", "fp16-true")
    assert result.status == "none"
    assert ("changed-eps", "aux.0") in [(found.cause, found.module) for found in result.findings]


def test_the_curve_catches_damage_that_the_same_steps_control_shares(project):
    result = tune(MODELS / "player_ratings.py", "bf16-mixed")
    [row] = [row for row in result.candidates if row.precision == "bf16-mixed"]
    assert (result.status, row.status) == ("none", "failed")
    assert row.control_gradient_error > 1


def test_with_neither_witness_the_answer_is_inconclusive(project):
    model = project / "model.py"
    model.write_text((MODELS / "player_ratings.py").read_text().replace("lr=0.2", "lr=0.0"))
    result = tune(model, "bf16-mixed")
    assert (result.status, result.baseline) == ("inconclusive", None)
    assert "would hide any damage" in result.summary


def test_gradients_that_are_only_rounding_noise_are_no_damage(model_file):
    model = model_file("""
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.body = nn.Sequential(nn.Linear(16, 32), nn.BatchNorm1d(32), nn.Linear(32, 4))
                self.score = nn.Linear(1, 1)

            def forward(self, x):
                weights = self.score(x[..., None])[..., 0].softmax(-1)
                return self.body(16 * weights * x)

        build_model = Net
    """)
    assert tune(model, "bf16-mixed", steps=18).recipe == Recipe(
        precision="bf16-mixed", autocast_cache=True
    )


def test_the_same_step_leaves_no_trace_on_a_model_that_keeps_state(model_file):
    model = model_file("""
        def compute_loss(model, batch):
            model.calls = getattr(model, "calls", 0) + model.training
            return F.cross_entropy(model(batch[0]), batch[1]) + 0.1 * model.calls * model.training
    """)
    curves = tune(model, steps=18).curves
    assert len(curves.candidate.same_steps) == 3
    assert curves.candidate.train_losses == pytest.approx(curves.reference.train_losses, abs=0.01)


def test_a_state_carried_in_half_does_not_silence_the_gradients(model_file):
    model = model_file("""
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.rnn, self.head, self.state = nn.GRU(16, 8), nn.Linear(8, 4), None

            def forward(self, x):
                outputs, state = self.rnn(x.view(4, 8, 16), self.state if self.training else None)
                self.state = state.detach() if self.training else self.state
                return self.head(outputs.flatten(0, 1))

        build_model = Net
    """)
    assert 0 < tune(model, steps=18).evidence.gradient_error < 0.01


def test_a_pass_without_the_gradients_says_why(model_file):
    model = model_file("""
        seen = []

        def compute_loss(model, batch):
            if model.training and torch.is_autocast_enabled("cpu"):
                seen.append(model)
            assert torch.is_autocast_enabled("cpu") or not (model.training and model in seen)
            return F.cross_entropy(model(batch[0]), batch[1])
    """)
    result = tune(model, steps=18)
    assert (result.status, result.evidence.gradient_error) == ("recommended", None)
    assert "learning curve alone: when a step was made again in fp32, model.py:" in result.summary


SCORED_IN_NUMPY = """
    def evaluate(model, batches):
        logits = model(batches[0][0]) + OFFSET
        return (logits.numpy().argmax(-1) == batches[0][1].numpy()).mean()
"""


def test_a_score_that_goes_through_numpy_is_still_tested_in_bf16(model_file):
    healthy = tune(model_file(SCORED_IN_NUMPY + "    OFFSET = 0"), "bf16-mixed", steps=18)
    assert healthy.recipe == Recipe(precision="bf16-mixed", autocast_cache=True)
    assert any(".float() at model.py:" in line for line in healthy.shown)
    rounded = tune(model_file(SCORED_IN_NUMPY + "    OFFSET = 2000"), "bf16-mixed", steps=18)
    assert (rounded.findings[0].phase, rounded.recipe.keep_fp32) == ("validation", ("2",))


def test_scoring_code_that_cannot_take_half_is_no_fault_but_is_said(model_file):
    model = model_file("""
        def evaluate(model, batches):
            return model(batches[0][0]).flatten().quantile(0.5).item()
    """)
    result = tune(model, "bf16-mixed", steps=18)
    assert result.recipe == Recipe(precision="bf16-mixed", autocast_cache=True)
    assert "evaluate() in bf16-mixed, where it cannot run (model.py:" in result.shown[-1]


LAGGING_STATISTICS = """
    def build_model():
        def block():
            return nn.Linear(16, 16), nn.BatchNorm1d(16, momentum=0.001), nn.ReLU()

        layers = [block() for _ in range(6)]
        return nn.Sequential(*sum(layers, ()), nn.Linear(16, 4))

    def build_optimizer(model):
        return torch.optim.Adam(model.parameters(), lr=0.3)

    def val_data():
        data = batches(3, seed=2)
        data[2][0][0] *= OUTLIER
        return data
"""


def test_an_overflow_from_lagging_statistics_is_no_fault_but_an_outlier_still_is(model_file):
    result = tune(model_file(LAGGING_STATISTICS + "    OUTLIER = 1"), steps=18)
    assert max(result.curves.reference.losses) > 65504
    assert (result.recipe.changes(Recipe()), result.findings) == ([], ())
    assert "batch-norm statistics still lag" in result.shown[-1]
    outlier = tune(model_file(LAGGING_STATISTICS + "    OUTLIER = 1e6"), steps=18, pin="keep_fp32")
    assert (outlier.findings[0].cause, outlier.findings[0].batch) == ("overflow", 2)


def test_a_counter_that_would_stall_in_16_bits_is_kept_in_fp32(model_file):
    code = """
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("seen", torch.zeros(1))

        def forward(self, x):
            self.seen += self.training
            return x

    def build_model():
        return nn.Sequential(nn.Linear(16, 32), Counter(), nn.GELU(), nn.Linear(32, 4))
    """
    options = {"target": "a100", "precision": "bf16-true", "steps": 12, "progress": False}
    result = autoprec.tune(model_file(code), **options)
    assert "1.seen keeps changing" in result.findings[0].message
    assert result.recipe.keep_fp32 == ("1",)


def test_underflow_in_the_whole_batch_is_seen_from_a_part_of_it(model_file):
    code = """
    def train_data():
        return [tuple(map(torch.cat, zip(*batches(256, seed)))) for seed in range(6)]

    def compute_loss(model, batch):
        return 1e-8 * F.cross_entropy(model(batch[0]), batch[1])

    def build_optimizer(model):
        return torch.optim.Adam(model.parameters(), lr=5e-3, eps=1e-16)
    """
    options = {"target": "t4", "precision": "fp16-mixed", "steps": 12, "progress": False}
    result = autoprec.tune(model_file(code), trial_batch=16, **options)
    assert result.findings[0].cause == "underflow"
    assert result.recipe.loss_scale.init > 2**20


def test_kernels_that_do_not_repeat_are_not_taken_for_a_stale_cache(model_file):
    code = """
    import itertools
    noise = itertools.cycle([0, 0, 1e-4])  # any two in a row may agree

    def compute_loss(model, batch):
        return F.cross_entropy(model(batch[0]), batch[1]) + next(noise)
    """
    options = {"target": "a100", "precision": "bf16-mixed", "steps": 12, "progress": False}
    result = autoprec.tune(model_file(code), **options)
    assert (result.findings, result.recipe.autocast_cache) == ((), True)
