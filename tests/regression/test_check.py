import shlex
import shutil
import subprocess
import sys

import pytest
import yaml

import autoprec
from autoprec.cost.prediction import ESTIMATOR
from autoprec.hardware.catalogue import find_gpu
from autoprec.jobs.baseline import load_baseline, save_baseline
from autoprec.regression.gates import Gates, Observed
from autoprec.search.tester import RecipeResult
from autoprec.verdict.judge import Verdict
from autoprec.verdict.measures import Pair
from autoprec.verdict.runs import Run
from benchmarks.edits import HARMLESS, REGRESSIONS, reseeded
from tests.conftest import CASES


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """A project folder for each case, tuned once."""
    projects = {}

    def project_of(case):
        if case not in projects:
            folder = projects[case] = tmp_path_factory.mktemp(case)
            model = shutil.copy(CASES / f"{case}.py", folder / "model.py")
            out = folder / "reports" / "model-t4"
            autoprec.tune(model, target="t4", precision="fp16-mixed", out=out, progress=False)
        return projects[case]

    return project_of


@pytest.fixture
def checkout(tuned, project):
    def copy(case, edit=None):
        shutil.copytree(tuned(case), project, dirs_exist_ok=True)
        if edit:
            (project / "model.py").write_text(edit.apply((project / "model.py").read_text()))
        return project / "reports" / "model-t4" / "baseline.yaml"

    return copy


def check(*paths, **options):
    return autoprec.check(*paths, progress=False, **options)


def rows(result):
    return {row.name: row.status for row in result.checks}


def named(about):
    return next(edit for edit in REGRESSIONS if edit.about == about)


@pytest.mark.parametrize("edit", [e for e in REGRESSIONS if not e.native], ids=lambda e: e.about)
@pytest.mark.slow_after(3)
def test_a_regression_fails_on_its_own_row_and_leaves_the_baseline(checkout, edit):
    baseline = checkout(edit.case, edit)
    before = baseline.read_bytes()
    result = check()
    assert (result.status, rows(result)[edit.row]) == ("failed", "failed")
    assert result.baselines[0].mend.startswith("autoprec ")
    assert baseline.read_bytes() == before


@pytest.mark.parametrize("edit", [e for e in HARMLESS if not e.native], ids=lambda e: e.about)
@pytest.mark.slow_after(1)
def test_a_harmless_edit_passes(checkout, edit):
    checkout(edit.case, edit)
    assert check().status == "passed"


def test_a_pass_costs_one_paired_run_and_the_soak(checkout):
    evidence = load_baseline(checkout("next_token")).evidence
    result = check()
    counted, same_step = 2, 3 * 2  # each in the recipe and in fp32
    trained = 2 * evidence.paired_steps + evidence.soak_steps
    assert result.training_steps == trained + counted + same_step
    assert next(row.now for row in result.checks if row.name == "gap") == pytest.approx(
        evidence.gap, rel=1e-4
    )


def test_a_failure_comes_with_its_diagnosis_and_a_command_that_mends_it(checkout):
    checkout("next_token", named("a mask of -1e9"))
    result = check()
    assert (result.findings[0].module, result.findings[0].op) == ("attention", "masked_fill")
    assert "passed" not in {rows(result)[name] for name in ("gap", "headroom", "memory")}
    subprocess.run([sys.executable, "-m", *shlex.split(result.baselines[0].mend)], check=True)
    assert check().status == "passed"


def test_what_was_not_checked_is_skipped_and_strict_fails_it(checkout):
    baseline = checkout("digits_cnn")
    assert set(rows(check(strict=True)).values()) == {"passed"}
    as_if_measured_on(baseline, find_gpu("t4").describe().replace(name="An absent GPU"))
    assert rows(check())["speed-up"] == "skipped"
    strict = check(strict=True)
    assert (strict.status, rows(strict)["speed-up"]) == ("failed", "failed")


@pytest.mark.slow
def test_update_accepts_drift_but_not_a_recipe_that_fails(checkout):
    baseline = checkout("digits_cnn", named("a larger batch"))
    assert check().baselines[0].mend.startswith("autoprec check --update")
    assert check(update=True).baselines[0].updated
    assert check().status == "passed"

    before = checkout("digits_cnn", named("a NaN in the data")).read_bytes()
    assert check(update=True).status == "failed"
    assert baseline.read_bytes() == before


def test_a_verdict_that_fails_without_a_gap_still_fails_the_gate(checkout):
    baseline = load_baseline(checkout("digits_cnn"))
    run = Run(recipe=baseline.recipe, seed=0)
    verdict = Verdict(status="failed", reason="fp32 hardly learns with equal settings")
    now = Observed(paired=RecipeResult(baseline.recipe, verdict, Pair(run, run)), soak=run)
    statuses = {row.name: row.status for row in Gates("", baseline, now, against_saved=True)}
    assert statuses["gap"] == "failed"


def as_if_measured_on(path, hardware):
    saved = load_baseline(path)
    performance = saved.evidence.performance.replace(
        speed_source="measured", memory_source="measured"
    )
    changes = {
        "hardware": hardware,
        "numerics": "native",
        "options": saved.options.replace(target=None),
        "evidence": saved.evidence.replace(performance=performance),
        "versions": saved.versions.replace(torch="2.0.0"),
    }
    save_baseline(saved.replace(**changes), path)


@pytest.mark.slow
def test_a_baseline_from_an_absent_gpu_has_its_numerics_emulated(checkout):
    baseline = checkout("sensor_events")
    as_if_measured_on(baseline, find_gpu("t4").describe().replace(name="A GPU in no catalogue"))
    result = check()
    assert (result.status, result.baselines[0].numerics) == ("passed", "emulated")
    assert {name for name, status in rows(result).items() if status != "passed"} == {
        "memory",
        "speed-up",
    }
    assert any("torch changed from 2.0.0" in note for note in result.baselines[0].notes)
    with pytest.raises(autoprec.AutoprecError, match="run --update there"):
        check(update=True)


def test_hardware_that_cannot_be_emulated_is_never_a_pass(checkout):
    baseline = checkout("digits_cnn")
    as_if_measured_on(baseline, find_gpu("t4").describe().replace(name="An Instinct", kind="rocm"))
    result = check()
    assert (result.status, set(rows(result).values())) == ("inconclusive", {"skipped"})


def test_speed_is_gated_on_the_same_hardware_against_the_saved_ratio(model_file):
    result = autoprec.tune(
        model_file(), device="cpu", precision="bf16-mixed", steps=18, progress=False
    )
    path = model_file().parent / result.baseline
    saved = yaml.safe_load(path.read_text())
    for factor, status in [(100, "failed"), (0.01, "passed")]:
        saved["evidence"]["performance"]["speedup_interval"] = [factor * result.speedup] * 2
        path.write_text(yaml.safe_dump(saved, sort_keys=False))
        assert rows(check())["speed-up"] == status


@pytest.mark.slow
def test_a_baseline_that_knows_fewer_modes_keeps_its_speed_gate(model_file):
    options = {"device": "cpu", "precision": "bf16-mixed", "steps": 18, "progress": False}
    path = model_file().parent / autoprec.tune(model_file(), **options).baseline
    saved = yaml.safe_load(path.read_text())
    saved["evidence"]["performance"]["speedup_interval"] = [1000, 1000]
    del saved["hardware"]["precisions"]["fp16-true"]
    path.write_text(yaml.safe_dump(saved, sort_keys=False))
    assert rows(check())["speed-up"] == "failed"
    saved["hardware"]["precisions"]["bf16-mixed"] = "unavailable"  # another CPU of the same name
    path.write_text(yaml.safe_dump(saved, sort_keys=False))
    assert rows(check())["speed-up"] == "skipped"


def test_a_broken_entry_of_a_suite_does_not_stop_the_rest(model_file, project):
    model_file(name="vision/model.py")
    (project / "suite.yaml").write_text(
        "defaults: {target: t4, steps: 12}\n"
        "jobs:\n"
        "  - {model: missing.py}\n"
        "  - {name: half, model: vision/model.py, precision: [16-mixed]}\n"
        "  - {model: vision/model.py, stepz: 3}\n"
    )
    tuned = autoprec.tune("suite.yaml", progress=False)
    assert [job.status for job in tuned.jobs] == ["error", "recommended", "error"]
    assert "suite.yaml:5" in tuned.jobs[2].error
    checked = check("suite.yaml")
    assert [one.status for one in checked.baselines] == ["error", "passed", "error"]
    assert (tuned.status, checked.status) == ("error", "error")


def test_nothing_to_check_is_an_error(project):
    with pytest.raises(autoprec.AutoprecError, match="run `autoprec tune"):
        check()


def test_a_model_that_stopped_learning_is_not_accepted_in_silence(model_file):
    options = {"target": "t4", "precision": "fp32", "steps": 18, "progress": False}
    assert "hardly learns" not in autoprec.tune(model_file(), **options).summary
    stuck = model_file("""
        def build_optimizer(model):
            return torch.optim.SGD(model.parameters(), lr=0.0)
    """)
    result = autoprec.tune(stuck, **options)
    assert "fp32 hardly learns" in result.summary
    assert any(line.startswith("fp32's validation loss") for line in result.replaced)
    statuses = {row.name: row.status for row in autoprec.check(progress=False).checks}
    assert statuses["fp32-learning"] == "skipped"
    assert autoprec.check(strict=True, progress=False).status == "failed"


@pytest.mark.parametrize(
    ("edit", "failed"), [(None, set()), ("a score that falls in fp32 too", {"fp32-metric"})]
)
@pytest.mark.slow_after(1)
def test_a_baseline_of_format_1_is_checked_on_what_it_holds(project, edit, failed):
    model, baseline = project / "suites/cases/digits_cnn.py", project / "reports/old/baseline.yaml"
    for path in (model, baseline):
        path.parent.mkdir(parents=True)
    source = (CASES / model.name).read_text()
    model.write_text(named(edit).apply(source) if edit else source)
    shutil.copy(CASES.parents[1] / "tests/formats/1/digits_cnn.yaml", baseline)
    result = check(strict=True)
    assert result.status == ("failed" if failed else "passed")
    assert {row.name for row in result.checks if row.status == "failed"} == failed
    skipped = {row.name: row.reason for row in result.checks if row.status == "skipped"}
    assert skipped.keys() == {"step-time", "speed-up"}  # an earlier estimator made them
    assert all("check --update" in reason for reason in skipped.values())
    check(update=True)
    assert load_baseline(baseline).format == 3
    assert load_baseline(baseline).evidence.gradient_error > 0
    assert load_baseline(baseline).evidence.performance.estimator == ESTIMATOR


@pytest.mark.slow
def test_reseeding_a_chaotic_model_is_no_regression(project):
    source = (CASES.parent / "verdict" / "tabular_batchnorm.py").read_text()
    (project / "model.py").write_text(source)
    tuned = autoprec.tune("model.py", target="t4", precision="fp16-mixed", progress=False)
    losses = [tuned.evidence.fp32_final_loss]
    for number in range(3):
        (project / "model.py").write_text(reseeded(source, number))
        result = check(strict=True)
        assert result.status == "passed"
        losses += [row.now for row in result.checks if row.name == "fp32-final-loss"]
    assert len(set(losses)) == 4


def test_a_converged_model_gets_a_baseline_that_passes_strictly(project):
    model = CASES.parent / "verdict" / "converged_classifier.py"
    tuned = autoprec.tune(model, target="a100", precision="bf16-mixed", progress=False)
    assert (tuned.recipe, tuned.findings) == (
        autoprec.Recipe(precision="bf16-mixed", autocast_cache=True, fused_optimizer=True),
        (),
    )
    assert "has converged" in tuned.summary
    assert check(strict=True).status == "passed"


def test_a_huge_first_loss_does_not_pass_for_learning(model_file):
    model = model_file("""
        def build_model():
            hidden = nn.Linear(16, 128), nn.GELU(), nn.Linear(128, 128), nn.GELU()
            model = nn.Sequential(*hidden, nn.Linear(128, 4))
            # as it comes
            return model
    """)
    autoprec.tune(model, target="a100", precision="bf16-mixed", steps=18, progress=False)
    wide = "[nn.init.normal_(weight, std=0.5) for weight in model.parameters()]"
    model.write_text(model.read_text().replace("# as it comes", wide))
    statuses = rows(check())
    assert (statuses["fp32-learning"], statuses["fp32-final-loss"]) == ("passed", "failed")
