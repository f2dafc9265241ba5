"""The options of a run, the same on the command line, in a suite and in Python."""

import os
import re
from contextlib import suppress
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeInt,
    PositiveInt,
    field_validator,
    model_validator,
)

from autoprec.core.errors import suggestion
from autoprec.core.records import AnyCase, Positive, Record, Seconds, Share, listed
from autoprec.recipes.modes import ModeName
from autoprec.recipes.recipe import KNOBS, Recipe
from autoprec.verdict.limits import LIMITS, Tolerances
from autoprec.verdict.metrics import words_of

_KNOB_NAMES = {
    spelling: name for name, knob in KNOBS.items() for spelling in (name, knob.alias or name)
}


def _knob(value: Any) -> str:
    name = str(value).strip().lower().replace("-", "_")
    if name not in _KNOB_NAMES:
        raise ValueError(
            f"'{value}' is not a knob{suggestion(name, _KNOB_NAMES)}; "
            f"choose from {', '.join(KNOBS)}"
        )
    return _KNOB_NAMES[name]


def _metric_name(name: str) -> str:
    if not words_of(name):
        raise ValueError(f"'{name}' is not a metric's name; write the words before its number")
    return name


_MetricNames = Annotated[
    tuple[Annotated[str, AfterValidator(_metric_name)], ...], BeforeValidator(listed)
]


class Method(Record):
    """The options that shape the answer. A baseline stores them."""

    target: str | None = None
    precision: Annotated[tuple[ModeName, ...], BeforeValidator(listed)] = ()
    objective: Annotated[Literal["speed", "memory"], AnyCase] = "speed"
    compile: bool = False
    tolerance: Share = 0.01
    metric_tolerance: Share = 0.01
    maximize: _MetricNames = ()
    minimize: _MetricNames = ()
    pin: Annotated[tuple[Annotated[str, BeforeValidator(_knob)], ...], BeforeValidator(listed)] = ()
    steps: Annotated[int, Field(ge=LIMITS.validations)] = 60
    val_batches: PositiveInt = 16
    trial_batch: PositiveInt | None = None
    """How many samples of each batch trials take. In a baseline, None is all of them."""
    seed: Annotated[int, Field(ge=0, lt=2**31)] = 0
    trials: NonNegativeInt = 0
    clip_norm: Positive | None = None
    accumulate: PositiveInt = 1
    checkpoint: str | None = None

    @field_validator("tolerance")
    @classmethod
    def _is_a_share(cls, value: float) -> float:
        if not 0 < value < 1:
            raise ValueError(f"{value:g} is not between 0 and 1; for one percent write 0.01 or 1%")
        return value

    @model_validator(mode="after")
    def _has_one_direction(self) -> "Method":
        higher = set(map(words_of, self.maximize))
        if both := [name for name in self.minimize if words_of(name) in higher]:
            raise ValueError(f"'{both[0]}' cannot be both maximized and minimized")
        return self

    @property
    def metric_names(self) -> tuple[str, ...]:
        return (*self.maximize, *self.minimize)

    @property
    def tolerances(self) -> Tolerances:
        return Tolerances(loss=self.tolerance, metric=self.metric_tolerance)

    @property
    def own_settings(self) -> Recipe:
        """What the user trains with today."""
        return Recipe(clip_norm=self.clip_norm)


def _host(text: str) -> str:
    """Or the path of a Unix socket."""
    if (text := text.strip()).startswith("/"):
        return text
    with suppress(ValueError):
        address = urlsplit(f"//{text}")
        if address.hostname and address.port != 0 and re.fullmatch(r"[\w.:\[\]-]+", text):
            return text
    raise ValueError(f"'{text}' is not a host; write it as db.example.com or 10.0.0.5:5432")


def _paths(value: Any) -> Any:
    values = [value] if isinstance(value, os.PathLike) else listed(value)
    if not isinstance(values, list | tuple):
        return values
    return [os.fspath(one) if isinstance(one, os.PathLike) else one for one in values]


class Permits(Record):
    """What trials may do for real."""

    allow_network: Annotated[
        tuple[Annotated[str, AfterValidator(_host)], ...], BeforeValidator(listed)
    ] = ()
    keep: Annotated[tuple[Annotated[str, Field(min_length=1)], ...], BeforeValidator(_paths)] = ()


class Options(Method, Permits):
    """The method, plus where and for how long it runs."""

    device: Annotated[str | None, AnyCase] = None
    out: str | None = None
    budget: Seconds | None = None
    hang_timeout: Seconds = 600.0
    workers: PositiveInt = 1
    cluster: str | None = None

    @property
    def method(self) -> Method:
        return Method(**{name: getattr(self, name) for name in Method.model_fields})


class EstimateOptions(Permits):
    target: Annotated[tuple[str, ...], BeforeValidator(listed)] = ()
    precision: Annotated[tuple[ModeName, ...], BeforeValidator(listed)] = ()
    batch_size: Annotated[int, Field(gt=0, le=2**24)] | None = None
    compile: bool = False
    total_steps: Positive | None = None
    price: Positive | None = None

    @model_validator(mode="after")
    def _price_needs_steps(self) -> "EstimateOptions":
        if self.price and not self.total_steps:
            raise ValueError("a price gives a cost only together with --total-steps")
        return self
