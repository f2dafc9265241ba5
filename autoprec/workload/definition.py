"""A workload: the functions that define a training job."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, fields
from typing import Any

from autoprec.core.errors import AutoprecError


@dataclass(frozen=True, kw_only=True)
class Workload:
    """The functions of a model file, for code that has no file, such as a notebook's."""

    build_model: Callable[[], Any]
    train_data: Callable[[], Iterable[Any]]
    compute_loss: Callable[[Any, Any], Any] | None = None
    val_data: Callable[[], Iterable[Any]] | None = None
    build_optimizer: Callable[[Any], Any] | None = None
    build_scheduler: Callable[[Any], Any] | None = None
    evaluate: Callable[[Any, Any], float] | None = None
    name: str = "workload"
    """Names the folder under `reports/`."""

    def __post_init__(self) -> None:
        for name in FUNCTIONS:
            value = getattr(self, name)
            # A model is callable too, but only its class builds one.
            is_a_model = hasattr(type(value), "state_dict") and name == "build_model"
            if is_a_model or not (callable(value) or (value is None and name not in REQUIRED)):
                raise AutoprecError(f"{name} must be a function, not a {type(value).__name__}")


FUNCTIONS = tuple(field.name for field in fields(Workload) if field.name != "name")
REQUIRED = ("build_model", "train_data")
