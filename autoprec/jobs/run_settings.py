"""What a real run starts from: a baseline or a mode, and the repairs of an earlier run."""

from pathlib import Path

from autoprec.core.errors import AutoprecError
from autoprec.core.files import shown
from autoprec.core.records import Record
from autoprec.hardware.devices import Hardware
from autoprec.jobs.baseline import Baseline, baseline_path, load_recipe
from autoprec.jobs.options import Method
from autoprec.jobs.repairs import repairs_path
from autoprec.jobs.script import Script
from autoprec.recipes.calls import Call
from autoprec.recipes.modes import Mode
from autoprec.recipes.recipe import Recipe, as_recipe

# bf16 first: it is as fast, and needs no loss scale.
_MIXED = (Mode.BF16_MIXED, Mode.FP16_MIXED)


class RunSettings(Record):
    """What `autoprec run` tells the script's processes."""

    script: Script
    recipe: Recipe
    hardware: Hardware
    guard: bool
    rewind: bool = False
    baseline: str | None = None
    is_mode_a_guess: bool = False
    """Neither a baseline nor the user has named it."""
    repairs: str | None = None
    """The file that they are saved in."""
    healed: Recipe | None = None
    """With those of an earlier run."""
    calls: tuple[Call, ...] | None = None
    half_only: tuple[str, ...] = ()
    trial_steps: int = 0

    @classmethod
    def tuned(
        cls, script: Script, path: Path, baseline: Baseline, **options: bool
    ) -> "RunSettings":
        return cls(
            script=script.hidden(),
            recipe=baseline.recipe,
            hardware=baseline.hardware,
            baseline=str(baseline_path(path).absolute()),
            calls=baseline.calls,
            half_only=baseline.half_only,
            trial_steps=baseline.options.steps,
            **options,
        )._with_earlier_repairs()

    @classmethod
    def untuned(
        cls, script: Script, hardware: Hardware, precision: str | None, **options: bool
    ) -> "RunSettings":
        fast = (mode for mode in _MIXED if hardware.precisions[mode] == "accelerated")
        recipe = as_recipe(precision or next(fast, Mode.FP32))
        mode = recipe.precision
        if mode.half_optimizer:
            raise AutoprecError(
                f"{mode} may lose small updates, which no audit of one step can see; find a recipe "
                f"with `autoprec tune --precision {mode}` first"
            )
        if hardware.precisions[mode] == "unavailable":
            raise AutoprecError(f"the {hardware.name} cannot run {mode}")
        return cls(
            script=script.hidden(),
            recipe=recipe,
            hardware=hardware,
            is_mode_a_guess=not precision,
            trial_steps=Method().steps,
            **options,
        )._with_earlier_repairs()

    @property
    def news(self) -> str | None:
        """To tell before the run starts."""
        if self.gains_nothing:
            return (
                f"the {self.hardware.name} gains nothing from mixed precision, so the script runs "
                "as it is written, in fp32 unless it says otherwise."
            )
        if self.healed and self.repairs:
            return f"starting from the repairs in {shown(self.repairs)}; delete it to forget them."
        return None

    @property
    def gains_nothing(self) -> bool:
        return self.is_mode_a_guess and self.recipe.precision is Mode.FP32 and not self.rewind

    def _with_earlier_repairs(self) -> "RunSettings":
        if self.rewind and not self.guard:
            raise AutoprecError("rewinding needs the guard")
        path = repairs_path(self.script, self.recipe.precision)
        healed = self.recipe.with_repairs_of(load_recipe(path)) if path.exists() else self.recipe
        # Machines need not have the same file, and their ranks must have the same loss scale.
        healed = healed.replace(loss_scale=self.recipe.loss_scale)
        return self.replace(repairs=str(path), healed=None if healed == self.recipe else healed)
