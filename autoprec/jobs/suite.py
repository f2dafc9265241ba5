"""A suite: several model files or scripts, each with its options."""

import re
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Any

from pydantic import field_validator, model_validator

from autoprec.core.errors import AutoprecError
from autoprec.core.records import KeyPath, Record
from autoprec.jobs import notebook
from autoprec.jobs.options import Options
from autoprec.jobs.script import Command, Script
from autoprec.jobs.yaml_file import YamlFile

REPORTS = Path("reports")


@dataclass(frozen=True)
class SuiteJob:
    name: str
    model: Path | Script
    options: Options
    reports: Path = REPORTS
    """Where its folder goes, unless `options.out` names the folder itself."""


@dataclass(frozen=True)
class BrokenJob:
    name: str
    error: str


class _Entry(Options):
    model: str | None = None
    command: Command | None = None
    folder: str | None = None
    name: str | None = None

    @model_validator(mode="after")
    def _has_one_source(self) -> "_Entry":
        if self.model is None and self.command is None:
            raise ValueError("'model' is missing; a script's job has 'command' in its place")
        if self.model is not None and (self.command or self.folder):
            raise ValueError(
                "'command' and 'folder' are for a script, so they cannot go with 'model'"
            )
        return self

    @field_validator("name")
    @classmethod
    def _names_a_folder(cls, name: str | None) -> str | None:
        if name is not None and not re.fullmatch(r'(?!\.)[^/\\:*?"<>|\x00-\x1f]+', name):
            raise ValueError(f"{name!r} cannot be part of a folder's name")
        return name


class _Suite(Record):
    defaults: Options | None = None
    jobs: list[Any]


def is_yaml(path: Path) -> bool:
    return path.suffix.lower() in (".yaml", ".yml")


def is_suite(path: Path) -> bool:
    return path.is_file() and not {"jobs", "defaults"}.isdisjoint(YamlFile(path).data)


def load_suite(path: Path, overrides: dict[str, Any]) -> list[SuiteJob | BrokenJob]:
    """`overrides` are options from the command line, which beat the file's."""
    file = YamlFile(path)
    if "recipe" in file.data:
        raise file.error(("recipe",), "this is a baseline, not a suite; `autoprec check` runs it")
    suite = file.validate(_Suite)
    if not suite.jobs:
        raise file.error(("jobs",), "there are no jobs")
    defaults = _given(suite.defaults or Options(), file, ("defaults",))
    overrides = dict(overrides)
    reports = Path(overrides.pop("out", None) or defaults.get("out") or REPORTS)
    defaults.pop("out", None)
    jobs: list[SuiteJob | BrokenJob] = []
    taken: set[object] = set()
    for index, written in enumerate(suite.jobs):
        try:
            keys = ("jobs", index)
            entry = file.validate(_Entry, keys)
            options = Options(**(defaults | _given(entry, file, keys) | overrides))
            model = _source(entry, file, keys)
            free = (SuiteJob(name, model, options, reports) for name in _names(entry, model))
            job = next((job for job in free if _place(job) not in taken), None)
            if job is None:
                message = "an earlier job has the same name and target; give this one a `name`"
                if options.out:
                    message = "an earlier job has the same `out`"
                raise file.error(keys, message)
            jobs.append(job)
            taken.add(_place(job))
        except AutoprecError as error:
            name = (
                written.get("name") or written.get("model") if isinstance(written, dict) else None
            )
            jobs.append(BrokenJob(str(name or f"job {index + 1}"), str(error)))
    return jobs


def _source(entry: _Entry, file: YamlFile, keys: KeyPath) -> Path | Script:
    if entry.command:
        folder = file.locate(entry.folder or ".", (*keys, "folder"))
        return Script(command=entry.command, folder=str(folder))
    path = file.locate(entry.model or "", (*keys, "model"))
    is_notebook = path.suffix == notebook.SUFFIX
    return Script(command=(path.name,), folder=str(path.parent)) if is_notebook else path


def _names(entry: _Entry, model: Path | Script) -> list[str]:
    """In order of preference. The folder is as spelt: a checkout's own name must not matter."""
    if entry.name:
        return [entry.name]
    stem = model.name if isinstance(model, Script) else model.stem
    spelt = f"{entry.folder or '.'}/{model.entry}" if isinstance(model, Script) else entry.model
    folder = PureWindowsPath(spelt or "").parent.name  # takes either separator
    return [stem] + ([] if folder in ("", "..", "~") else [f"{folder}-{stem}"])


def _given(options: Options, file: YamlFile, keys: KeyPath) -> dict[str, Any]:
    given = {name: getattr(options, name) for name in options.model_fields_set}
    for name in ("out", "checkpoint"):
        if given.get(name):
            given[name] = str(file.locate(given[name], (*keys, name)))
    if "keep" in given:
        given["keep"] = [str(file.locate(path, (*keys, "keep"))) for path in options.keep]
    return {name: value for name, value in given.items() if name in Options.model_fields}


def _place(job: SuiteJob) -> object:
    options = job.options
    return options.out or (job.name.lower(), (options.target or options.device or "").lower())
