"""Every case of the suite gets the finding that it was built for, and the smallest fix."""

from pathlib import Path

import pytest
import yaml

import autoprec

CASES = Path(__file__).parents[2] / "suites" / "cases"
EXPECTED = yaml.safe_load((CASES / "expected.yaml").read_text())


def test_every_case_has_its_answer():
    assert set(EXPECTED) == {path.name for path in CASES.glob("*.py")}


@pytest.mark.parametrize("name", EXPECTED)
def test_an_answer_leaves_out_nothing_that_is_checked(name):
    expected = EXPECTED[name]
    required = {
        "healthy": set(),
        "unfixable": {"cause", "phases"},
        "repair": {"cause", "phases", "fix"},
        "repair-or-refuse": {"cause", "phases", "fix"},
    }[expected["outcome"]]
    if "keep_fp32" in expected.get("fix", {}):
        required.add("module")
    assert required <= expected.keys()


@pytest.mark.parametrize("name", EXPECTED)
def test_case(name):
    expected = EXPECTED[name]
    target = "a100" if expected["precision"].startswith("bf16") else "t4"
    result = autoprec.diagnose(
        CASES / name, target=target, precision=expected["precision"], progress=False
    )
    if expected["outcome"] == "healthy":
        assert (result.status, result.findings, result.fix) == ("healthy", (), None)
        return

    assert result.status == "faulty"
    first = result.findings[0]
    assert first.cause == expected["cause"]
    assert first.phase in expected["phases"]
    assert first.remedy
    if "module" in expected:
        assert f"{first.module}.".startswith(f"{expected['module']}.")
        assert first.op
        assert f"{name}:" in first.source
    if expected["outcome"] == "unfixable":
        assert result.fix is None
    elif expected["outcome"] == "repair" or result.fix is not None:
        known = expected["fix"]
        assert result.fix.changes(autoprec.Recipe()) == list(known)
        for module in result.fix.keep_fp32:
            assert any(f"{module}.".startswith(f"{kept}.") for kept in known["keep_fp32"])
