"""A stand-in for GPUs that are not here: their driver, and torch's view of them."""

from dataclasses import dataclass, field
from types import SimpleNamespace

import pynvml
import pytest
import torch


@dataclass
class Card:
    name: str | bytes
    capability: tuple[int, int]
    uuid: str
    utilisation: int = 0
    throttle_bits: int = 0
    other_processes: int = 0
    architecture: str = ""
    uuid_prefix: str = "GPU-"
    errors: dict = field(default_factory=dict)
    """What running an op raises, by dtype."""
    has_context: bool = False


class Machine:
    def __init__(self, monkeypatch):
        self.patch = monkeypatch
        self.cards = []
        self.visible = []
        self.driver_sessions = 0
        self.build(cuda="12.8")
        self._stand_in_for_torch()
        self._stand_in_for_nvml()

    def add(self, name, capability, *, visible=True, **state):
        card = Card(name, capability, f"uuid-{len(self.cards)}", **state)
        self.cards.append(card)
        if visible:
            self.visible.append(card)
        return card

    def build(self, *, cuda=None, hip=None):
        self.patch.setattr(torch.version, "cuda", cuda)
        self.patch.setattr(torch.version, "hip", hip)

    def add_apple_gpu(self, **state):
        self.apple = Card("Apple", (0, 0), "", **state)
        self.patch.setattr(torch.backends.mps, "is_available", lambda: True)

    def break_query(self, name, error):
        def broken(*_):
            raise error

        self.patch.setattr(pynvml, name, broken)

    def _stand_in_for_torch(self):
        ones = torch.ones

        def ones_on_card(*shape, device, dtype):
            card = self.apple if device == "mps" else self.visible[int(device[len("cuda:") :])]
            card.has_context, card.utilisation = True, 100
            if dtype in card.errors:
                raise card.errors[dtype]
            return ones(*shape, dtype=dtype)

        def properties(index):
            card = self.visible[index]
            return SimpleNamespace(
                name=card.name,
                major=card.capability[0],
                minor=card.capability[1],
                uuid=card.uuid,
                gcnArchName=card.architecture,
                total_memory=15 * 2**30,
            )

        self.patch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        self.patch.setattr(torch, "ones", ones_on_card)
        self.patch.setattr(torch.backends.mps, "is_available", lambda: False)
        self.patch.setattr(torch.cuda, "is_available", lambda: bool(self.visible))
        self.patch.setattr(torch.cuda, "device_count", lambda: len(self.visible))
        self.patch.setattr(torch.cuda, "get_device_properties", properties)

    def _stand_in_for_nvml(self):
        def start():
            self.driver_sessions += 1

        def stop():
            self.driver_sessions -= 1

        def by_uuid(uuid):
            for card in self.cards:
                if card.uuid_prefix + card.uuid == uuid:
                    return card
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)

        def processes(card):
            count = card.other_processes + card.has_context
            return [SimpleNamespace(pid=1, usedGpuMemory=None)] * count

        def once_started(query):
            def guarded(*args):
                if not self.driver_sessions:
                    raise pynvml.NVMLError(pynvml.NVML_ERROR_UNINITIALIZED)
                return query(*args)

            return guarded

        queries = {
            "nvmlShutdown": stop,
            "nvmlDeviceGetCount": lambda: len(self.cards),
            "nvmlDeviceGetHandleByIndex": lambda index: self.cards[index],
            "nvmlDeviceGetHandleByUUID": by_uuid,
            "nvmlDeviceGetName": lambda card: card.name,
            "nvmlDeviceGetCudaComputeCapability": lambda card: card.capability,
            "nvmlDeviceGetUtilizationRates": lambda card: SimpleNamespace(gpu=card.utilisation),
            "nvmlDeviceGetCurrentClocksEventReasons": lambda card: card.throttle_bits,
            "nvmlDeviceGetCurrentClocksThrottleReasons": lambda card: card.throttle_bits,
            "nvmlDeviceGetComputeRunningProcesses": processes,
        }
        # `setattr` refuses a name that the real bindings lack.
        self.patch.setattr(pynvml, "nvmlInit", start)
        for name, query in queries.items():
            self.patch.setattr(pynvml, name, once_started(query))


@pytest.fixture
def machine(monkeypatch):
    machine = Machine(monkeypatch)
    yield machine
    assert machine.driver_sessions == 0, "NVML was left running"
