import optuna
import pytest
from optuna.storages.journal import JournalFileBackend

import autoprec
from autoprec.jobs.options import Options
from autoprec.jobs.progress import Progress
from autoprec.process.executor import open_executor, resolve_target
from autoprec.reporting.text import tune_text
from autoprec.search.tester import RecipeTester

# Few, large matmuls: the least work that is compute-bound on a T4.
WIDE = """
    def widened(data):
        return [(x.repeat(48, 1), y.repeat(48)) for x, y in data]

    def train_data():
        return widened(batches(8, seed=1))

    def val_data():
        return batches(3, seed=2)

    def build_model():
        return nn.Sequential(nn.Linear(16, WIDTH), nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 4))

    def build_optimizer(model):
        return torch.optim.SGD(model.parameters(), lr=0.05)

    WIDTH = 768
"""


def tune(model, **options):
    return autoprec.tune(model, progress=False, **{"steps": 18} | options)


def statuses(result):
    return {str(row.precision): row.status for row in result.candidates}


def test_a_healthy_model_gets_the_mode_asked_for_and_nothing_else(model_file, project):
    result = tune(model_file(), target="Tesla T4", precision="16-mixed")
    assert result.recipe.precision == "fp16-mixed"
    assert result.recipe.repairs(autoprec.Recipe()) == []
    assert (result.numerics, result.speed_source) == ("emulated", "estimated")
    assert autoprec.load_recipe(project / "reports/model-t4/baseline.yaml") == result.recipe
    assert str(project) not in (project / result.baseline).read_text()
    assert result.evidence.seeds == 2  # one paired run, and the soak


def test_a_tiny_model_is_launch_bound_so_the_answer_is_fp32(model_file):
    result = tune(model_file(), target="a100")
    assert result.recipe == autoprec.Recipe(fused_optimizer=True)
    assert "launch-bound" in result.summary


@pytest.mark.slow
def test_a_compute_bound_model_gets_an_fp16_mode_on_a_t4(model_file):
    result = tune(model_file(WIDE), target="t4", steps=6)
    assert result.recipe.precision.half == "fp16"
    assert result.speedup > 1.5
    assert statuses(result)["tf32"] == "unavailable"
    assert statuses(result)["bf16-mixed"] == "slower"
    text = tune_text(result)
    assert max(map(len, text.splitlines())) <= 100
    assert "estimated" in text


@pytest.mark.slow
def test_an_a100_offers_bf16_and_tf32(model_file):
    result = tune(model_file(WIDE + "    WIDTH = 2048"), target="a100", steps=6)
    assert statuses(result)["tf32"] == "passed"
    assert result.recipe.precision.half == "bf16"


@pytest.mark.parametrize("objective", ["speed", "memory"])
def test_a_p100_never_gets_bf16_or_tf32(model_file, objective):
    result = tune(model_file(), target="p100", objective=objective)
    assert result.recipe.precision.half != "bf16"
    assert result.recipe.precision != "tf32"
    assert statuses(result)["tf32"] == "unavailable"
    assert "no Tensor Cores" in " ".join(result.notes)


def test_the_memory_objective_picks_a_smaller_mode(model_file):
    result = tune(model_file(), target="a100", objective="memory")
    rated = (row for row in result.candidates if row.performance)
    memory = {row.precision: row.performance.memory_bytes for row in rated}
    assert memory[result.recipe.precision] < 0.95 * memory["fp32"]


def test_a_mode_that_the_hardware_lacks_is_not_swapped_for_another(model_file):
    with pytest.raises(autoprec.AutoprecError, match="cannot run tf32"):
        tune(model_file(), target="t4", precision="tf32")


def test_a_slow_mode_costs_two_steps(model_file, project):
    model = model_file("""
        import time

        def compute_loss(model, batch):
            logits = model(batch[0])
            if logits.dtype != torch.float32:
                with open("half-passes", "a") as log:
                    log.write(".")
                end = time.process_time() + 0.05
                while time.process_time() < end:
                    pass
            return F.cross_entropy(logits, batch[1])
    """)
    result = tune(model, device="cpu", pin="fused", keep=".")
    assert result.recipe == autoprec.Recipe()
    assert list(statuses(result).values()).count("slower") == 5
    assert len((project / "half-passes").read_text()) == 2 * 5


def test_an_eps_is_found_for_half_weights_and_checked_against_its_twin(cases, project):
    result = tune(cases / "image_caption.py", target="t4", precision="fp16-true", steps=60)
    assert result.recipe.repairs(autoprec.Recipe()) == ["eps"]
    assert result.evidence.paired_steps == 240
    assert any(line.startswith("Gap to fp32 with the same optimizer") for line in result.shown)


def test_a_pinned_knob_stays_and_the_refusal_points_to_fp32_weights(cases, project):
    result = tune(cases / "image_caption.py", target="t4", precision="fp16-true", pin="eps")
    assert (result.status, result.recipe, result.baseline) == ("none", None, None)
    assert "fp32 weights" in result.summary
    assert not list(project.glob("reports/*/baseline.yaml"))


def test_a_better_learning_rate_does_not_pay_for_precision_damage(cases, project):
    options, target = resolve_target(Options(target="a100"))
    with open_executor(cases / "gentle_sgd.py", options, target, Progress()) as executor:
        tester = RecipeTester(executor, autoprec.Recipe())
        damaged, sound = (
            tester.test(autoprec.Recipe(precision=mode, lr_scale=2), seed=0)
            for mode in ("bf16-true", "bf16-mixed")
        )
    assert damaged.run.losses[-1] < damaged.pair.reference.losses[-1]  # ahead of plain fp32
    assert damaged.failed
    assert damaged.verdict.reason.endswith("with equal settings")
    assert sound.verdict.status == "passed"  # so the rate itself is not what fails


def test_exploring_finds_no_recipe_for_updates_that_round_away(cases, project):
    options = {"target": "a100", "precision": "bf16-true", "pin": "small_updates", "trials": 12}
    result = tune(cases / "gentle_sgd.py", **options)
    assert result.status == "none"
    assert {trial.status for trial in result.trials} == {"failed"}


def test_divergence_is_mended_in_fp32_first_without_the_pinned_knob(cases, project):
    result = tune(
        cases / "progression_mlp.py", target="t4", precision="fp16-mixed", pin="lr", steps=60
    )
    assert result.findings[0].cause == "divergence"
    assert result.recipe.lr_scale == 1
    assert result.recipe.clip_norm or result.recipe.warmup_steps
    assert "fp32 diverges" in result.changes[0]


def test_without_learning_the_gradients_decide_and_the_output_says_so(model_file):
    model = model_file(
        "def build_optimizer(model): return torch.optim.SGD(model.parameters(), lr=0)"
    )
    result = tune(model, target="t4", precision="fp16-mixed")
    assert (result.status, result.evidence.gap) == ("recommended", None)
    assert 0 < result.evidence.gradient_error < 0.01
    assert "rests on the gradients, since fp32 hardly learns" in result.summary
    assert "errors that add up" in result.shown[-1]


def test_the_users_clipping_is_in_the_recipe_and_is_no_change(model_file):
    result = tune(model_file(), target="a100", precision="bf16-mixed", clip_norm=0.5, accumulate=2)
    assert result.recipe.clip_norm == 0.5
    assert not any("clip" in change for change in result.changes)
    assert result.curves.reference.recipe.clip_norm == 0.5


def test_exploring_fills_the_study_repeatably_and_changes_nothing_needlessly(model_file):
    options = {
        "target": "a100",
        "precision": ["fp16-mixed", "bf16-mixed"],
        "trials": 8,
        "pin": "lr",
    }
    first, second = (tune(model_file(), **options) for _ in range(2))
    assert first.trials == second.trials
    assert first.recipe.repairs(autoprec.Recipe()) == []
    assert (first.recipe.precision, first.recipe.autocast_cache) == ("bf16-mixed", True)
    assert {trial.recipe.lr_scale for trial in first.trials} == {1.0}
    storage = optuna.storages.JournalStorage(JournalFileBackend(second.study))
    trials = optuna.load_study(study_name=None, storage=storage).trials
    assert len(trials) == 8
    assert {"precision", "eps", "clip_norm"} <= {name for trial in trials for name in trial.params}


def test_the_saved_scale_needs_no_skips(model_file):
    model = model_file(
        "def compute_loss(model, batch): return 200 * F.cross_entropy(model(batch[0]), batch[1])"
    )
    result = tune(model, target="t4", precision="fp16-mixed")
    assert result.recipe.loss_scale.init < 65536
    assert result.curves.candidate.skips == 0
    assert result.findings == ()


def test_a_new_baseline_says_how_it_differs_from_the_old(model_file):
    tune(model_file(), target="a100", precision="bf16-mixed")
    result = tune(model_file(), target="a100", precision="fp16-mixed")
    assert "precision: bf16-mixed -> fp16-mixed" in result.replaced


@pytest.mark.gpu
def test_a_real_gpu_finds_the_same_repair(cases, project):
    result = tune(cases / "sensor_events.py", device="cuda", precision="fp16-mixed", steps=60)
    assert result.recipe.keep_fp32 == ("blocks.0.attn",)
    assert result.evidence.performance.memory_source == "measured"
    assert autoprec.check(progress=False).status == "passed"
