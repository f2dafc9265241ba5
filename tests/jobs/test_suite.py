import textwrap
from pathlib import Path

import pytest

from autoprec.core.errors import AutoprecError
from autoprec.jobs.suite import BrokenJob, SuiteJob, is_suite, load_suite
from autoprec.recipes.modes import Mode


@pytest.fixture
def load(project):
    def load(text, **overrides):
        path = project / "ci" / "suite.yaml"
        path.parent.mkdir(exist_ok=True)
        path.write_text(textwrap.dedent(text).lstrip("\n"), "utf-8")
        return load_suite(path, overrides)

    return load


def test_the_command_line_beats_a_job_which_beats_the_defaults(load):
    first, second = load(
        """
        defaults: {target: t4, steps: 100, tolerance: 2%, seed: 1}
        jobs:
          - {model: a.py}
          - {model: b.py, steps: 60, target: null, precision: 16-mixed, Clip-Norm: 1e-1, seed: 2}
        """,
        seed=7,
    )
    shared = {"tolerance": 0.02, "seed": 7}
    assert first.options.model_dump(exclude_defaults=True) == shared | {
        "target": "t4",
        "steps": 100,
    }
    assert second.options.model_dump(exclude_defaults=True) == shared | {
        "precision": (Mode.FP16_MIXED,),
        "clip_norm": 0.1,
    }


def test_paths_are_relative_to_the_suite_with_either_separator(load, project):
    [job] = load(
        r"""
        defaults: {checkpoint: weights\last.pt}
        jobs:
          - model: ..\modèles\net.py
            out: ../results/net
        """
    )
    assert (job.name, job.model) == ("net", project / "modèles" / "net.py")
    assert Path(job.options.checkpoint) == project / "ci" / "weights" / "last.pt"
    assert Path(job.options.out) == project / "results" / "net"


def test_a_shared_out_holds_the_jobs_folders(load, project):
    jobs = "jobs: [{model: a.py}]"
    assert load(jobs)[0].reports == Path("reports")
    [job] = load("defaults: {out: saved}\n" + jobs)
    assert (job.reports, job.options.out) == (project / "ci" / "saved", None)
    assert load("defaults: {out: saved}\n" + jobs, out="mine")[0].reports == Path("mine")


def test_no_two_jobs_share_a_folder(load):
    jobs = load(
        """
        defaults: {target: t4}
        jobs:
          - {model: vision/model.py}
          - {model: text/model.py}
          - {model: vision/model.py, target: a100}
          - {model: other.py, name: MODEL, target: T4, device: cpu}
          - {model: model.py}
          - {model: a.py, out: same}
          - {model: b.py, out: ./same}
        """
    )
    assert [job.name for job in jobs if isinstance(job, SuiteJob)] == [
        "model",
        "text-model",
        "model",
        "a",
    ]
    # The fifth is not named after the suite's folder, which may be the checkout itself.
    assert [job.error.split("suite.yaml:")[1] for job in jobs if isinstance(job, BrokenJob)] == [
        "6: an earlier job has the same name and target; give this one a `name`",
        "7: an earlier job has the same name and target; give this one a `name`",
        "9: an earlier job has the same `out`",
    ]


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ("{model: b.py, stpes: 9}", "unknown key 'stpes' (did you mean 'steps'?)"),
        ("{modle: b.py}", "did you mean 'model'?"),
        ("{name: b}", "'model' is missing"),
        ("{model: b.py, steps: }", "'steps' has no value"),
        ("{model: b.py, precision: [fp8]}", "'fp8' is not a precision mode"),
        ("{model: b.py, name: ../up}", "cannot be part of a folder's name"),
        (r'{model: "models\tiny.py"}', "write paths with /"),
        (r'{model: b.py, checkpoint: "runs\0.pt"}', "write paths with /"),
        ("b.py", "should be a mapping"),
    ],
)
def test_a_broken_job_is_reported_at_its_line_and_spares_the_rest(load, entry, cause):
    first, broken, last = load(f"jobs:\n- model: a.py\n- {entry}\n- model: c.py\n")
    assert (first.model.name, last.model.name) == ("a.py", "c.py")
    assert "suite.yaml:3: " in broken.error
    assert cause in broken.error


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("jobs: []", ":1: there are no jobs"),
        ("defaults: {}\njob: [{model: a.py}]", r":2: unknown key 'job' \(did you mean 'jobs'"),
        ("jobs: [{model: a.py}]\ndefaults: {steps: 2}", ":2: defaults.steps should be greater"),
        ("jobs:\n- model: a.py\n  model: b.py", ":3: 'model' is repeated"),
        ("format: 1\nrecipe: {}", ":2: this is a baseline"),
    ],
)
def test_a_broken_suite_is_refused(load, text, message):
    with pytest.raises(AutoprecError, match=message):
        load(text)


def test_a_suite_is_known_by_its_keys_and_not_its_name(project):
    (project / "baseline.yaml").write_text("Jobs: []")
    (project / "suite.yaml").write_text("format: 1")
    assert is_suite(project / "baseline.yaml")
    assert not is_suite(project / "suite.yaml")
    assert not is_suite(project)


def test_a_word_of_a_command_that_reads_as_null_is_named(tmp_path):
    (tmp_path / "suite.yaml").write_text("jobs:\n- command: [python, train.py, --resume, none]\n")
    [job] = load_suite(tmp_path / "suite.yaml", {})
    assert "suite.yaml:2: command: a word such as none" in job.error
