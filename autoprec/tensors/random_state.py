"""The random number generators that a workload may draw from."""

import ctypes
import random
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

CPU = torch.device("cpu")


def seed_everything(seed: int, device: torch.device = CPU) -> None:
    """Cheap enough to call every step, unlike `torch.manual_seed`, which visits every backend."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        with torch.cuda.device(device):
            torch.cuda.manual_seed(seed)
    elif device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


_latest: dict[bytes, Any] = {}
_TWISTER_BYTES = 625 * 4


def _numpy_state() -> Any:
    """Asking takes longer than a small model's layer, and few steps draw from NumPy."""
    generator = np.random.get_bit_generator()
    if type(generator) is not np.random.MT19937:
        return np.random.get_state()
    if (key := ctypes.string_at(generator.ctypes.state_address, _TWISTER_BYTES)) not in _latest:
        _latest.clear()
        _latest[key] = np.random.get_state()
    return _latest[key]


@dataclass(frozen=True)
class RandomState:
    python: Any
    numpy: Any
    cpu: Tensor
    accelerator: Tensor | None
    device_type: str

    @classmethod
    def capture(cls, device: torch.device = CPU, *, quickly: bool = False) -> "RandomState":
        """`quickly` may miss that NumPy has used up the spare value of a pair of normal draws."""
        accelerator = None
        if device.type != "cpu":
            accelerator = torch.get_device_module(device).get_rng_state(device)
        return cls(
            random.getstate(),
            _numpy_state() if quickly else np.random.get_state(),
            torch.get_rng_state(),
            accelerator,
            device.type,
        )

    def is_current(self, device: torch.device = CPU) -> bool:
        """Whether torch has drawn nothing since."""
        if self.accelerator is not None and device.type == self.device_type:
            now = torch.get_device_module(device).get_rng_state(device)
            if not torch.equal(now, self.accelerator):
                return False
        return torch.equal(torch.get_rng_state(), self.cpu)

    def restore(self, device: torch.device = CPU) -> None:
        random.setstate(self.python)
        np.random.set_state(self.numpy)
        torch.set_rng_state(self.cpu)
        if self.accelerator is not None and device.type == self.device_type:
            torch.get_device_module(device).set_rng_state(self.accelerator, device)

    def to_plain(self) -> dict[str, Any]:
        """In types that `weights_only` loading accepts."""
        kind, keys, *rest = self.numpy
        return vars(self) | {"numpy": (kind, keys.tolist(), *rest)}

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> "RandomState":
        return cls(**plain)
