"""A suite: several model files, each with its options."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import field_validator

from autoprec.core.errors import AutoprecError
from autoprec.core.files import located
from autoprec.core.options import Options
from autoprec.core.records import Record
from autoprec.core.yaml_file import YamlFile

REPORTS = Path("reports")


@dataclass(frozen=True)
class Job:
    name: str
    model: Path
    options: Options
    reports: Path = REPORTS
    """Where its folder goes, unless `options.out` names the folder itself."""


@dataclass(frozen=True)
class BrokenJob:
    name: str
    error: str


class _Entry(Options):
    model: str
    name: str | None = None

    @field_validator("name")
    @classmethod
    def _names_a_folder(cls, name: str | None) -> str | None:
        if name is not None and not re.fullmatch(r'[^./\\:*?"<>|][^/\\:*?"<>|]*', name):
            raise ValueError(f"'{name}' cannot be part of a folder's name")
        return name


class _Suite(Record):
    defaults: Options | None = None
    jobs: list[Any]


def is_yaml(path: Path) -> bool:
    return path.suffix.lower() in (".yaml", ".yml")


def is_suite(path: Path) -> bool:
    return path.is_file() and not {"jobs", "defaults"}.isdisjoint(YamlFile(path).data)


def load_suite(path: Path, overrides: dict[str, Any]) -> list[Job | BrokenJob]:
    """`overrides` are options from the command line, which beat the file's."""
    file = YamlFile(path)
    if "recipe" in file.data:
        raise file.error(("recipe",), "this is a baseline, not a suite; `autoprec check` runs it")
    suite = file.validate(_Suite)
    if not suite.jobs:
        raise file.error(("jobs",), "there are no jobs")
    defaults = _given(suite.defaults or Options(), path.parent)
    overrides = dict(overrides)
    reports = Path(overrides.pop("out", None) or defaults.get("out") or REPORTS)
    defaults.pop("out", None)
    jobs: list[Job | BrokenJob] = []
    for index, written in enumerate(suite.jobs):
        try:
            entry = file.validate(_Entry, ("jobs", index))
            options = Options(**(defaults | _given(entry, path.parent) | overrides))
            model = located(entry.model, path.parent)
            names = (
                [entry.name] if entry.name else [model.stem, f"{model.parent.name}-{model.stem}"]
            )
            free = (Job(name, model, options, reports) for name in names)
            job = next((job for job in free if not any(_clash(job, other) for other in jobs)), None)
            if job is None:
                message = "an earlier job has the same name and target; give this one a `name`"
                raise file.error(("jobs", index), message)
            jobs.append(job)
        except AutoprecError as error:
            name = (
                written.get("name") or written.get("model") if isinstance(written, dict) else None
            )
            jobs.append(BrokenJob(str(name or f"job {index + 1}"), str(error)))
    return jobs


def _given(options: Options, folder: Path) -> dict[str, Any]:
    given = {name: getattr(options, name) for name in options.model_fields_set}
    for name in ("out", "checkpoint"):
        if given.get(name):
            given[name] = str(located(given[name], folder))
    return {name: value for name, value in given.items() if name in Options.model_fields}


def _clash(job: Job, other: Job | BrokenJob) -> bool:
    def place(job: Job) -> object:
        options = job.options
        return options.out or (job.name, (options.target or "").lower(), options.device)

    return isinstance(other, Job) and place(job) == place(other)
