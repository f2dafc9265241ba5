"""The libraries' own caches, which trials write for real."""

import getpass
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path


def prepare(environment: Mapping[str, str], folder: Path) -> tuple[list[str], dict[str, str]]:
    """The caches to leave unprotected, and the variables that a trial needs to use them."""

    def setting(variable: str, default: Path) -> Path:
        return folder / os.path.expanduser(environment.get(variable) or default)  # noqa: PTH111

    home = setting("HOME", Path("~"))
    # Not all of ~/.cache: some scripts keep their checkpoints there.
    cache = setting("XDG_CACHE_HOME", home / ".cache")
    hugging_face = setting("HF_HOME", cache / "huggingface")
    temporary, user = setting("TMPDIR", Path("/tmp")), f"uid_{os.getuid()}"
    with suppress(KeyError, OSError):
        user = getpass.getuser()
    inductor = setting("TORCHINDUCTOR_CACHE_DIR", temporary / f"torchinductor_{user}")
    # Not torch_extensions: a kill in mid-build leaves a lock that hangs the next real run.
    caches = [
        setting("HF_HUB_CACHE", hugging_face / "hub"),
        setting("HF_DATASETS_CACHE", hugging_face / "datasets"),
        setting("HF_MODULES_CACHE", hugging_face / "modules"),
        setting("TORCH_HOME", cache / "torch") / "hub",
        setting("TRITON_CACHE_DIR", home / ".triton" / "cache"),
        setting("CUDA_CACHE_PATH", home / ".nv" / "ComputeCache"),
        inductor,
    ]
    real = []
    for path in (Path(os.path.realpath(path)) for path in caches):
        is_inside = path.is_relative_to(folder) and not home.resolve().is_relative_to(folder)
        if not is_inside and not folder.is_relative_to(path):
            with suppress(OSError):
                path.mkdir(parents=True, exist_ok=True)
                real.append(str(path))
    # Without Xet's native client, a download from the Hub is plain HTTPS.
    return real, {"TORCHINDUCTOR_CACHE_DIR": str(inductor), "HF_HUB_DISABLE_XET": "1"}
