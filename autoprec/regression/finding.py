"""Which baselines a `check` is about."""

import glob
from collections.abc import Iterator, Sequence
from pathlib import Path

from autoprec.core.errors import AutoprecError
from autoprec.core.files import shown
from autoprec.hardware.catalogue import find_gpu
from autoprec.jobs.baseline import FILE_NAME, baseline_path, baselines_under, load_baseline
from autoprec.jobs.options import Permits
from autoprec.jobs.suite import REPORTS, BrokenJob, SuiteJob, is_suite, load_suite

Found = dict[Path | BrokenJob, Permits]
"""Each with what its suite lets trials do."""


def find_baselines(arguments: Sequence[Path]) -> Found:
    """Each argument is a baseline, its folder, a project, or a suite."""
    if arguments:
        return dict(found for path in arguments for found in _expand(path))
    if found := sorted(REPORTS.glob(f"*/{FILE_NAME}")):
        return dict.fromkeys(found, Permits())
    raise AutoprecError(f"no {REPORTS}/*/{FILE_NAME} to check; run `autoprec tune` first")


def _expand(path: Path) -> Iterator[tuple[Path | BrokenJob, Permits]]:
    if not (path / FILE_NAME).exists() and (found := baselines_under(path)):
        yield from dict.fromkeys(found, Permits()).items()
        return
    try:
        baseline = baseline_path(path)
        jobs = load_suite(path, {}) if is_suite(baseline) else None
    except AutoprecError as error:
        yield BrokenJob(shown(path), str(error)), Permits()
        return
    if jobs is None:
        yield baseline, Permits()
    for job in jobs or ():
        if isinstance(job, BrokenJob):
            yield job, Permits()
            continue
        try:
            yield from ((baseline, job.options) for baseline in _baselines_of(job))
        except AutoprecError as error:
            yield BrokenJob(job.name, str(error)), Permits()


def _baselines_of(job: SuiteJob) -> list[Path]:
    if job.options.out:
        paths = [Path(job.options.out, FILE_NAME)]
    elif job.options.target:
        paths = [job.reports / f"{job.name}-{find_gpu(job.options.target).id}" / FILE_NAME]
    else:  # whichever real device it was tuned on
        similar = sorted(job.reports.glob(f"{glob.escape(job.name)}-*/{FILE_NAME}"))
        paths = [path for path in similar if _was_tuned_natively(path, job.name)]
    if not paths or not paths[0].exists():
        raise AutoprecError(f"job '{job.name}' has no baseline; run `autoprec tune` on the suite")
    for path in paths:
        if load_baseline(path).source(path) != job.model:
            name = shown(job.model) if isinstance(job.model, Path) else f"`{job.model}`"
            raise AutoprecError(f"{shown(path)} is not a baseline of {name}")
    return paths


def _was_tuned_natively(path: Path, name: str) -> bool:
    baseline = load_baseline(path)
    return not baseline.options.target and path.parent.name == f"{name}-{baseline.hardware.label}"
