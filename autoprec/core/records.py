"""The base of every record, and the value types that people type by hand."""

import math
import re
import unicodedata
from collections.abc import Mapping
from typing import Annotated, Any, TypeVar, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from autoprec.core.errors import AutoprecError, suggestion

KeyPath = tuple[str | int, ...]
R = TypeVar("R", bound="Record")

_INTEGER_LIMIT = 10**100
_RULES = {"model_type": "should be a mapping", "bool_parsing": "should be true or false"}
_NUMBER = r"(\d+(?:\.\d*)?|\.\d+)"
_DURATION = re.compile(
    rf"(?:{_NUMBER}\s*h(?:ours?|rs?)?\s*)?"
    rf"(?:{_NUMBER}\s*m(?:inutes?|ins?)?\s*)?"
    rf"(?:{_NUMBER}\s*s(?:econds?|ecs?)?)?"
)


class Record(BaseModel):
    """Immutable, validated data that can cross a process boundary or go into a file."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", ser_json_inf_nan="constants", defer_build=True
    )

    def replace(self: R, **changes: Any) -> R:
        return self.model_copy(update=changes)

    def to_dict(self, *, exclude_defaults: bool = False) -> dict[str, Any]:
        """Plain data that is strict JSON: a non-finite number becomes None."""
        plain: dict[str, Any] = _finite_only(
            self.model_dump(mode="json", exclude_defaults=exclude_defaults)
        )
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
        record = kind.model_validate(dict(data) if isinstance(data, Mapping) else data)
    except ValidationError as error:
        # A misspelt key also shows as a missing one; the misspelling is the cause.
        problem = min(error.errors(), key=lambda found: found["type"] != "extra_forbidden")
        keys = problem["loc"]
        name = ".".join(key for key in keys if isinstance(key, str))
        if problem["type"] == "extra_forbidden":
            known = _key_names(kind, keys[:-1])
            message = f"unknown key '{name}'{suggestion(str(keys[-1]), known)}"
        elif problem["type"] == "missing":
            message = f"'{name}' is missing"
        elif problem["input"] is None and name:
            message = f"'{name}' has no value"
        elif problem["type"] == "value_error":
            message = f"{name}: {problem['ctx']['error']}".removeprefix(": ")
        else:
            rule = _RULES.get(problem["type"], problem["msg"])
            found = f"{problem['input']!r:.60}"
            message = f"{name or 'it'} {rule.removeprefix('Input ')}, not {found}"
        raise InvalidValue(message, keys) from None
    _refuse_huge_integers(record, ())
    return record


def _refuse_huge_integers(value: Any, keys: KeyPath) -> None:
    """Python's have no limit, but floats do."""
    if isinstance(value, int) and abs(value) >= _INTEGER_LIMIT:
        name = ".".join(key for key in keys if isinstance(key, str))
        raise InvalidValue(f"{name} is too large", keys)
    if isinstance(value, Record | tuple):
        for key, item in value if isinstance(value, Record) else enumerate(value):
            _refuse_huge_integers(item, (*keys, key))


def _key_names(kind: Any, keys: KeyPath) -> list[str]:
    """The keys that the record at `keys` allows: one from elsewhere would be a false hint."""
    if not (isinstance(kind, type) and hasattr(kind, "model_fields")):  # optional, or a list
        return [name for inner in get_args(kind) for name in _key_names(inner, keys)]
    names = [key for key in keys if isinstance(key, str)]
    if not names:
        return list(kind.model_fields)
    field = kind.model_fields.get(names[0])
    return _key_names(field.annotation, tuple(names[1:])) if field else []


def folded(value: Any) -> Any:
    """A keyword, whatever its letter case and width."""
    return unicodedata.normalize("NFKC", value).strip().lower() if isinstance(value, str) else value


def _share(value: Any) -> Any:
    if isinstance(value, str) and (match := re.fullmatch(rf"{_NUMBER}\s*%", folded(value))):
        return float(f"{match[1]}e-2")
    return value


def _seconds(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    text = folded(value)
    if re.fullmatch(_NUMBER, text):
        return float(text)
    # Beside a unit, every number needs its own: 1h30 could mean minutes or seconds.
    if not text or not (match := _DURATION.fullmatch(text)):
        raise ValueError(f"'{value}' is not a length of time; write 90s, 10m or 1h30m")
    hours, minutes, seconds = map(float, match.groups("0"))
    return 3600 * hours + 60 * minutes + seconds


def listed(value: Any) -> Any:
    """Let a single value, or none, stand for a list."""
    if value is None:
        return ()
    return (value,) if isinstance(value, str) else value


AnyCase = BeforeValidator(folded)
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Share = Annotated[float, Field(ge=0, allow_inf_nan=False), BeforeValidator(_share)]
Seconds = Annotated[Positive, BeforeValidator(_seconds)]
