"""Driving a LightningModule and a LightningDataModule. Their Trainer is real, but never fits."""

import math
from collections.abc import Mapping
from importlib import import_module
from types import SimpleNamespace
from typing import Any

from autoprec.core.errors import AutoprecError
from autoprec.core.user_code import calling, definition_of, quietly

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")
_START_HOOKS = (
    "on_fit_start",
    "on_train_start",
    "on_train_epoch_start",
    "on_validation_epoch_start",
)
# These can change what training does, and trials have no place for them.
_HOOKS_NOT_CALLED = (
    "on_train_batch_start",
    "on_before_backward",
    "backward",
    "on_after_backward",
    "on_before_optimizer_step",
    "configure_gradient_clipping",
    "optimizer_step",
    "on_before_zero_grad",
    "optimizer_zero_grad",
    "on_train_batch_end",
    "on_train_epoch_end",
)
# Long, so that a usual warm-up fits into it and a decay leaves trials near the peak learning rate.
_ASSUMED_STEPS, _FEWEST_EPOCHS = 20_000, 10
STEPS_PER_EPOCH_OF_A_STREAM = 1000


def trainer_for(owner: Any, batches: int | None = None, accumulate: int = 1) -> Any:
    """`batches` are those of an epoch."""
    name = next(
        name
        for name in _PACKAGES
        if any(k.__module__.startswith(name) for k in type(owner).__mro__)
    )
    epochs = math.ceil(_ASSUMED_STEPS / math.ceil((batches or _ASSUMED_STEPS) / accumulate))
    with quietly():
        trainer = import_module(name).Trainer(
            accelerator="cpu",
            max_steps=_ASSUMED_STEPS,
            max_epochs=max(_FEWEST_EPOCHS, epochs),
            accumulate_grad_batches=accumulate,
            logger=import_module(f"{name}.loggers.logger").DummyLogger(),
            plugins=[import_module(f"{name}.plugins.environments").LightningEnvironment()],
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
    trainer.state.fn = import_module(f"{name}.trainer.states").TrainerFn.FITTING
    trainer.training, trainer.fit_loop.max_batches = True, batches or math.inf
    # Or it would load the data itself, to count its steps.
    trainer.fit_loop._combined_loader = SimpleNamespace(iterables=range(batches or 0))
    return trainer


def steps_per_epoch(trainer: Any) -> int | None:
    batches = trainer.num_training_batches
    return None if batches == math.inf else math.ceil(batches / trainer.accumulate_grad_batches)


def set_clock(trainer: Any, step: int) -> None:
    loop, epoch = trainer.fit_loop, steps_per_epoch(trainer) or STEPS_PER_EPOCH_OF_A_STREAM
    loop.epoch_loop.automatic_optimization.optim_progress.optimizer.step.total.completed = step
    loop.epoch_progress.current.completed = step // epoch


def _inherits(value: Any, class_name: str) -> bool:
    return any(kind.__name__ == class_name for kind in type(value).__mro__)


def is_module(model: Any) -> bool:
    return _inherits(model, "LightningModule")


def has_loaders(data: Any) -> bool:
    return _inherits(data, "LightningDataModule") or is_module(data)


def overrides(owner: Any, method: str) -> bool:
    package = (getattr(getattr(owner, method), "__module__", None) or "").partition(".")[0]
    return package not in ("lightning", "pytorch_lightning")


def loader(owner: Any, notes: dict[str, str], *, validation: bool) -> Any:
    """The batches of a DataModule or a LightningModule. It may have none for validation."""
    if validation and not overrides(owner, "val_dataloader"):
        return None
    owner.trainer = trainer_for(owner)
    owner.prepare_data()
    owner.setup("fit")
    if not validation:
        return owner.train_dataloader()
    batches = owner.val_dataloader()
    several = list(batches.values()) if isinstance(batches, Mapping) else batches
    if not isinstance(several, list | tuple) or (
        several and not _inherits(several[0], "DataLoader")
    ):
        return batches
    if len(several) > 1:
        notes["loaders"] = (
            f"Validation uses the first of val_dataloader()'s {len(several)} loaders."
        )
    return several[0] if several else None


def prepare(module: Any, trainer: Any, notes: dict[str, str]) -> None:
    """Attach the module to the Trainer, and run its set-up hooks."""
    trainer.strategy.connect(module)
    notes["length"] = (
        f"The module's Trainer says that training lasts {trainer.max_steps:,} steps, or "
        f"{trainer.max_epochs:,} epochs."
    )
    _attach(module, trainer)
    with calling("setting up the LightningModule"):
        module.prepare_data()
        module.setup("fit")
        module.configure_model()
    _attach(module, trainer)  # to the parts that those have just built
    if not module.automatic_optimization:
        raise AutoprecError(
            f"{definition_of(module.training_step)}manual optimisation is not supported: "
            "training_step runs the backward pass and the update itself, so a recipe cannot scale "
            "or clip them"
        )
    if skipped := [hook for hook in _HOOKS_NOT_CALLED if overrides(module, hook)]:
        notes["hooks"] = f"Trials do not call the LightningModule's {', '.join(skipped)}."


def _attach(module: Any, trainer: Any) -> None:
    """Lightning's own `log` works only inside its loops."""

    def log(name: str, value: Any, *args: Any, **kwargs: Any) -> None:
        if not trainer.training:
            trainer.callback_metrics[name] = value

    def log_dict(values: Mapping[str, Any], *args: Any, **kwargs: Any) -> None:
        for name, value in values.items():
            log(name, value)

    for part in filter(is_module, module.modules()):
        part.trainer, part.log, part.log_dict = trainer, log, log_dict


def start(module: Any) -> None:
    """Once, with the optimizer built: these hooks often make what the steps use."""
    for hook in _START_HOOKS:
        with calling(f"{hook}()"):
            getattr(module, hook)()
