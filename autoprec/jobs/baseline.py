"""baseline.yaml: a recipe, how it was found, and the evidence for it."""

import os
import re
import unicodedata
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml

from autoprec.core.errors import AutoprecError
from autoprec.core.files import located, shown, write_atomically
from autoprec.core.records import Record
from autoprec.hardware.devices import Hardware
from autoprec.jobs import notebook
from autoprec.jobs.options import Method
from autoprec.jobs.results import CandidateRow, Evidence, Numerics
from autoprec.jobs.script import Script, program_of
from autoprec.jobs.suite import REPORTS
from autoprec.jobs.yaml_file import YamlFile
from autoprec.recipes.calls import Call
from autoprec.recipes.recipe import Recipe

FORMAT = 3
# The earlier ones lack only keys that are optional.
_READABLE_FORMATS = [str(number) for number in range(1, FORMAT + 1)]
FILE_NAME = "baseline.yaml"
_WIDTH = 10_000  # a line that is wrapped anew would show in a diff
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
    """Relative to the baseline. None for a script, or a workload that was defined in Python."""
    script: Script | None = None
    recipe: Recipe
    calls: tuple[Call, ...] | None = None
    """Those of a script that the recipe was tested on. `run` reduces no others."""
    half_only: tuple[str, ...] = ()
    """A script's kernels that take only 16 bits, and get them under any recipe."""
    sharded: bool = False
    """The script uses FSDP."""
    reference: Recipe
    """The fp32 settings that the recipe is held against."""
    options: Method
    hardware: Hardware
    numerics: Numerics
    evidence: Evidence
    summary: str
    changes: tuple[str, ...] = ()
    candidates: tuple[CandidateRow, ...] = ()
    # Last and required, so that a truncated file cannot pass for a whole one.
    versions: Versions

    def source(self, baseline_path: Path) -> Path | Script | None:
        """What was tuned."""
        if self.script:
            return self.script.located_from(baseline_path.parent)
        return None if self.model is None else located(self.model, baseline_path.parent)


def baseline_path(path: Path) -> Path:
    """A baseline may be named by its folder, or by its notebook."""
    if path.suffix == notebook.SUFFIX:
        found = baselines_under(Path())
        own = [one for one in found if program_of(load_baseline(one).source(one)) == path.resolve()]
        return _the_one(own, f"{shown(path)} has no baseline in {REPORTS}/")
    if path.suffix == ".py":
        raise AutoprecError(
            f"{shown(path)} is a model file; its baseline is in reports/ once it has been tuned"
        )
    return path / FILE_NAME if path.is_dir() else path


def baselines_under(folder: Path) -> list[Path]:
    """Those of a project, or of its `reports` folder."""
    found = sorted((folder / REPORTS).glob(f"*/{FILE_NAME}"))
    return found or sorted(folder.glob(f"*/{FILE_NAME}") if folder.name == REPORTS.name else ())


def only_baseline() -> Path:
    return _the_one(baselines_under(Path()), f"there is no {REPORTS}/*/{FILE_NAME}")


def _the_one(found: list[Path], if_none: str) -> Path:
    if not found:
        raise AutoprecError(f"{if_none}; run `autoprec tune` first")
    if len(found) > 1:
        names = ", ".join(str(path.parent) for path in found)
        raise AutoprecError(f"there are several baselines, so name one: {names}")
    return found[0]


def load_baseline(path: Path) -> Baseline:
    return _baseline_in(YamlFile(baseline_path(path)))


def load_recipe(path: str | os.PathLike[str]) -> Recipe:
    """Read a recipe, for `autoprec.apply`.

    Args:
        path: A baseline, its folder, or a YAML file that holds just a recipe's keys.

    Raises:
        AutoprecError: If the file cannot be read. The message has the line and the cause.

    Example:
        >>> str(autoprec.load_recipe("reports/model-t4/baseline.yaml").precision)
        'fp16-mixed'
    """
    file = YamlFile(baseline_path(Path(path)))
    if file.data.keys() & Baseline.model_fields.keys():
        return _baseline_in(file).recipe
    return file.validate(Recipe)


def _baseline_in(file: YamlFile) -> Baseline:
    found = file.data.get("format")
    if found is not None and found not in _READABLE_FORMATS:
        newer = re.fullmatch("[0-9]{1,9}", str(found)) and int(found) > FORMAT
        advice = "upgrade autoprec to read it" if newer else f"expected 1 to {FORMAT}"
        raise file.error(("format",), f"this baseline has format {found}; {advice}")
    if _is_truncated(file.data):
        raise file.error((), "the file is truncated: it ends before 'versions' is complete")
    baseline = file.validate(Baseline)
    if baseline.model is not None:
        file.locate(baseline.model, ("model",))
    if baseline.script:
        file.locate(baseline.script.folder, ("script", "folder"))
    if baseline.options.checkpoint:
        file.locate(baseline.options.checkpoint, ("options", "checkpoint"))
    return baseline


def _is_truncated(data: dict[str, Any]) -> bool:
    """A saved file starts with `recipe` or `format`, and ends with a three-part version."""
    if (
        data.keys().isdisjoint(("recipe", "format"))
        or not data.keys() <= Baseline.model_fields.keys()
    ):
        return False  # some other file, or a misspelt key: validation names the cause
    versions = data.get("versions")
    if not isinstance(versions, dict):
        return True
    if list(data)[-1] != "versions" or not versions.keys() <= Versions.model_fields.keys():
        return False
    return not re.match(r"\d+\.\d+\.\d", str(versions.get("autoprec")))


def save_baseline(baseline: Baseline, path: Path) -> None:
    """What a reviewer should read comes first. The table that `show` prints has a line a row."""
    data = baseline.replace(script=baseline.script and baseline.script.hidden()).to_dict()
    for key in ("device", "warnings", "notes"):  # true of one machine at one moment
        del data["hardware"][key]
    data["hardware"]["precisions"] = _OneLine(data["hardware"]["precisions"])
    reference = baseline.reference.to_dict(exclude_defaults=True)
    data["reference"] = {"precision": str(baseline.reference.precision)} | reference
    data["options"] = {k: value for k, value in data["options"].items() if value not in (None, [])}
    data["calls"] = data["calls"] and list(map(_OneLine, data["calls"]))
    data["evidence"] = _rounded(data["evidence"])
    # Only the recommended recipe is kept whole.
    rows = (row.replace(recipe=None) for row in baseline.candidates)
    data["candidates"] = [_OneLine(_rounded(row.to_dict(exclude_defaults=True))) for row in rows]
    if baseline.script is None:
        del data["script"], data["calls"]
    ordered = {key: data[key] for key in ("recipe", "changes", "summary")} | data
    write_atomically(path, _HEADER + as_yaml(ordered))


def as_yaml(data: dict[str, Any]) -> str:
    return yaml.dump(data, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=_WIDTH)


def _rounded(value: Any) -> Any:
    """Six digits are plenty for evidence, and keep diffs quiet."""
    if isinstance(value, dict):
        return {key: _rounded(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_rounded(item) for item in value]
    return float(f"{value:.6g}") if isinstance(value, float) else value


class _OneLine(dict[str, Any]):
    pass


class _Dumper(yaml.SafeDumper):
    """Quotes the text that the reader would otherwise take for null, or tidy up."""

    def represent_str(self, data: str) -> yaml.ScalarNode:
        tidy = data.isprintable() and unicodedata.is_normalized("NFC", data)
        fragile = data.lower() in ("none", "null") or not tidy
        return self.represent_scalar("tag:yaml.org,2002:str", data, '"' if fragile else None)

    def represent_one_line(self, data: _OneLine) -> yaml.MappingNode:
        return self.represent_mapping("tag:yaml.org,2002:map", data, flow_style=True)

    def represent_list(self, data: Iterable[Any]) -> yaml.SequenceNode:
        items = list(data)
        are_numbers = all(isinstance(item, int | float) for item in items)
        return self.represent_sequence("tag:yaml.org,2002:seq", items, flow_style=are_numbers)

    def write_double_quoted(self, text: str, split: bool = True) -> None:
        self.allow_unicode = False  # escapes come through the reader's tidying untouched
        super().write_double_quoted(text, split)
        self.allow_unicode = True


_Dumper.add_representer(str, _Dumper.represent_str)
_Dumper.add_representer(list, _Dumper.represent_list)
_Dumper.add_representer(_OneLine, _Dumper.represent_one_line)
