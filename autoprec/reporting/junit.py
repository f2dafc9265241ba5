"""`check --junit`: a test suite per baseline and a test case per check."""

from xml.etree.ElementTree import Element, SubElement, indent, tostring

from autoprec.jobs.results import BaselineCheck, Check, CheckResult
from autoprec.reporting.cells import CHECK_HEADERS, check_row
from autoprec.reporting.characters import visible
from autoprec.reporting.text import baseline_check_text

# JUnit has no word for inconclusive. As a skip it would leave a dashboard green.
_OUTCOMES = {"failed": "failure", "inconclusive": "error", "error": "error"}
_TALLIES = {"failures": "failure", "errors": "error", "skipped": "skipped"}


def junit_xml(result: CheckResult) -> str:
    root = Element("testsuites", name="autoprec")
    root.extend([_suite(baseline) for baseline in result.baselines])
    _tally(root, sum(baseline.seconds for baseline in result.baselines))
    indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{visible(tostring(root, "unicode"))}\n'


def _suite(result: BaselineCheck) -> Element:
    suite, text = Element("testsuite", name=result.baseline), baseline_check_text(result)
    facts = {
        "status": result.status,
        "precision": result.precision,
        "hardware": result.hardware,
        "numerics": result.numerics,
    }
    properties = SubElement(suite, "properties")
    for name, value in facts.items():
        if value:
            SubElement(properties, "property", name=name, value=str(value))
    for check in result.checks:
        suite.append(_case(result, check.name, check.status, _message(check), text))
    if result.status not in ("passed", *(check.status for check in result.checks)):
        # No row says it: the baseline could not be read, or the run ended before its verdict.
        reasons = (check.reason for check in result.checks if check.status == "skipped")
        reason = result.error or next(filter(None, reasons), "no verdict was reached")
        suite.append(_case(result, "baseline", result.status, f"{result.status}: {reason}", text))
    SubElement(suite, "system-out").text = text
    _tally(suite, result.seconds)
    return suite


def _case(result: BaselineCheck, name: str, status: str, message: str, detail: str) -> Element:
    case = Element("testcase", classname=result.baseline, name=name)
    if status == "skipped":
        SubElement(case, "skipped", message=message)
    elif status != "passed":
        SubElement(case, _OUTCOMES[status], type=status, message=message).text = detail
    return case


def _message(check: Check) -> str:
    _, *figures, outcome = check_row(check)
    named = zip(CHECK_HEADERS[1:-1], figures, strict=True)
    listing = ", ".join(f"{header} {figure}" for header, figure in named if figure)
    source = "estimated: " if check.estimated else ""
    return f"{outcome} ({source}{listing})" if listing else outcome


def _tally(element: Element, seconds: float) -> None:
    element.set("tests", str(len(element.findall(".//testcase"))))
    for attribute, tag in _TALLIES.items():
        element.set(attribute, str(len(element.findall(f".//testcase/{tag}"))))
    element.set("time", f"{seconds:.3f}")
