"""Driving a LightningModule and a LightningDataModule without a Trainer, or importing one."""

from collections.abc import Mapping
from typing import Any

from autoprec.core.errors import AutoprecError
from autoprec.core.user_code import calling, definition_of
from autoprec.frontends.model_file.stand_in_trainer import StandInTrainer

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
    owner.trainer = StandInTrainer(notes)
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


def prepare(module: Any, trainer: StandInTrainer, notes: dict[str, str]) -> None:
    """Give the module what it expects of a Trainer, and run its set-up hooks."""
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


def _attach(module: Any, trainer: StandInTrainer) -> None:
    def log(name: str, value: Any, *args: Any, **kwargs: Any) -> None:
        if not trainer.training:
            trainer.callback_metrics[name] = value

    def log_dict(values: Mapping[str, Any], *args: Any, **kwargs: Any) -> None:
        for name, value in values.items():
            log(name, value)

    def lr_schedulers() -> Any:
        schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
        return schedulers[0] if len(schedulers) == 1 else schedulers or None

    for part in filter(is_module, module.modules()):
        part.trainer = trainer
        part.log, part.log_dict, part.print = log, log_dict, print
        part.optimizers = lambda *args, **kwargs: trainer.optimizers[0]
        part.lr_schedulers = lr_schedulers
        part.all_gather = lambda data, *args, **kwargs: data


def start(module: Any) -> None:
    """Once, with the optimizer built: these hooks often make what the steps use."""
    for hook in _START_HOOKS:
        with calling(f"{hook}()"):
            getattr(module, hook)()
