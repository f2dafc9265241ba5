"""A workload: the functions that define a training job."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, fields
from typing import Any

from autoprec.core.errors import AutoprecError


@dataclass(frozen=True, kw_only=True)
class Workload:
    """The functions of a model file, for code that has no file, such as a notebook's.

    Example:
        >>> workload = autoprec.Workload(
        ...     build_model=lambda: torch.nn.Linear(4, 1),
        ...     train_data=lambda: [torch.randn(8, 4) for _ in range(20)],
        ...     compute_loss=lambda model, batch: model(batch).square().mean(),
        ... )
        >>> autoprec.tune(workload, target="t4").status
        'recommended'
    """

    build_model: Callable[[], Any]
    """Returns a fresh `nn.Module`."""
    train_data: Callable[[], Iterable[Any]]
    """Returns batches: a list, a DataLoader or a generator."""
    compute_loss: Callable[[Any, Any], Any] | None = None
    """Takes the model and a batch. Default: `training_step`, or `model(**batch).loss`."""
    val_data: Callable[[], Iterable[Any]] | None = None
    """Default: some training batches are held out."""
    build_optimizer: Callable[[Any], Any] | None = None
    """Takes the model. Default: `configure_optimizers`, or AdamW."""
    build_scheduler: Callable[[Any], Any] | None = None
    """Takes the optimizer. The scheduler is stepped after each update."""
    evaluate: Callable[[Any, Any], float] | None = None
    """Takes the model and the validation batches, and returns a score. Higher is better."""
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
MISSPELLING_SIMILARITY = 0.85
