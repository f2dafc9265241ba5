"""The user's Python files: which of them ran, whether they changed, and a copy for a cluster."""

import os
import sys
from contextlib import suppress
from pathlib import Path

from autoprec.core.errors import AutoprecError
from autoprec.core.files import shown
from autoprec.core.user_code import is_user_file
from autoprec.process.inputs import digest

MAX_SHIPPED_BYTES = 32 * 2**20
_MARKS_OF_AN_ENVIRONMENT = {"pyvenv.cfg", "conda-meta"}


class ImportedSources:
    """What this process has imported from the model's folder, each file as it was first seen."""

    def __init__(self, model: Path | None) -> None:
        self._model = model
        self._digests = {model.name: digest(model)} if model else {}
        self._seen = set(sys.modules)

    def digests(self) -> dict[str, str]:
        if self._model is None:
            return {}
        folder, new = self._model.parent, sys.modules.keys() - self._seen
        self._seen |= new
        for module in map(sys.modules.get, new):
            file = getattr(module, "__dict__", {}).get("__file__")
            if isinstance(file, str) and Path(file).is_relative_to(folder) and is_user_file(file):
                name = Path(file).relative_to(folder).as_posix()
                self._digests.setdefault(name, digest(Path(file)))
        return self._digests


def sources_beside(model: Path) -> dict[str, bytes]:
    """The model file, and the Python files that it could import from its folder."""
    sources, room, visited = {model.name: model.read_bytes()}, MAX_SHIPPED_BYTES, set()
    for parent, folders, files in os.walk(model.parent, followlinks=True):
        here, real = Path(parent), Path(parent).resolve()
        is_foreign = here != model.parent and (
            _MARKS_OF_AN_ENVIRONMENT.intersection(folders + files)
            or model.parent.is_relative_to(real)
        )
        if is_foreign or (here.is_symlink() and real in visited):
            folders.clear()
            continue
        visited.add(real)
        folders[:] = [name for name in folders if name.isidentifier()]
        for file in (here / name for name in files if name.endswith(".py")):
            with suppress(OSError):  # what cannot be read here could not be imported here
                text = sources[file.relative_to(model.parent).as_posix()] = file.read_bytes()
                room -= len(text)
        if room < 0:
            raise AutoprecError(
                f"the Python files beside {shown(model)} exceed {MAX_SHIPPED_BYTES // 2**20} MiB, "
                "too much to send to the cluster; move the model file to a folder of its own"
            )
    return sources


def are_in(folder: Path, sources: dict[str, bytes]) -> bool:
    try:
        return all((folder / name).read_bytes() == text for name, text in sources.items())
    except OSError:
        return False


def unpack(sources: dict[str, bytes], folder: Path) -> None:
    for name, text in sources.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text)
