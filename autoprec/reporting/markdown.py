"""`check --markdown`: a summary for a pull request."""

import re
from collections import Counter
from collections.abc import Iterable

from autoprec.core.wording import counted
from autoprec.jobs.results import BaselineCheck, Check, CheckResult
from autoprec.reporting.cells import CHECK_HEADERS, check_row
from autoprec.reporting.characters import visible
from autoprec.verdict.findings import Finding

# GitHub refuses a comment of more than 65,536 characters.
MAX_CHARACTERS = 60_000
_MOST_FINDINGS = 4
_LONGEST_TEXT = 1000
_WORST_FIRST = ("error", "failed", "inconclusive", "skipped", "passed")
_SIGNS = dict(zip(_WORST_FIRST, "❗❌❓⚪✅", strict=True))


def check_markdown(result: CheckResult) -> str:
    skipped = sum(check.status == "skipped" for check in result.checks)
    blocks = [
        f"## {_SIGNS[result.status]} autoprec check: {result.status}",
        f"Baselines: {_tally(result.baselines)}."
        + (f" {counted(skipped, 'check')} skipped." if skipped else ""),
    ]
    ordered = sorted(result.baselines, key=lambda baseline: _WORST_FIRST.index(baseline.status))
    room = MAX_CHARACTERS
    for index, baseline in enumerate(ordered):
        section = "\n\n".join(filter(None, _section(baseline)))
        room -= len(section) + 2
        if room < 0:
            blocks.append(f"Not listed, for length: {_tally(ordered[index:])}. See the log.")
            break
        blocks.append(section)
    return "\n\n".join(blocks) + "\n"


def _section(result: BaselineCheck) -> list[str]:
    heading = f"### {_SIGNS[result.status]} {_text(result.baseline)}: {result.status}"
    if result.error:
        return [heading, _code(result.error[: 4 * _LONGEST_TEXT])]
    how = ", arithmetic emulated on the CPU" if result.numerics == "emulated" else ""
    updated = " The evidence was updated." if result.updated else ""
    details = [_table(result.checks), "\n".join(f"- {_text(note)}" for note in result.notes)]
    if result.status == "passed":
        details = [f"<details><summary>{_tally(result.checks)}</summary>", *details, "</details>"]
    findings = [_finding(finding) for finding in result.findings[:_MOST_FINDINGS]]
    if (more := len(result.findings) - _MOST_FINDINGS) > 0:
        findings.append(f"...and {more} more, which `--json` lists.")
    return [
        heading,
        f"{result.precision} on the {_text(result.hardware or 'saved hardware')}{how}.{updated}",
        *details,
        *findings,
        f"Undo the change, or accept it with:\n\n{_code(result.mend)}" if result.mend else "",
    ]


def _table(checks: tuple[Check, ...]) -> str:
    rows = [CHECK_HEADERS, [":--", "--:", "--:", "--:", ":--"]]
    for check in checks:
        *cells, outcome = map(_text, check_row(check))
        rows.append([*cells, f"{_SIGNS[check.status]} {outcome}"])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows) if checks else ""


def _finding(finding: Finding) -> str:
    place = f" ({_text(finding.place)})" if finding.place else ""
    words = " ".join(_text(text) for text in (finding.message, finding.remedy) if text)
    return f"> **{_text(finding.cause)}**{place}: {words}"


def _tally(parts: Iterable[BaselineCheck | Check]) -> str:
    counts: Counter[str] = Counter(part.status for part in parts)
    return ", ".join(f"{counts[status]} {status}" for status in _WORST_FIRST if counts[status])


def _text(text: str) -> str:
    """One line that renders as itself, and neither links nor notifies."""
    text = " ".join(visible(text).split())
    if len(text) > _LONGEST_TEXT:
        text = f"{text[:_LONGEST_TEXT]}..."
    text = re.sub(r"[\\`*_\[\]<>|~&#$]|^[-+](?=[- ]|$)", r"\\\g<0>", text)
    text = re.sub(r"^(\d+)([.)])(?= |$)", r"\1\\\2", text)
    # GitHub finds mentions, references, addresses and emoji after it has undone the escapes,
    # so only a zero-width space stops them.
    return re.sub(r"(?i)@|#(?=\d)|:(?=//|[\w\\+-]+:)|www(?=\.)", r"\g<0>&#8203;", text)


def _code(text: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}\n{visible(text)}\n{fence}"
