"""Reading a file of tensors, without running any code in it."""

import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from autoprec.core.errors import AutoprecError
from autoprec.core.files import shown


def read_tensors(path: Path) -> dict[str, Any]:
    try:
        if path.suffix.lower() == ".safetensors":
            return dict(load_file(path))
        content = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise AutoprecError(
            f"{shown(path)} does not load with weights_only=True: it is damaged, or holds objects "
            "other than tensors and plain values. Save a state_dict instead"
        ) from None
    except Exception as error:  # each format has its own errors for a damaged file
        raise AutoprecError(f"cannot read {shown(path)}: {error}") from None
    if not isinstance(content, Mapping):
        raise AutoprecError(f"{shown(path)} holds a {type(content).__name__}, not a state_dict")
    return dict(content)
