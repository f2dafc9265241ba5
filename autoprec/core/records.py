"""The base of every record, and the value types that people type by hand."""

import math
import re
from collections.abc import Mapping
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from autoprec.core.errors import AutoprecError, suggestion

KeyPath = tuple[str | int, ...]
R = TypeVar("R", bound="Record")


class Record(BaseModel):
    """Immutable, validated data that can cross a process boundary or go into a file."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", ser_json_inf_nan="constants", defer_build=True
    )

    def replace(self: R, **changes: Any) -> R:
        return self.model_copy(update=changes)

    def to_dict(self) -> dict[str, Any]:
        """Plain data that is strict JSON: a non-finite number becomes None."""
        plain: dict[str, Any] = _finite_only(self.model_dump(mode="json"))
        return plain


def _finite_only(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite_only(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_finite_only(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


class InvalidValue(AutoprecError):
    """A value that failed validation, with the keys that lead to it."""

    def __init__(self, message: str, keys: KeyPath = ()) -> None:
        super().__init__(message)
        self.keys = keys


def validate(kind: type[R], data: Any) -> R:
    """Build a record from what a user wrote, or raise an error in their terms."""
    try:
        return kind.model_validate(dict(data) if isinstance(data, Mapping) else data)
    except ValidationError as error:
        # A misspelt key also shows as a missing one; the misspelling is the cause.
        problem = min(error.errors(), key=lambda found: found["type"] != "extra_forbidden")
        keys = problem["loc"]
        name = ".".join(key for key in keys if isinstance(key, str))
        if problem["type"] == "extra_forbidden":
            message = f"unknown key '{name}'{suggestion(str(keys[-1]), _key_names(kind))}"
        elif problem["type"] == "missing":
            message = f"'{name}' is missing"
        elif problem["type"] == "value_error":
            message = f"{name}: {problem['ctx']['error']}".removeprefix(": ")
        else:
            rule = "should be a mapping" if problem["type"] == "model_type" else problem["msg"]
            found = f"{problem['input']!r:.60}"
            message = f"{name or 'it'} {rule.removeprefix('Input ')}, not {found}"
        raise InvalidValue(message, keys) from None


def _key_names(kind: type[Record]) -> set[str]:
    schema = kind.model_json_schema()
    parts = [schema, *schema.get("$defs", {}).values()]
    return {name for part in parts for name in part.get("properties", ())}


def _folded(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _share(value: Any) -> Any:
    if isinstance(value, str) and (match := re.fullmatch(r"\s*(\d*\.?\d+)\s*%\s*", value)):
        return float(f"{match[1]}e-2")
    return value


def _seconds(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    part = r"(\d*\.?\d+)\s*(?:(h)(?:ours?|rs?)?|(m)(?:inutes?|ins?)?|s(?:econds?|ecs?)?|$)\s*"
    text = value.strip().lower()
    if not text or re.sub(part, "", text):
        raise ValueError(f"'{value}' is not a length of time; write 90s, 10m or 1h30m")
    return sum(
        float(amount) * (3600 if hours else 60 if minutes else 1)
        for amount, hours, minutes in re.findall(part, text)
    )


def listed(value: Any) -> Any:
    """Let a single value, or none, stand for a list."""
    if value is None:
        return ()
    return (value,) if isinstance(value, str) else value


AnyCase = BeforeValidator(_folded)
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Share = Annotated[float, Field(ge=0, allow_inf_nan=False), BeforeValidator(_share)]
Seconds = Annotated[Positive, BeforeValidator(_seconds)]
