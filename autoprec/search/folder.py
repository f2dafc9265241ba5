"""The folder that a tuning run writes to."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from autoprec.core.errors import AutoprecError
from autoprec.core.files import remove_drafts, shown, write_atomically, writing
from autoprec.core.wording import percent, times
from autoprec.jobs.baseline import FILE_NAME, Baseline, load_baseline
from autoprec.jobs.script import Script, program_of
from autoprec.recipes.recipe import KNOBS

_STUDY, _JOURNAL, _LOCK = "study.log", ".resume.jsonl", ".lock"


@dataclass(frozen=True)
class Folder:
    path: Path
    earlier: Baseline | None
    earlier_content: bytes | None

    @property
    def baseline(self) -> Path:
        return self.path / FILE_NAME

    @property
    def report(self) -> Path:
        return self.path / "report.html"

    @property
    def study(self) -> Path:
        return self.path / _STUDY

    @property
    def journal(self) -> Path:
        return self.path / _JOURNAL

    def restore_baseline(self) -> None:
        """Withdraw a recipe that this run has saved, if it has saved any."""
        with writing(self.baseline):
            if self.earlier_content is None:
                self.baseline.unlink(missing_ok=True)
            elif self.baseline.read_bytes() != self.earlier_content:
                write_atomically(self.baseline, self.earlier_content)


@contextmanager
def claim(path: Path, model: Path | Script | None) -> Iterator[Folder]:
    """Hold the folder for this run alone. `model` is None for a workload with no file."""
    lock = FileLock(path / _LOCK, timeout=0)
    with writing(path):
        if path.is_file():
            raise AutoprecError(f"{shown(path)} is a file; --out names a folder")
        path.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path).close()  # fail now, not after the first trial
        try:
            lock.acquire()
        except Timeout:
            raise AutoprecError(
                f"another autoprec run is using {shown(path)}; wait for it, or choose another --out"
            ) from None
    try:
        earlier = _earlier_baseline(path / FILE_NAME, model)
        with writing(path):
            folder = Folder(path, earlier, (path / FILE_NAME).read_bytes() if earlier else None)
            remove_drafts(path)
        if not (path / ".gitignore").exists():
            write_atomically(path / ".gitignore", f"{_STUDY}*\n{_JOURNAL}\n{_LOCK}\n.*.tmp\n")
        yield folder
    finally:
        lock.release()


def _earlier_baseline(path: Path, model: Path | Script | None) -> Baseline | None:
    if not path.exists():
        return None
    try:
        earlier = load_baseline(path)
    except AutoprecError as error:
        raise AutoprecError(
            f"{error}\nA baseline that cannot be read is not overwritten: mend or delete it, "
            "or choose another --out"
        ) from None
    owner = program_of(earlier.source(path))
    if owner != program_of(model):
        raise AutoprecError(
            f"{shown(path)} is the baseline of {shown(owner) if owner else 'a Python workload'}; "
            "choose another --out, or delete it"
        )
    return earlier


def differences(old: Baseline, new: Baseline) -> tuple[str, ...]:
    """What a reviewer would want to know about a baseline's replacement."""

    def facts(baseline: Baseline) -> dict[str, str]:
        recipe, evidence = baseline.recipe, baseline.evidence
        speedup, source = evidence.performance.speedup, evidence.performance.speed_source
        return {
            "command": str(baseline.script),
            "precision": str(recipe.precision),
            **{knob: recipe.describe(knob) for knob in KNOBS},
            "keep_fp32": ", ".join(recipe.keep_fp32) or "none",
            "fp8": recipe.fp8.scaling if recipe.fp8 else "none",
            "fp8.skip": ", ".join(recipe.fp8.skip if recipe.fp8 else ()) or "none",
            "hardware": baseline.hardware.name,
            "speed-up": f"{times(speedup)} {source}" if speedup else "unknown",
            "gap": "none" if evidence.gap is None else percent(evidence.gap),
            "fp32's validation loss": (
                f"from {evidence.fp32_initial_loss:.3g} to {evidence.fp32_final_loss:.3g}"
            ),
            "headroom": times(evidence.headroom) if evidence.headroom else "none",
            **{f"option {name}": str(value) for name, value in baseline.options.to_dict().items()},
            **{name: str(version) for name, version in baseline.versions.by_name().items()},
        }

    before, after = facts(old), facts(new)
    changed = (name for name in before | after if before.get(name) != after.get(name))
    lines = tuple(
        f"{name}: {before.get(name, 'none')} -> {after.get(name, 'none')}" for name in changed
    )
    return lines or ("nothing changed",)
