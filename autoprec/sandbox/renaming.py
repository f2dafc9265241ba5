"""Renaming still works where the sandbox has put the two names on different file systems."""

import errno
import os
import shutil
from collections.abc import Callable
from typing import Any

from autoprec.sandbox.replacing import replace

_MOVING = ".autoprec-moving"


def install() -> None:
    for target in ("os:rename", "os:replace"):
        replace(target, _rename)


def _rename(original: Callable[..., None], src: Any, dst: Any, **folders: int | None) -> None:
    try:
        return original(src, dst, **folders)
    except OSError as error:
        is_moving = os.fsdecode(dst).endswith(_MOVING)  # `move` tries a rename first
        if error.errno != errno.EXDEV or is_moving or any(folders.values()):
            raise
    beside = f"{os.fsdecode(dst).rstrip('/')}.{os.getpid()}{_MOVING}"
    return original(shutil.move(os.fsdecode(src), beside), dst)
