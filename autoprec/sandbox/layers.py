"""The large files among those that a trial has written, under either kind of copy."""

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from autoprec.sandbox.cell_plan import CellPlan

LARGE = 32 * 2**20


def spare_unchanged(plan: CellPlan) -> None:
    """A file is copied when it is opened to write. If nothing was, the next trial gets the copy."""
    for layer, place, inner in _written(plan):
        with suppress(OSError):
            if _is_unchanged(layer / inner, place / inner):
                (spare := _spares(plan, str(place)) / inner).parent.mkdir(0o700, True, True)
                os.link(layer / inner, spare)


def take_spares(plan: CellPlan, place: str, make_room: Callable[[Path], Path | str]) -> None:
    """`make_room` says where the trial's own copy of a path is to be stored."""
    for spare in list((spares := _spares(plan, place)).rglob("*")):
        with suppress(OSError):  # another trial has taken it
            if _is_unchanged(spare, real := place / spare.relative_to(spares)):
                spare.replace(make_room(real))


def new_files(plan: CellPlan) -> dict[Path, int]:
    """Their sizes, by the trial's paths for them."""
    sizes = {}
    for layer, place, inner in _written(plan):
        with suppress(OSError):
            if not (place / inner).exists() and not (layer / inner).is_symlink():
                sizes[place / inner] = (layer / inner).stat().st_size
    return sizes


def _written(plan: CellPlan) -> Iterator[tuple[Path, Path, Path]]:
    for link in Path(plan.layers).glob("*/place"):
        layer, place = link.with_name("files"), link.readlink()
        for folder, _, names in os.walk(layer):
            yield from ((layer, place, Path(folder, name).relative_to(layer)) for name in names)


def _is_unchanged(copy: Path, real: Path) -> bool:
    if (own := copy.lstat()).st_size < LARGE:
        return False
    facts = [(one.st_size, one.st_mtime_ns, one.st_mode) for one in (own, real.lstat())]
    return facts[0] == facts[1]


def _spares(plan: CellPlan, place: str) -> Path:
    return Path(plan.shared, "spares", place.replace("/", "%"))
