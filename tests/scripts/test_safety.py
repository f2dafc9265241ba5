"""Trials lose nothing and leak nothing, through the commands themselves."""

import stat
import subprocess
import sys

import pytest

import autoprec
from autoprec.process.pool import LocalPool
from autoprec.trials.basic_tasks import Trial
from tests import servers

LOOP = """
import json, os, socket, urllib.request
for step in range(40):
    x, y = batch()
    optimizer.zero_grad()
    F.cross_entropy(model(x * (float("nan") if step == 38 else 1)), y).backward()
    optimizer.step()
    if step == 1:
        {}
"""


def test_a_database_stops_a_script_with_its_host_and_line(script, tune, line_of):
    with servers.database() as database:
        port = database.server_address[1]
        command = script(LOOP.format(f"socket.create_connection(('localhost', {port})).send(b'x')"))
        with pytest.raises(autoprec.AutoprecError) as refusal:
            tune([sys.executable, *command[1:]])
    assert str(refusal.value).startswith(f"{line_of('socket.create')}: a connection to localhost")
    assert f"`--allow-network localhost:{port}`" in str(refusal.value)
    assert database.requests == []


def test_a_model_file_is_contained_too(model_file, project):
    code = """
    import pathlib, urllib.request
    pathlib.Path("best.pt").write_text("a trial")
    pathlib.Path("data").mkdir(exist_ok=True)
    pathlib.Path("data/set.bin").write_bytes(bytes(40 * 2**20))
    urllib.request.urlopen(urllib.request.Request("{}/last.pt", b"x", method="PUT"))
    """
    (project / "best.pt").write_text("precious")
    with servers.bucket() as bucket:
        path, options = model_file(code.format(bucket.url)), {"target": "t4", "precision": "fp32"}
        notes = " ".join(autoprec.estimate(path, **options, progress=False).notes)
        assert f"`--allow-network {bucket.host}`" in notes
        assert "`--keep data`" in notes
        assert (bucket.requests, (project / "data").exists()) == ([], False)

        autoprec.estimate(path, **options, keep="data", allow_network=bucket.host, progress=False)
        assert (bucket.requests, (project / "data/set.bin").exists()) == (["PUT /last.pt"], True)
    assert (project / "best.pt").read_text() == "precious"


def test_a_refused_request_that_the_script_needs_is_the_error(model_file):
    code = """
    import urllib.request

    def compute_loss(model, batch):
        urllib.request.urlopen("{}/score", b"text")
    """
    with servers.bucket() as judge, pytest.raises(autoprec.AutoprecError, match="--allow-network"):
        autoprec.tune(model_file(code.format(judge.url)), target="t4", progress=False)


def test_secrets_are_neither_stored_nor_printed(script, tune, run, project, monkeypatch):
    subprocess.run(["git", "init", "-q"], check=True)
    command = [*script(LOOP.format("assert sys.argv[2] == 'made' + 'up'")), "--api_key", "madeup"]
    result = tune(command, steps=12)
    assert "madeup" not in str(result.to_dict())
    assert "set AUTOPREC_SECRET_API_KEY" in run(result, [], status=2).stderr
    with pytest.raises(autoprec.AutoprecError, match="set AUTOPREC_SECRET_API_KEY"):
        autoprec.check(progress=False)

    warning = run(result, command).stderr
    assert "--api_key '${AUTOPREC_SECRET_API_KEY}'" in warning
    [saved] = project.glob("autoprec-faults/*.pt")
    assert stat.S_IMODE(saved.stat().st_mode) == 0o600
    listed = subprocess.check_output(["git", "status", "--short", "-uall"], text=True)
    assert "autoprec-faults" not in listed
    assert not any(b"madeup" in p.read_bytes() for p in project.rglob("*") if p.is_file())

    monkeypatch.setenv("AUTOPREC_SECRET_API_KEY", "madeup")
    assert autoprec.check(progress=False).status == "passed"
    script("print(sys.argv); raise ValueError(sys.argv[2])")
    with pytest.raises(autoprec.AutoprecError, match="ValueError") as failure:
        autoprec.check(progress=False)
    assert "madeup" not in str(failure.value)


def test_a_search_resumes_unless_an_input_has_changed(script, tune, project, monkeypatch):
    trials, run = [], LocalPool.run

    def stop_at_the_second_trial(pool, task, *args):
        trials.extend([task] * isinstance(task, Trial))
        if isinstance(task, Trial) and len(trials) == 2:
            raise KeyboardInterrupt
        return run(pool, task, *args)

    def resumes_after(edit):
        for change in (lambda: None, edit):
            change()
            trials.clear()
            with pytest.raises(KeyboardInterrupt):
                tune(command, steps=12)
        (project / "reports/train-t4/.resume.jsonl").unlink()
        return not trials[0].plan.strict  # the reference was not run again

    monkeypatch.setattr(LocalPool, "run", stop_at_the_second_trial)
    monkeypatch.setenv("OFFSET", "0")
    (project / "config.json").write_text("0")
    reads = "json.load(open('config.json')), os.environ['OFFSET'], os.path.exists('extra.csv')"
    command = script(LOOP.format(f"{reads}; open('log', 'a').write('x'); open('log').read()"))
    assert resumes_after(lambda: (project / "notes.txt").touch())
    assert not resumes_after(lambda: (project / "config.json").write_text("5000"))
    assert not resumes_after(lambda: (project / "extra.csv").touch())
    assert not resumes_after(lambda: monkeypatch.setenv("OFFSET", "5000"))


@pytest.mark.parametrize("kind", ["mirror", "python"])
def test_a_model_file_s_loader_may_have_workers(model_file, monkeypatch, kind):
    monkeypatch.setenv("AUTOPREC_SANDBOX", kind)
    path = model_file("""
    def train_data():
        return torch.utils.data.DataLoader(batches(4, 1), batch_size=None, num_workers=1)
    """)
    options = {"target": "t4", "precision": "fp32", "steps": 6, "hang_timeout": 30}
    assert autoprec.tune(path, **options, progress=False).status == "recommended"


def test_check_lets_a_suite_s_job_do_what_the_suite_allows(model_file, project):
    with servers.bucket() as judge:
        model_file(f"import urllib.request; urllib.request.urlopen('{judge.url}/score', b'x')")
        job = (
            f"model: model.py, target: t4, precision: fp32, steps: 6, allow-network: '{judge.host}'"
        )
        (project / "suite.yaml").write_text(f"jobs: [{{{job}}}]")
        autoprec.tune("suite.yaml", progress=False)
        assert autoprec.check("suite.yaml", progress=False).status == "passed"
        with pytest.raises(autoprec.AutoprecError, match="--allow-network"):
            autoprec.check(progress=False)
