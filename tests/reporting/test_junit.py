from xml.etree.ElementTree import fromstring

from autoprec.jobs.results import BaselineCheck, Check, CheckResult, worst_status
from autoprec.reporting.junit import junit_xml
from autoprec.verdict.findings import Finding


def row(name, status, **fields):
    return Check(baseline="b", name=name, status=status, **fields)


def parsed(*baselines):
    result = CheckResult(
        status=worst_status(baselines),
        checks=(),
        findings=(),
        baselines=baselines,
        training_steps=0,
    )
    return fromstring(junit_xml(result).encode("utf-8"))


def outcomes(suite):
    return {case.get("name"): [part.tag for part in case] for case in suite.iter("testcase")}


def test_only_a_passed_check_is_a_passed_case():
    rows = (
        row("finite", "passed"),
        row("headroom", "failed", saved=23, now=1.5, limit=2, unit="times", bound="at least"),
        row("gap", "inconclusive", reason="fp32 hardly learns"),
        row("speed-up", "skipped", now=2, unit="times", estimated=True, reason="no gate"),
    )
    root = parsed(
        BaselineCheck(
            baseline="a.yaml",
            status="failed",
            numerics="emulated",
            checks=rows,
            findings=(Finding(cause="overflow", message="mm reaches 70,000."),),
            mend="autoprec tune a.py",
            seconds=1.5,
        ),
        BaselineCheck(baseline="b.yaml", status="passed", checks=rows[:1], seconds=2),
    )
    first, second = root
    assert outcomes(first) == {
        "finite": [],
        "headroom": ["failure"],
        "gap": ["error"],
        "speed-up": ["skipped"],
    }
    assert (second.get("name"), outcomes(second)) == ("b.yaml", {"finite": []})
    tallies = ("tests", "failures", "errors", "skipped", "time")
    assert [first.get(name) for name in tallies] == ["4", "1", "1", "1", "1.500"]
    assert [root.get(name) for name in tallies] == ["5", "1", "1", "1", "3.500"]
    failure = first.find(".//failure")
    assert failure.get("message") == "failed (saved 23x, now 1.50x, limit >= 2.00x)"
    assert "mm reaches 70,000." in failure.text
    assert "autoprec tune a.py" in failure.text
    assert first.find(".//skipped").get("message") == "skipped: no gate (estimated: now 2.00x)"
    assert first.find(".//property[@name='numerics']").get("value") == "emulated"


def test_a_baseline_with_no_verdict_is_an_error_though_no_row_says_so():
    rows = (row("memory", "passed"), row("gap", "skipped", reason="the budget ran out"))
    root = parsed(
        BaselineCheck(baseline="a.yaml", status="inconclusive", checks=rows),
        BaselineCheck(baseline="b.yaml", status="error", error="b.yaml:3: a merge conflict"),
    )
    assert [suite.get("errors") for suite in root] == ["1", "1"]
    assert [error.get("message") for error in root.iter("error")] == [
        "inconclusive: the budget ran out",
        "error: b.yaml:3: a merge conflict",
    ]


def test_any_text_gives_well_formed_xml():
    text = '<a b="c">&amp; ]]> é\n\x1b[31m\0\uffff\udc80'
    baseline = BaselineCheck(baseline="a", status="error").replace(baseline=text, error=text)
    [suite] = parsed(baseline)
    spelt = '<a b="c">&amp; ]]> é\n' + r"\x1b[31m\x00\uffff\udc80"
    assert suite.get("name") == spelt
    assert suite.find(".//error").get("message") == f"error: {spelt}"
