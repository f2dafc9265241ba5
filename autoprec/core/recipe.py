"""A recipe: everything autoprec may change about training."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, get_args

from pydantic import BeforeValidator, NonNegativeInt, PositiveInt, model_validator

from autoprec.core.limits import LIMITS
from autoprec.core.modes import Mode, ModeName, parse_mode
from autoprec.core.records import Positive, Record, listed, validate
from autoprec.core.wording import counted, scale

Knob = Literal["keep_fp32", "loss_scale", "eps", "clip_norm", "lr_scale", "warmup_steps", "amsgrad"]
KNOBS: tuple[Knob, ...] = get_args(Knob)
OPTIMIZER_KNOBS: tuple[Knob, ...] = ("eps", "clip_norm", "lr_scale", "warmup_steps", "amsgrad")


class LossScale(Record):
    """Loss scaling, with the defaults of torch's GradScaler."""

    init: Positive = 65536.0
    dynamic: bool = True
    growth_interval: PositiveInt = 2000

    @property
    def collapse_point(self) -> float:
        """Below this, a dynamic scale shrinks gradients instead of protecting them."""
        return min(1.0, self.init * LIMITS.scale_kept)


class Recipe(Record):
    """A precision mode and the changes that go with it. A key left out changes nothing."""

    precision: ModeName = Mode.FP32
    keep_fp32: Annotated[tuple[str, ...], BeforeValidator(listed)] = ()
    loss_scale: LossScale | None = None
    eps: Positive | None = None
    clip_norm: Positive | None = None
    lr_scale: Positive = 1.0
    warmup_steps: NonNegativeInt = 0
    amsgrad: bool = False

    @model_validator(mode="before")
    @classmethod
    def _scale_fp16_by_default(cls, data: Any) -> Any:
        if not isinstance(data, dict) or "loss_scale" in data:
            return data
        try:
            mode = parse_mode(data.get("precision", Mode.FP32))
        except ValueError:
            return data  # the field's own validation reports it, with its position
        return {**data, "loss_scale": LossScale()} if mode.half == "fp16" else data

    def in_mode(self, mode: Mode) -> "Recipe":
        """The same optimizer settings in another mode, with that mode's defaults."""
        return Recipe(precision=mode, **{knob: getattr(self, knob) for knob in OPTIMIZER_KNOBS})

    def starting_at(self, scale: float) -> "Recipe":
        return self.replace(loss_scale=(self.loss_scale or LossScale()).replace(init=scale))

    def differences(self, other: "Recipe") -> list[Knob]:
        return [knob for knob in KNOBS if getattr(self, knob) != getattr(other, knob)]

    def changes(self, start: "Recipe") -> list[Knob]:
        """The knobs turned since `start`, the user's own settings.

        A lower starting scale is none of them: a dynamic scaler would get there by itself.
        """
        plain = start.in_mode(self.precision)
        if (
            self.loss_scale
            and plain.loss_scale
            and 1 <= self.loss_scale.init < plain.loss_scale.init
        ):
            plain = plain.starting_at(self.loss_scale.init)
        return self.differences(plain)

    def describe(self, knob: Knob) -> str:
        """One knob's setting in a few words."""
        if knob == "keep_fp32":
            return counted(len(self.keep_fp32), "fp32 module")
        if knob == "loss_scale":
            if self.loss_scale is None:
                return "no loss scale"
            return (
                f"{'' if self.loss_scale.dynamic else 'static '}scale {scale(self.loss_scale.init)}"
            )
        value = getattr(self, knob)
        if knob == "amsgrad":
            return "amsgrad" if value else "no amsgrad"
        label = {"clip_norm": "clip ", "lr_scale": "LR x", "warmup_steps": "warm-up "}
        return f"{label.get(knob, f'{knob} ')}{'unset' if value is None else f'{value:g}'}"


RecipeLike = Recipe | Mapping[str, Any] | str


def as_recipe(recipe: RecipeLike) -> Recipe:
    """Accept a recipe, its keys as a mapping, or just a mode's name."""
    if isinstance(recipe, Recipe):
        return recipe
    return validate(Recipe, {"precision": recipe} if isinstance(recipe, str) else recipe)
