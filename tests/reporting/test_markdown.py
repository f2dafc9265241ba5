import re
from xml.etree.ElementTree import fromstring

import pytest

from autoprec.jobs.results import BaselineCheck, Check, CheckResult, worst_status
from autoprec.reporting.markdown import check_markdown
from autoprec.verdict.findings import Finding

MarkdownIt = pytest.importorskip("markdown_it").MarkdownIt

FINITE = Check(baseline="b", name="finite", status="passed", now=60)
SPEED = FINITE.replace(name="speed-up", status="skipped", estimated=True, reason="no gate")
GAP = FINITE.replace(name="gap", status="failed", saved=0, now=0.25, limit=0.01, unit="share")
PASSED = BaselineCheck(
    baseline="a.yaml",
    status="passed",
    precision="fp16-mixed",
    hardware="Tesla T4",
    numerics="emulated",
    checks=(FINITE, SPEED),
)
FAILED = PASSED.replace(
    baseline="b.yaml", status="failed", checks=(GAP,), mend="autoprec tune b.py"
)


def markdown(*baselines):
    return check_markdown(
        CheckResult(
            status=worst_status(baselines),
            checks=tuple(check for baseline in baselines for check in baseline.checks),
            findings=(),
            baselines=baselines,
            training_steps=0,
        )
    )


def rendered(*baselines):
    html = MarkdownIt().enable(["table", "strikethrough"]).render(markdown(*baselines))
    return fromstring(f"<body>{html}</body>")


def texts(page, path):
    return ["".join(part.itertext()).replace("\u200b", "") for part in page.findall(path)]


def test_trouble_comes_first_and_a_pass_owns_up_to_its_skips():
    unsure = PASSED.replace(baseline="c.yaml", status="inconclusive", checks=())
    page = rendered(PASSED, unsure, FAILED)
    assert texts(page, "h2") == ["❌ autoprec check: failed"]
    assert texts(page, "h3") == [
        "❌ b.yaml: failed",
        "❓ c.yaml: inconclusive",
        "✅ a.yaml: passed",
    ]
    assert texts(page, "p")[:2] == [
        "Baselines: 1 failed, 1 inconclusive, 1 passed. 1 check skipped.",
        "fp16-mixed on the Tesla T4, arithmetic emulated on the CPU.",
    ]
    assert texts(page, "table//td") == ["gap", "0.00%", "25%", "<= 1.00%", "❌ failed"]
    assert texts(page, "pre") == ["autoprec tune b.py\n"]
    assert texts(page, "details/summary") == ["1 skipped, 1 passed"]
    assert texts(page, "details//td")[5::4] == ["speed-up (estimated)", "⚪ skipped: no gate"]


@pytest.mark.parametrize(
    "text",
    [
        "a | b \\| c",
        "`code` ``` __init__ *a* ~~b~~ $x$",
        "</details><img src=x> <!-- &amp;",
        "[link](x) ![image](y)",
        "one\n\n# two\r\n```\n| three |",
        "1. first",
        "- dash",
        "---",
        "ends with #",
    ],
)
def test_users_text_renders_as_itself(text):
    def page_with(words):
        failed = FAILED.replace(
            baseline=words,
            hardware=words,
            checks=(GAP.replace(reason=words),),
            findings=(Finding(cause="overflow", module=words, message=words, remedy=words),),
            notes=(words,),
            mend=words,
        )
        return rendered(BaselineCheck(baseline="e", status="error", error=words), failed)

    page, line = page_with(text), " ".join(text.split())
    assert [part.tag for part in page.iter()] == [part.tag for part in page_with("plain").iter()]
    assert texts(page, "h3")[1] == f"❌ {line}: failed"
    assert texts(page, ".//td")[-1] == f"❌ failed: {line}"
    assert texts(page, ".//li") == [line]
    assert texts(page, "blockquote/p") == [f"overflow (module {line}): {line} {line}"]
    assert texts(page, "pre") == [text.replace("\r", "") + "\n"] * 2


def test_nobody_is_notified_and_nothing_is_linked():
    note = "@octocat @org/team #12 https://example.com www.example.com :tada:"
    page = rendered(FAILED.replace(notes=(note,)))
    assert texts(page, ".//li") == [note]
    assert not re.search(r"@\w|#\d|://|www\.|:\w+:", page.find(".//li").text)


def test_a_large_suite_fits_in_a_comment_and_keeps_its_failure():
    text = markdown(*[PASSED] * 500, FAILED)
    assert len(text) < 65_536
    assert "b.yaml: failed" in text
    left_out = int(re.search(r"Not listed, for length: (\d+) passed", text)[1])
    assert left_out + text.count("a.yaml: passed") == 500
