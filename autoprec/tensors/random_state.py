"""The random number generators that a workload may draw from."""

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


@dataclass(frozen=True)
class RandomState:
    python: Any
    numpy: Any
    cpu: Tensor
    accelerator: Tensor | None
    device_type: str

    @classmethod
    def capture(
        cls, device: torch.device = CPU, like: "RandomState | None" = None
    ) -> "RandomState":
        """Python's and NumPy's are slow to read. With `like`, they are taken from that."""
        accelerator = None
        if device.type != "cpu":
            accelerator = torch.get_device_module(device).get_rng_state(device)
        return cls(
            like.python if like else random.getstate(),
            like.numpy if like else np.random.get_state(),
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

    def has_drawn_outside_torch(self) -> bool:
        _, keys, *rest = np.random.get_state()
        is_same = np.array_equal(keys, self.numpy[1]) and rest == [*self.numpy[2:]]
        return not is_same or random.getstate() != self.python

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
