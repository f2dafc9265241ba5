"""What a task knows of the user's training. Each front end supplies one of these."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from autoprec.emulation.numerics import cuda_numerics
from autoprec.hardware.devices import Hardware
from autoprec.hardware.probe import probe_device
from autoprec.recipes.modes import Mode
from autoprec.recipes.recipe import Recipe
from autoprec.step.saved_step import SavedStep
from autoprec.tensors.ops import sample_of
from autoprec.torch_compat.autocast_blocks import autocast_ignored
from autoprec.torch_compat.dtensors import local
from autoprec.torch_compat.tf32_switches import allow_tf32
from autoprec.trials.plan import Plan
from autoprec.trials.profile import Profile
from autoprec.trials.replayable import ReplayableStep
from autoprec.trials.setup import Setup
from autoprec.verdict.runs import Run


class WorkerContext:
    counted_passes = 1
    """How many of `sample_steps` are counted as one step."""
    accumulated_sizes: Sequence[int] = ()
    """For a script, the size of each batch that it accumulates in that step."""

    def __init__(self, setup: Setup, report: Callable[[int], None] = lambda passes: None) -> None:
        self.setup, self.method = setup, setup.method
        self.report = report
        """Called with the passes done since the last call; 0 is just a sign of life."""
        self.lifetime = ExitStack()
        self._convolutions_in_tf32 = True

    @cached_property
    def hardware(self) -> Hardware:
        """The real device."""
        return probe_device("cpu" if self.setup.emulated else self.setup.device)

    @cached_property
    def device(self) -> torch.device:
        device = torch.device(self.hardware.device or "cpu")
        if device.type == "cuda":
            torch.cuda.set_device(device)
        return device

    @property
    def has_tf32(self) -> bool:
        return (self.setup.emulated or self.hardware).precisions[Mode.TF32] != "unavailable"

    @cached_property
    def threads(self) -> int:
        """CPU threads for a trial."""
        return max(1, torch.get_num_threads() // self.setup.neighbours)

    def profile(self) -> Profile:
        raise NotImplementedError

    def train(self, plan: Plan) -> Run:
        """For a front end that is not started anew for each trial."""
        raise NotImplementedError

    def sample_steps(self, recipe: Recipe, count: int) -> Sequence[ReplayableStep]:
        """Training steps of a fresh model, to count and to time."""
        raise NotImplementedError

    def saved_steps(self, saved: SavedStep, path: Path) -> Sequence[ReplayableStep]:
        """Those that the guard saved, on the weights that it saved."""
        raise NotImplementedError

    def agreed(self, seconds: float) -> float:
        """Ranks that time a step together must all come to the same decisions."""
        return seconds

    def at_full_size(self) -> AbstractContextManager[None]:
        """In this block, `sample_steps` are on the batch that speed and memory are wanted for."""
        return nullcontext()

    @property
    def full_batch_size(self) -> int | None:
        """Where trials may take only part of each batch."""
        return None

    @contextmanager
    def numerics(self, recipe: Recipe, *, strict: bool = False) -> Iterator[None]:
        """The arithmetic that a run under this recipe sees; with `strict`, fp32 throughout."""
        torch.set_num_threads(self.threads)
        self.switch_to(recipe, strict=strict)
        with self.arithmetic(strict=strict):
            yield

    @contextmanager
    def arithmetic(self, *, strict: bool) -> Iterator[None]:
        emulates = self.setup.emulated is not None and not strict
        with (
            cuda_numerics(half=emulates, tf32=emulates and self.has_tf32),
            autocast_ignored() if strict else nullcontext(),
        ):
            yield

    def switch_to(self, recipe: Recipe, *, strict: bool = False) -> None:
        """Set what recipes that take turns have to share."""
        self._convolutions_in_tf32 = not strict
        allow_tf32(matmul=recipe.precision is Mode.TF32, convolution=not strict)


def fingerprint_of(tensors: Iterable[Tensor], earlier: str) -> str:
    digest = hashlib.sha256(earlier.encode())
    for tensor in tensors:
        if tensor.layout == torch.strided:
            digest.update(repr(sample_of(local(tensor), 64).tolist()).encode())
    return digest.hexdigest()[:16]
