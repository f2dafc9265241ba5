"""A step's count in each mode. It is the same for every card."""

from collections.abc import Sequence
from typing import Literal

from autoprec.core.errors import AutoprecError
from autoprec.cost.counting import Count, Counted
from autoprec.cost.fp8_layers import ChooseFp8Layers
from autoprec.cost.op_counts import OpCounts
from autoprec.cost.spreading import UNDER_A_POLICY, share_of
from autoprec.hardware.catalogue import Gpu
from autoprec.jobs.results import NoEstimate
from autoprec.jobs.spread import Spread
from autoprec.process.executor import Executor, accident_in_fp32
from autoprec.process.messages import AccidentError
from autoprec.recipes.fp8_settings import INSTALL_TORCHAO, Fp8, has_torchao
from autoprec.recipes.modes import Mode
from autoprec.recipes.recipe import Recipe
from autoprec.trials.task import NeedsValues


def has_mode(gpu: Gpu, mode: Mode) -> bool:
    return gpu.describe().precisions[mode] != "unavailable"


class _Unavailable(Exception):
    """The mode cannot be applied, through no fault in the user's code."""


class CountedModes:
    """fp32 is always counted, since speed-ups are over it. Its failure is an error."""

    def __init__(self, executor: Executor, modes: Sequence[Mode], *, compile: bool) -> None:
        self.compiled = compile or executor.profile.compiles
        self.parameters = executor.profile.modules[""]
        self.spread, self.today = executor.profile.spread, executor.profile.today
        self.steps: dict[Mode, Counted] = {}
        self.notes: list[str] = []
        self._executor = executor
        self._obstacles: dict[Mode, tuple[Literal["unavailable", "failed"], str]] = {}
        try:
            self.fp32 = self._count(Mode.FP32)
        except AccidentError as accident:
            raise accident_in_fp32(accident.fault) from None
        if any(kernel.arithmetic == "tf32" for kernel in self.fp32.counts.kernels):
            self.notes.append(
                "As by torch's default, fp32 runs convolutions and RNNs in TF32 on cards with it."
            )
        for mode in modes:
            form = self._form_of(mode, self.spread)
            if not self._counted(form):
                self._obstacles[mode] = self._obstacles[form]
        if self._obstacles.keys() >= set(modes):
            raise AutoprecError("\n".join(reason for _, reason in self._obstacles.values()))
        self.notes += executor.profile.notes
        if executor.profile.is_quantised:
            self.notes.append(
                "Warning: quantised layers are counted as the CPU's code for them runs, which is "
                "not a GPU's. Their time and their working memory may be far off."
            )

    def share(self, mode: Mode, spread: Spread | None = None) -> OpCounts:
        """One GPU's, in the job as it is or in another."""
        spread = spread or self.spread
        counted = self._counted(self._form_of(mode, spread)) or self.steps[mode]
        return share_of(counted.counts, spread, mode, counted.batches)

    def checkpointed(self, mode: Mode) -> OpCounts | None:
        """None if the model cannot be counted so."""
        count = Count(recipe=self._recipe(self._form_of(mode, self.spread)), checkpoints=True)
        try:
            counted = self._executor.run(count)
        except (AutoprecError, AccidentError):
            return None
        return share_of(counted.counts, self.spread, mode, counted.batches)

    def in_half_weights(self, gpu: Gpu) -> Mode | None:
        """fp16 weights seldom train."""
        is_native = gpu.describe().precisions[Mode.BF16_TRUE] == "accelerated"
        return Mode.BF16_TRUE if is_native and self._counted(Mode.BF16_TRUE) else None

    def why_none(self, gpu: Gpu, mode: Mode) -> NoEstimate | None:
        obstacle = self._obstacles.get(mode)
        if not has_mode(gpu, mode):
            obstacle = "unavailable", "the card lacks that mode"
        if obstacle is None:
            return None
        return NoEstimate(target=gpu.id, precision=mode, status=obstacle[0], reason=obstacle[1])

    def _form_of(self, mode: Mode, spread: Spread) -> Mode:
        return UNDER_A_POLICY.get(mode, mode) if spread.shards > 1 else mode

    def _counted(self, mode: Mode) -> Counted | None:
        if mode not in self.steps and mode not in self._obstacles:
            self._try(mode)
        return self.steps.get(mode)

    def _try(self, mode: Mode) -> None:
        try:
            self._count(mode)
        except NeedsValues:
            raise
        except _Unavailable as reason:
            self._obstacles[mode] = "unavailable", f"{mode} {reason}"
        except AccidentError as accident:
            self._obstacles[mode] = "failed", f"in {mode}, the process {accident}"
        except AutoprecError as error:
            self._obstacles[mode] = "failed", f"in {mode}, {str(error).splitlines()[0]}"

    def _count(self, mode: Mode) -> Counted:
        self._executor.progress.stage(f"counting {mode}", 0)
        counted = self.steps[mode] = self._executor.run(Count(recipe=self._recipe(mode)))
        self.notes += counted.notes
        return counted

    def _recipe(self, mode: Mode) -> Recipe:
        recipe = Recipe(precision=mode, autocast_cache=mode.autocasts, compile=self.compiled)
        return recipe.replace(fp8=self._fp8()) if mode.uses_fp8 else recipe

    def _fp8(self) -> Fp8:
        if not has_torchao():
            raise _Unavailable(f"needs torchao: {INSTALL_TORCHAO}")
        card = self._executor.hardware
        layers = self._executor.run(ChooseFp8Layers(hardware=card, compiled=self.compiled))
        if not layers.count:
            raise _Unavailable("needs a linear layer whose sides are multiples of 16")
        if layers.skip:
            self.notes.append(
                f"fp8-mixed uses fp8 in the {layers.gaining:,} of {layers.count:,} linear layers "
                f"that gain from it on the {card.name}."
            )
        return Fp8(skip=layers.skip)
