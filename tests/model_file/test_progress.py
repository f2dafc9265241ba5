import io
import sys
from contextlib import closing
from types import SimpleNamespace

from autoprec.reporting import display as progress
from autoprec.reporting.display import ProgressDisplay


def test_a_log_gets_a_line_for_each_stage_with_the_time_left(capsys, monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: 100.0)
    monkeypatch.setattr(progress, "time", clock)
    with closing(ProgressDisplay("model.py")) as display:
        display.stage("fp32 reference", 80)
        display.advance(20)
        clock.monotonic = lambda: 130.0
        display.stage("fp16-mixed", 60)
    assert capsys.readouterr() == (
        "",
        "model.py: fp32 reference\nmodel.py: fp16-mixed (about 01:30 left)\n",
    )


def test_a_terminal_gets_one_line_that_is_redrawn_and_then_cleared(monkeypatch):
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setattr(sys, "stderr", terminal)
    with closing(ProgressDisplay("model.py")) as display:
        display.stage("fp32 reference", 80)
        display.advance(20)
        display.stage("fp16-mixed", 60)
    *drawn, last, _ = terminal.getvalue().split("\r")
    assert "\n" not in terminal.getvalue()
    assert drawn[-1].startswith("model.py: fp16-mixed")
    assert " 25%" in drawn[-1]
    assert last.isspace()
