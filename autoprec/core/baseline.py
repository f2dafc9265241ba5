"""baseline.yaml: a recipe, how it was found, and the evidence for it."""

import os
from pathlib import Path
from typing import Any

import yaml

from autoprec.core.devices import Hardware
from autoprec.core.files import located, write_atomically
from autoprec.core.options import Method
from autoprec.core.recipe import Recipe
from autoprec.core.records import Record
from autoprec.core.results import Candidate, Evidence, Numerics
from autoprec.core.yaml_file import YamlFile

FORMAT = 1
FILE_NAME = "baseline.yaml"
_HEADER = "# Written by `autoprec tune`. Commit it: `autoprec check` holds the code to it.\n"


class Versions(Record):
    python: str
    torch: str
    cuda: str | None = None
    libraries: tuple[str, ...] = ()
    """Frameworks that the model imported, as `name==version`."""
    autoprec: str

    def by_name(self) -> dict[str, str | None]:
        libraries = dict(library.partition("==")[::2] for library in self.libraries)
        return self.model_dump(exclude={"libraries"}) | libraries


class Baseline(Record):
    format: int
    model: str | None
    """Relative to the baseline. None for a workload that was defined in Python."""
    recipe: Recipe
    reference: Recipe
    """The fp32 settings that the recipe is held against."""
    options: Method
    hardware: Hardware
    numerics: Numerics
    evidence: Evidence
    summary: str
    changes: tuple[str, ...] = ()
    candidates: tuple[Candidate, ...] = ()
    # Last and required, so that a truncated file cannot pass for a whole one.
    versions: Versions

    def model_path(self, baseline_path: Path) -> Path | None:
        return None if self.model is None else located(self.model, baseline_path.parent)


def baseline_path(path: Path) -> Path:
    """A baseline may be named by its folder."""
    return path / FILE_NAME if path.is_dir() else path


def load_baseline(path: Path) -> Baseline:
    return _baseline_in(YamlFile(baseline_path(path)))


def load_recipe(path: str | os.PathLike[str]) -> Recipe:
    """The recipe in a baseline, or in a file that holds just a recipe's keys."""
    file = YamlFile(baseline_path(Path(path)))
    if file.data.keys() & Baseline.model_fields.keys():
        return _baseline_in(file).recipe
    return file.validate(Recipe)


def _baseline_in(file: YamlFile) -> Baseline:
    found = file.data.get("format")
    if found is not None and found != str(FORMAT):
        newer = str(found).isdecimal() and int(found) > FORMAT
        advice = "upgrade autoprec to read it" if newer else f"expected {FORMAT}"
        raise file.error(("format",), f"this baseline has format {found}; {advice}")
    ends_early = not isinstance(file.data.get("versions"), dict) or (
        "autoprec" not in file.data["versions"] and list(file.data)[-1] == "versions"
    )
    if found and ends_early and file.data.keys() <= Baseline.model_fields.keys():
        raise file.error((), "the file is truncated: it ends before 'versions' is complete")
    return file.validate(Baseline)


def save_baseline(baseline: Baseline, path: Path) -> None:
    data = baseline.to_dict()
    for key in ("device", "warnings"):  # true of one machine at one moment
        del data["hardware"][key]
    data["evidence"] = _rounded(data["evidence"])
    # The table is kept for `show`; only the recommended recipe is kept whole.
    data["candidates"] = [
        _rounded({key: value for key, value in row.items() if key != "recipe"})
        for row in data["candidates"]
    ]
    text = yaml.dump(data, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=100)
    write_atomically(path, _HEADER + text)


def _rounded(value: Any) -> Any:
    """Six digits are plenty for evidence, and keep diffs quiet."""
    if isinstance(value, dict):
        return {key: _rounded(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_rounded(item) for item in value]
    return float(f"{value:.6g}") if isinstance(value, float) else value


class _Dumper(yaml.SafeDumper):
    """Quotes the text that the reader would otherwise take for null, or tidy up."""

    def represent_str(self, data: str) -> yaml.ScalarNode:
        fragile = data.lower() in ("none", "null") or not data.isprintable()
        return self.represent_scalar("tag:yaml.org,2002:str", data, '"' if fragile else None)


_Dumper.add_representer(str, _Dumper.represent_str)
