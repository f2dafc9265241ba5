import shutil
import subprocess
import sys
from importlib.metadata import entry_points

import pytest

import autoprec.regression.check  # now, because pytester unloads what an inner run imports
from autoprec import api
from autoprec.jobs.results import BaselineCheck, CheckResult

pytest_plugins = ["pytester"]

PLUGIN = "autoprec.integrations.pytest_plugin"


@pytest.fixture
def repository(pytester, monkeypatch, pytestconfig):
    """A project whose tests do not reach reports/. Other installed plugins stay out of it."""
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setenv("PYTHONPATH", str(pytestconfig.rootpath))
    pytester.makeini(f"[pytest]\ntestpaths = tests\naddopts = -p {PLUGIN} --strict-markers")
    pytester.makepyfile(**{"tests/test_own": "def test_own(): pass"})
    return pytester


def add(repository, folder, text="# Written by `autoprec tune`.\n"):
    path = repository.path / folder / "baseline.yaml"
    path.parent.mkdir(parents=True)
    path.write_text(text)


def collected(repository, *arguments):
    run = repository.inline_run("--collect-only", "--autoprec", *arguments)
    items = run.getcall("pytest_collection_finish").session.items
    return sorted(item.nodeid.removesuffix("/baseline.yaml::check") for item in items)


def test_the_installed_plugin_does_nothing_without_its_flag(pytester, monkeypatch):
    if not entry_points(group="pytest11", name="autoprec"):
        pytest.skip("autoprec is not installed")
    add(pytester, "reports/a")
    pytester.makepyfile(
        f"""
        import sys

        def test_light():
            assert "{PLUGIN}" in sys.modules
            assert not {{"torch", "pydantic", "yaml", "autoprec.api"}} & set(sys.modules)
        """
    )
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    pytester.runpytest_subprocess("-p", "autoprec").assert_outcomes(passed=1)


def test_each_baseline_is_collected_once(repository):
    add(repository, "reports/a")
    add(repository, "reports/b", "")
    add(repository, "tests/saved")
    add(repository, "tests/hydra", "lr: 0.1\n")
    everything = ["reports/a", "reports/b", "tests/saved", "tests/test_own.py::test_own"]
    assert collected(repository) == everything
    assert collected(repository, "-o", "testpaths=") == everything
    assert collected(repository, "-o", "testpaths=", "-o", "norecursedirs=reports") == everything
    assert collected(repository, ".", "reports", "reports/a/baseline.yaml") == everything
    assert collected(repository, "reports/a") == ["reports/a"]
    assert collected(repository, "-m", "autoprec", "--ignore=reports/b") == everything[::2]


@pytest.mark.parametrize(
    ("arguments", "advice"), [((), "autoprec tune"), (("tests",), "name reports/ too")]
)
def test_finding_no_baseline_is_an_error(repository, arguments, advice):
    result = repository.runpytest("--autoprec", *arguments)
    assert result.ret == pytest.ExitCode.INTERRUPTED
    assert advice in result.stdout.str()


def test_inconclusive_fails(repository, monkeypatch):
    unsure = BaselineCheck(baseline="a", status="inconclusive", precision="fp16", hardware="T4")
    answer = CheckResult(
        status="inconclusive", checks=(), findings=(), baselines=(unsure,), training_steps=0
    )
    monkeypatch.setattr(api, "check", lambda *paths, **options: answer)
    add(repository, "reports/a")
    result = repository.runpytest("--autoprec")
    result.assert_outcomes(passed=1, failed=1)
    assert "a (fp16-mixed on the T4): inconclusive" in result.stdout.str()


@pytest.mark.slow
def test_real_baselines_pass_and_fail_with_their_reasons(repository, model_file, project):
    good = model_file("def evaluate(model, batches): return 1.0", name="good/model.py")
    options = {"target": "t4", "precision": "fp16-mixed", "steps": 12, "progress": False}
    assert autoprec.tune(good, out=good.parent / "saved", **options).status == "recommended"
    model_file(name="good/model.py")  # with no score to check
    shutil.copytree(good.parent, project / "bad")
    overflow = """
        def compute_loss(model, batch):
            return F.cross_entropy(model(batch[0]) * 1e6 / 1e6, batch[1])
        """
    model_file(overflow, name="bad/model.py")
    (project / "broken").mkdir()
    (project / "broken" / "baseline.yaml").write_text("# autoprec\n<<<<<<< HEAD\n")

    words = [sys.executable, "-m", "pytest", "-p", PLUGIN, "--autoprec", "."]
    done = subprocess.run(words, cwd=project, capture_output=True, text=True, timeout=300)
    assert done.returncode == 1
    pytest.LineMatcher(done.stdout.splitlines()).fnmatch_lines(
        [
            "bad*baseline.yaml (fp16-mixed on the Tesla T4, emulated): failed",
            "finite*failed*",
            "*overflow in fp16-mixed: *model.py:*",
            "*autoprec tune bad*model.py --target t4 *",
            "broken*baseline.yaml:2: an unresolved merge conflict",
            "*autoprec: not checked*",
            "good/saved/baseline.yaml::check: metric-drop: evaluate() is no longer defined",
            "*2 failed, 1 passed*",
        ]
    )
    assert "Traceback" not in done.stdout

    strict = repository.runpytest("-p", PLUGIN, "--autoprec-strict", good.parent)
    strict.assert_outcomes(failed=1)
    assert "not checked (--strict)" in strict.stdout.str()
