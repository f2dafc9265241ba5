"""Tuning and checking plain loops."""

import shlex
import subprocess
import sys
import textwrap

import pytest

import autoprec
from autoprec.core.errors import OutOfTime
from autoprec.jobs.baseline import load_baseline
from autoprec.reporting.text import tune_text
from autoprec.trials.basic_tasks import Trial

OWN_AMP = """
scaler = torch.amp.GradScaler("cuda")
model.cuda()
for step in range(1000):
    for group in optimizer.param_groups:
        group["lr"] = 5e-3 * min(1, (step + 1) / 2000)
    for _ in range(2):
        x, y = batch()
        with torch.autocast("cuda", torch.bfloat16):
            loss = F.cross_entropy(model(x.cuda()), y.cuda()) / 2
        scaler.scale(loss).backward()
    scaler.unscale_(optimizer)
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
    if step % 10 == 0:
        torch.save(model.state_dict(), "ckpt.pt")
"""


@pytest.fixture
def starts(monkeypatch, tmp_path_factory):
    """The options with which COUNTED notes each start of a script, and how many there were."""
    folder = tmp_path_factory.mktemp("starts")
    monkeypatch.setenv("STARTS", str(folder))
    return {"keep": [str(folder)]}, lambda: len(list(folder.iterdir()))


COUNTED = """
import os, tempfile
tempfile.mkdtemp(dir=os.environ["STARTS"])
"""


def test_a_script_with_its_own_amp_is_tuned_checked_and_left_alone(script, tune, project, starts):
    command, (options, count) = script(COUNTED + OWN_AMP), starts
    (project / "ckpt.pt").write_text("a week of training")
    result = tune(command, **options)

    assert count() == 3
    assert (result.status, result.recipe.keep_fp32) == ("recommended", ())
    assert 0 < result.evidence.gradient_error < 0.01
    assert abs(result.evidence.gap) < 0.01
    [today] = [row for row in result.candidates if row.today]
    assert (today.precision, today.status) == ("bf16-mixed", "today")
    assert result.speedup_over_today == pytest.approx(result.speedup / today.performance.speedup)
    assert "the script's own bf16-mixed" in result.summary
    failed = today.replace(status="failed", reason="NaN", today=False)
    assert "failed: NaN" in tune_text(result.replace(candidates=(*result.candidates, failed)))
    assert any("to reach a rate of 0.005" in note for note in result.notes)

    saved = load_baseline(project / result.baseline).script
    assert (saved.command, saved.folder) == (tuple(command), "../..")
    assert autoprec.check(strict=True, progress=False).status == "passed"
    assert (project / "ckpt.pt").read_text() == "a week of training"
    assert {path.name for path in project.iterdir()} == {"train.py", "ckpt.pt", "reports"}

    script(OWN_AMP.replace("x, y = batch()", "x, y = batch(); x *= 1e5"))
    [checked] = autoprec.check(progress=False).baselines
    assert (checked.status, checked.findings[0].module) == ("failed", "0")
    assert checked.mend.endswith(f"--out reports/train-t4 -- {shlex.join(command)}")


def test_a_short_script_whose_warm_up_never_ends_says_both(script, tune):
    loop = """
    for step in range(14):
        optimizer.param_groups[0]["lr"] = 1e-2 * ((step + 1) / 100) ** 0.5
        x, y = batch()
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
    """
    result = tune(script(loop))
    assert (result.status, result.evidence.paired_steps) == ("recommended", 14)
    assert "ends after 14 of the 30 steps" in result.summary
    assert "its peak was not tested" in result.summary


def test_divergence_at_the_peak_of_a_long_warm_up_is_found(script, tune):
    set_up = """
    model = nn.Sequential(nn.Linear(16, 32), nn.Linear(32, 4))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.9)
    """
    loop = """
    for step in range(5000):
        optimizer.param_groups[0]["lr"] = 0.9 * min(1, (step + 1) / 2000)
        x, y = batch()
        optimizer.zero_grad()
        F.mse_loss(model(3 * x), F.one_hot(y, 4).float()).backward()
        optimizer.step()
    """
    result = tune(script(loop, set_up))
    assert result.findings[0].cause == "divergence"


def test_bad_data_is_blamed_though_the_script_exits_at_a_nan(script, tune):
    loop = """
    for step in range(1000):
        x, y = batch()
        x[3, 5] = float("nan") if step == 7 else 0
        loss = F.cross_entropy(model(x), y)
        if not loss.isfinite():
            sys.exit(1)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    """
    result = tune(script(loop))
    assert result.status == "none"
    assert (result.findings[0].cause, result.findings[0].sample) == ("bad-data", 3)


@pytest.mark.parametrize("mode", ["bf16-mixed", "fp16-master", "bf16-true", "tf32"])
def test_each_mode_passes_a_healthy_script(script, tune, mode):
    result = tune(script(), mode)
    assert (result.status, result.recipe.precision) == ("recommended", mode)
    assert result.evidence.performance.reduced_share == 1


@pytest.mark.slow
def test_a_script_is_timed_on_a_real_device(script):
    result = autoprec.tune(script(), precision="bf16-mixed", device="cpu", steps=30, progress=False)
    assert (result.status, result.speed_source) == ("recommended", "measured")
    low, high = result.evidence.performance.speedup_interval
    assert low <= result.speedup <= high


@pytest.mark.slow
def test_a_suite_and_two_workers_give_the_same_answer(script, tune, project, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # workers share the cores, which changes rounding
    alone = tune(script(), out="alone")
    (project / "suite.yaml").write_text(
        "defaults: {target: t4, precision: fp16-mixed, steps: 30, workers: 2}\n"
        f"jobs:\n  - command: {shlex.join(script())}\n"
    )
    [job] = autoprec.tune("suite.yaml", progress=False).jobs
    assert (job.name, job.result.evidence) == ("train", alone.evidence)
    assert autoprec.check("suite.yaml", progress=False).status == "passed"


def test_a_batch_that_fp16_cannot_hold_is_blamed_at_the_model_s_call(script, line_of):
    command = script(OWN_AMP.replace("x, y = batch()", "x, y = batch(); x *= 1e5"))
    result = autoprec.diagnose(
        command, precision="fp16-master", target="t4", steps=12, progress=False
    )
    assert result.findings[0].source == line_of("model(x.cuda())")
    assert result.fix.keep_fp32 == ("0",)


@pytest.mark.slow
def test_an_interrupted_search_resumes_unless_the_script_has_changed(script, tune, monkeypatch):
    from autoprec.process.pool import LocalPool

    trials, run = [], LocalPool.run

    def stop_at_the_third_trial(pool, task, *args):
        if isinstance(task, Trial):
            trials.append(task)
            if len(trials) == 3:
                raise KeyboardInterrupt
        return run(pool, task, *args)

    monkeypatch.setattr(LocalPool, "run", stop_at_the_third_trial)
    for edit, trials_after in [("", 1), ("# edited", 3)]:
        trials.clear()
        with pytest.raises(KeyboardInterrupt):
            tune(script(OWN_AMP))
        assert tune(script(OWN_AMP + edit)).status == "recommended"
        assert len(trials) == 3 + trials_after


@pytest.mark.slow
def test_the_budget_ends_a_script_in_the_middle_of_a_trial(script, tune, project):
    stuck = "    if step == 20 and WHEN:\n        __import__('time').sleep(1e4)\n"
    with pytest.raises(OutOfTime, match="in the script's first start"):
        tune(script(OWN_AMP + stuck.replace("WHEN", "True")), budget=8)
    hook = "sizes = set(); model[0].register_forward_hook(lambda *c: sizes.add(c[2].itemsize))"
    result = tune(script(hook + OWN_AMP + stuck.replace("WHEN", "2 in sizes")), budget=20)
    assert (result.status, result.baseline) == ("inconclusive", None)
    assert {path.name for path in project.iterdir()} == {"train.py", "reports"}


@pytest.mark.slow
def test_the_report_and_the_pytest_plugin_take_a_script(script, tune, project):
    result = tune([*script(), "--note=<b>&"])
    page = (project / result.baseline).with_name("report.html").read_text(encoding="utf-8")
    assert "--note=&lt;b&gt;&amp;" in page
    assert "autoprec run" in page
    words = [sys.executable, "-m", "pytest", "--autoprec", "-p", "no:cacheprovider"]
    assert "1 passed" in subprocess.run(words, capture_output=True, text=True).stdout


def test_a_script_that_is_faster_without_its_own_compile_is_told_to_remove_it(
    script, tune, monkeypatch
):
    monkeypatch.setattr("autoprec.search.ranking.NOISE", 100.0)  # so that plain fp32 wins
    set_up = """
        model = torch.compile(network())
        optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)
    """
    result = tune(script(set_up=set_up), "fp32")
    assert not result.recipe.compile
    assert "once you remove that call" in result.summary
    assert any("No recipe turns that call off" in note for note in result.notes)


def test_a_repair_takes_one_more_start(script, tune, starts):
    loop = COUNTED + textwrap.dedent("""
    for step in range(1000):
        x, y = batch()
        optimizer.zero_grad()
        F.cross_entropy(model(x * 1e5), y).backward()
        optimizer.step()
    """)
    options, count = starts
    assert tune(script(loop), steps=12, **options).recipe.keep_fp32
    assert count() == 4


def test_a_gradient_penalty_on_a_checkpointed_model_passes(script, tune):
    loop = """
    from torch.utils.checkpoint import checkpoint
    model.forward = lambda x: checkpoint(nn.Sequential.forward, model, x, use_reentrant=False)
    for step in range(1000):
        x, y = batch()
        loss = F.cross_entropy(model(x.requires_grad_()), y)
        (slope,) = torch.autograd.grad(loss, x, create_graph=True)
        optimizer.zero_grad()
        (loss + slope.square().sum()).backward()
        optimizer.step()
    """
    result = tune(script(loop), steps=12)
    assert (result.status, result.recipe.keep_fp32) == ("recommended", ())


def test_generation_that_reaches_the_loss_only_as_tokens_is_said_to_be_left_out(script, line_of):
    loop = """
    for step in range(1000):
        x, _ = batch()
        with torch.no_grad():
            y = [model(x[i : i + 8]).argmax(1).tolist() for i in range(0, 32, 8)]
        optimizer.zero_grad()
        F.cross_entropy(model(x), torch.tensor(y).flatten()).backward()
        optimizer.step()
    """
    result = autoprec.estimate(script(loop), target="t4", precision="fp16-mixed", progress=False)
    wanted = f"leave out 4 calls of a model between two updates (as at {line_of('argmax')})"
    assert any(wanted in note for note in result.notes)
