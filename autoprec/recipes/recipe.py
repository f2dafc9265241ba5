"""A recipe: everything autoprec may change about training. Its fields are the table of knobs."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, get_args

from pydantic import BeforeValidator, NonNegativeInt, model_validator

from autoprec.core.records import AnyCase, Positive, Record, listed, validate
from autoprec.core.wording import counted
from autoprec.recipes.fp8_settings import Fp8, Scaling
from autoprec.recipes.knobs import (
    Choice,
    Effect,
    Fp8Scalings,
    Knob,
    LogRange,
    Modules,
    Problem,
    ScaleRange,
    StepRange,
    Switch,
    has_scalar,
)
from autoprec.recipes.loss_scaling import LossScale
from autoprec.recipes.modes import Mode, ModeName, parse_mode

_SMALL_UPDATES = {"stochastic": "stochastic rounding", "compensated": "compensated updates"}


class Recipe(Record):
    """A precision mode and the changes that go with it. A key left out changes nothing.

    Example:
        >>> Recipe(precision="fp16-mixed", keep_fp32=["head"]).loss_scale.init
        65536.0
    """

    precision: ModeName = Mode.FP32
    """The formats of the arithmetic, the weights and the optimizer, such as `bf16-mixed`."""

    keep_fp32: Annotated[
        tuple[str, ...],
        BeforeValidator(listed),
        Knob(
            effect=Effect.ARITHMETIC,
            values=Modules(),
            reaches=(Problem.IN_A_MODULE,),
            shown=lambda names: counted(len(names), "fp32 module"),
            alias="modules",
        ),
    ] = ()
    """Modules that run in fp32 on upcast inputs, by their names in `named_modules()`."""

    loss_scale: Annotated[
        LossScale | None,
        Knob(
            effect=Effect.ARITHMETIC,
            values=ScaleRange(exponents=(-12, 48), growth_intervals=(100, 500, 2000)),
            reaches=(Problem.GRADIENT_RANGE,),
            shown=lambda scaling: str(scaling or "no loss scale"),
            alias="scale",
            applies=lambda mode: mode.compute.needs_scaling,
        ),
    ] = None
    """Multiplies the loss, so that small gradients survive. The fp16 modes have one by default."""

    eps: Annotated[
        Positive | None,
        Knob(
            effect=Effect.OPTIMIZER,
            values=LogRange(1e-7, 1e-2),
            reaches=(Problem.SECOND_MOMENT_UNDERFLOW,),
            shown=lambda eps: f"eps {eps:g}" if eps else "eps unset",
            fits_group=has_scalar("eps"),
        ),
    ] = None
    """Replaces the optimizer's epsilon. With half weights, only for those stored in half."""

    clip_norm: Annotated[
        Positive | None,
        Knob(
            effect=Effect.OPTIMIZER,
            values=LogRange(0.01, 100.0),
            reaches=(Problem.DIVERGENCE, Problem.SECOND_MOMENT_OVERFLOW),
            shown=lambda norm: f"clip {norm:g}" if norm else "clip unset",
            alias="clip",
        ),
    ] = None
    """The most that the gradients' global norm may be, after unscaling."""

    lr_scale: Annotated[
        Positive,
        Knob(
            effect=Effect.OPTIMIZER,
            values=LogRange(0.001, 2.0),
            reaches=(Problem.DIVERGENCE,),
            shown="LR x{:g}".format,
            alias="lr",
            fits_group=has_scalar("lr"),
        ),
    ] = 1.0
    """Multiplies every group's learning rate, on top of any scheduler."""

    warmup_steps: Annotated[
        NonNegativeInt,
        Knob(
            effect=Effect.OPTIMIZER,
            values=StepRange(2),
            reaches=(Problem.DIVERGENCE,),
            shown="warm-up {:g}".format,
            alias="warmup",
            fits_group=has_scalar("lr"),
        ),
    ] = 0
    """The learning rate rises linearly over this many updates, on top of any scheduler."""

    amsgrad: Annotated[
        bool,
        Knob(
            effect=Effect.OPTIMIZER,
            values=Switch(),
            reaches=(Problem.DIVERGENCE,),
            shown=lambda on: "amsgrad" if on else "no amsgrad",
            fits_group=has_scalar("amsgrad"),
        ),
    ] = False
    """Makes Adam and AdamW divide by the largest second moment so far."""

    autocast_cache: Annotated[
        bool,
        Knob(
            effect=Effect.ARITHMETIC,
            values=Switch(),
            reaches=(Problem.AUTOCAST_CACHE,),
            shown=lambda on: "autocast's cache" if on else "autocast's cache off",
            alias="cache",
            applies=lambda mode: mode.autocasts,
        ),
    ] = False
    """Autocast casts each weight once in a forward pass, and not once for each use."""

    small_updates: Annotated[
        Literal["stochastic", "compensated"] | None,
        AnyCase,
        Knob(
            effect=Effect.ARITHMETIC,
            values=Choice(tuple(_SMALL_UPDATES)),
            reaches=(Problem.LOST_UPDATES,),
            shown=lambda method: _SMALL_UPDATES.get(method, "plain updates"),
            applies=lambda mode: mode is Mode.BF16_TRUE,
        ),
    ] = None
    """Keeps the updates that bf16 weights would round away."""

    fp8: Annotated[
        Fp8 | None,
        Knob(
            effect=Effect.ARITHMETIC,
            values=Fp8Scalings(get_args(Scaling)),
            reaches=(Problem.FP8_ROUNDING,),
            shown=str,
            applies=lambda mode: mode.uses_fp8,
        ),
    ] = None
    """For fp8-mixed: the scaling, and the layers to leave in bf16."""

    channels_last: Annotated[
        bool,
        Knob(
            effect=Effect.SPEED,
            values=Switch(),
            shown=lambda on: "channels-last" if on else "the model's own layout",
        ),
    ] = False
    """Stores the weights of convolutions with their channels innermost. Their outputs follow."""

    compile: Annotated[
        bool,
        Knob(
            effect=Effect.SPEED,
            values=Switch(),
            shown=lambda on: "torch.compile" if on else "no torch.compile",
        ),
    ] = False
    """Compiles the model's calls with `torch.compile`, in place."""

    fused_optimizer: Annotated[
        bool,
        Knob(
            effect=Effect.SPEED,
            values=Switch(),
            shown=lambda on: "fused optimizer" if on else "the optimizer's own kernels",
            alias="fused",
            fits_group=lambda group: "fused" in group,
        ),
    ] = False
    """Steps one of torch's optimizers with its fused kernel."""

    half_reduction: Annotated[
        bool,
        Knob(
            effect=Effect.SPEED,
            values=Switch(),
            shown=lambda on: f"gradients reduced in {'half' if on else 'fp32'}",
            applies=lambda mode: mode.autocasts,
        ),
    ] = False
    """FSDP averages the ranks' gradients in the mode's half format, and not in fp32."""

    cast_inputs: Annotated[
        bool,
        Knob(
            effect=Effect.SPEED,
            values=Switch(),
            shown=lambda on: "inputs cast to half" if on else "inputs left whole",
            applies=lambda mode: mode.autocasts,
        ),
    ] = False
    """Each module that FSDP shards gets its inputs in the mode's half format."""

    @model_validator(mode="before")
    @classmethod
    def _defaults_of_the_mode(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        try:
            mode = parse_mode(data.get("precision", Mode.FP32))
        except ValueError:
            return data  # the field's own validation reports it, with its position
        if data.get("small_updates") is not None and mode is not Mode.BF16_TRUE:
            raise ValueError(f"small_updates has no effect in {mode}; it goes with bf16-true")
        if mode.uses_fp8:
            return {**data, "fp8": data.get("fp8") or Fp8()}
        if data.get("fp8") is not None:
            raise ValueError(f"fp8 has no effect in {mode}; it goes with precision fp8-mixed")
        return {"loss_scale": LossScale(), **data} if mode.compute.needs_scaling else data

    def in_mode(self, mode: Mode) -> "Recipe":
        """The same settings in another mode, without the repairs of this one's arithmetic."""
        return self._with_only(mode, Effect.OPTIMIZER, Effect.SPEED)

    @property
    def named_modules(self) -> tuple[str, ...]:
        """Those that it keeps in a wider format than the rest."""
        return (*self.keep_fp32, *(self.fp8.skip if self.fp8 else ()))

    @property
    def twin(self) -> "Recipe":
        """fp32 with the same optimizer settings."""
        return self._with_only(Mode.FP32, Effect.OPTIMIZER)

    @property
    def variant(self) -> "Recipe":
        """The mode and its speed switches: what stays the same while a recipe is repaired."""
        return self._with_only(self.precision, Effect.SPEED)

    @property
    def is_plain_fp32(self) -> bool:
        """Whether it is the fp32 that speed-ups are measured against."""
        return self.variant == Recipe()

    def starting_at(self, scale: float) -> "Recipe":
        return self.replace(loss_scale=(self.loss_scale or LossScale()).replace(init=scale))

    def with_repairs_of(self, healed: "Recipe") -> "Recipe":
        """What a run has changed in the arithmetic, added to this."""
        recipe = self if self.precision is healed.precision else self.in_mode(healed.precision)
        return recipe.replace(
            keep_fp32=tuple(dict.fromkeys([*self.keep_fp32, *healed.keep_fp32])),
            loss_scale=healed.loss_scale,
            autocast_cache=self.autocast_cache and healed.autocast_cache,
        )

    def switched(self, *switches: str, on: bool = True) -> "Recipe":
        return self.replace(**dict.fromkeys(switches, on))

    def repairs(self, start: "Recipe") -> list[str]:
        """The changes since `start` that are not for speed."""
        return [knob for knob in self.changes(start) if knob not in SWITCHES]

    def differences(self, other: "Recipe") -> list[str]:
        return [knob for knob in KNOBS if getattr(self, knob) != getattr(other, knob)]

    def changes(self, start: "Recipe") -> list[str]:
        """The knobs turned since `start`, such as the user's own settings.

        A lower starting scale is none of them: a dynamic scaler would get there by itself. Nor is
        autocast's cache, which is on wherever it has been shown to be sound.
        """
        plain = start.in_mode(self.precision).replace(autocast_cache=self.autocast_cache)
        if (
            self.loss_scale
            and plain.loss_scale
            and 1 <= self.loss_scale.init < plain.loss_scale.init
        ):
            plain = plain.starting_at(self.loss_scale.init)
        return self.differences(plain)

    def describe(self, knob: str) -> str:
        """One knob's setting in a few words."""
        return KNOBS[knob].shown(getattr(self, knob))

    def label(self, start: "Recipe", separator: str = ", ") -> str:
        """The mode and its changes since `start`."""
        return separator.join([self.precision, *map(self.describe, self.changes(start))])

    def _with_only(self, mode: Mode, *effects: Effect) -> "Recipe":
        kept = {name: getattr(self, name) for name, knob in KNOBS.items() if knob.effect in effects}
        return Recipe(precision=mode, **kept)


KNOBS: dict[str, Knob] = {
    name: knob
    for name, field in Recipe.model_fields.items()
    for knob in field.metadata
    if isinstance(knob, Knob)
}

SWITCHES = tuple(name for name, knob in KNOBS.items() if knob.effect is Effect.SPEED)
"""In the order that they are tried: the optimizer's share of a step grows as the rest shrinks."""

OF_FSDP = ("half_reduction", "cast_inputs")

RecipeLike = Recipe | Mapping[str, Any] | str


def knobs_that_reach(*problems: Problem) -> list[str]:
    return [name for name, knob in KNOBS.items() if set(problems) & set(knob.reaches)]


def as_recipe(recipe: RecipeLike) -> Recipe:
    """Accept a recipe, its keys as a mapping, or just a mode's name."""
    if isinstance(recipe, Recipe):
        return recipe
    return validate(Recipe, {"precision": recipe} if isinstance(recipe, str) else recipe)
