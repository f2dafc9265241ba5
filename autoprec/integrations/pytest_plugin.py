"""`pytest --autoprec`: each baseline is a test.

pytest loads this module in every run, so it imports nothing heavy until a baseline is checked.
"""

import re
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

import pytest

# The same as `autoprec check` looks for; importing them from core would load pydantic.
_FILE_NAME = "baseline.yaml"
_REPORTS = "reports"
_NOT_CHECKED = "autoprec skipped"


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("autoprec")
    group.addoption(
        "--autoprec", action="store_true", help="Check each autoprec baseline.yaml as a test."
    )
    group.addoption(
        "--autoprec-strict",
        action="store_true",
        help="As --autoprec, and fail on whatever could not be checked.",
    )


def pytest_configure(config: pytest.Config) -> None:
    if config.getoption("autoprec") or config.getoption("autoprec_strict"):
        config.addinivalue_line("markers", "autoprec: the check of an autoprec baseline")
        config.pluginmanager.register(_Baselines(), "autoprec-baselines")


class BaselineFile(pytest.File):
    def collect(self) -> Iterator[pytest.Item]:
        item = BaselineItem.from_parent(self, name="check")
        item.add_marker("autoprec")
        yield item


class BaselineItem(pytest.Item):
    def runtest(self) -> None:
        from autoprec import api
        from autoprec.core.errors import AutoprecError
        from autoprec.reporting.text import baseline_check_text

        strict = self.config.getoption("autoprec_strict")
        try:
            [result] = api.check(self.path, strict=strict, progress=False).baselines
        except AutoprecError as error:
            raise _NotPassed(str(error)) from None
        text = baseline_check_text(result)
        if result.status != "passed":  # a skip would let an inconclusive check exit with 0
            raise _NotPassed(text)
        self.add_report_section("call", "autoprec", text)
        self.user_properties += [
            (_NOT_CHECKED, f"{check.name}: {check.reason}")
            for check in result.checks
            if check.status == "skipped"
        ]

    def repr_failure(self, excinfo: pytest.ExceptionInfo[BaseException], style: Any = None) -> Any:
        if isinstance(excinfo.value, _NotPassed):
            return str(excinfo.value)
        return super().repr_failure(excinfo, style)

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, f"autoprec check {self.path.parent.name}"


class _NotPassed(Exception):
    """Its message is the whole report."""


class _Baselines:
    """The hooks, which are registered only when asked for."""

    def __init__(self) -> None:
        self._found: dict[Path, Path] = {}

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        """With no path on the command line, add reports/, which `testpaths` rarely reaches."""
        config = collector.config
        if not isinstance(collector, pytest.Session) or config.args_source.name == "ARGS":
            return (yield)
        usual = [path for path in _in_reports(config) if path.resolve() not in self._found]
        # Claimed before the walk, and under no spelling that the walk could meet.
        self._found |= {path.resolve(): Path() for path in usual}
        report = yield
        report.result += [BaselineFile.from_parent(collector, path=path) for path in usual]
        return report

    def pytest_collect_file(self, file_path: Path, parent: pytest.Collector) -> BaselineFile | None:
        if file_path.name != _FILE_NAME or not _is_ours(file_path):
            return None
        # pytest may ask about one path twice, and itself drops the repeat; it misses links.
        if self._found.setdefault(file_path.resolve(), file_path) != file_path:
            return None
        return BaselineFile.from_parent(parent, path=file_path)

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_modifyitems(
        self, config: pytest.Config, items: list[pytest.Item]
    ) -> None:
        baselines = {item.nodeid: item for item in items if isinstance(item, BaselineItem)}
        items[:] = [item for item in items if baselines.get(item.nodeid, item) is item]
        if baselines or (self._found and config.getoption("lf", False)):
            return
        if config.args_source.name == "ARGS":
            problem = f"no {_FILE_NAME} under the paths given; name {_REPORTS}/ too, or no path"
        else:
            problem = f"no {_REPORTS}/*/{_FILE_NAME} to check; run `autoprec tune MODEL.py` first"
        config.hook.pytest_collectreport(
            report=pytest.CollectReport("--autoprec", "failed", problem, [])
        )

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        """A green dot must not stand for the checks that were skipped."""
        lines = [
            f"{report.nodeid}: {value}"
            for report in terminalreporter.getreports("passed")
            for name, value in report.user_properties
            if name == _NOT_CHECKED
        ]
        if lines:
            terminalreporter.section("autoprec: not checked", yellow=True)
            for line in lines:
                terminalreporter.line(line)


def _in_reports(config: pytest.Config) -> list[Path]:
    """The working folder's baselines, as for `autoprec check`, or else the project's."""
    for folder in (config.invocation_params.dir, config.rootpath):
        if found := sorted((folder / _REPORTS).glob(f"*/{_FILE_NAME}")):
            ignored = config.hook.pytest_ignore_collect
            wanted = {
                path.resolve(): path
                for path in found
                if not any(ignored(collection_path=p, config=config) for p in (path, path.parent))
            }
            return list(wanted.values())
    return []


def _is_ours(path: Path) -> bool:
    """Other tools' settings are called baseline.yaml too. In doubt, the check decides."""
    if path.parent.parent.name == _REPORTS or (path.parent / "report.html").exists():
        return True
    try:
        with path.open("rb") as file:
            start = file.read(64 * 1024).replace(b"\0", b"")  # it may be UTF-16
    except OSError:
        return True
    return re.search(rb"(?i)autoprec\b", start) is not None
