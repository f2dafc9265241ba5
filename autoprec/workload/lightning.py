"""Driving a LightningModule and a LightningDataModule without a Trainer, or importing one."""

import inspect
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

from autoprec.core.errors import AutoprecError


def _inherits(value: Any, class_name: str) -> bool:
    return any(kind.__name__ == class_name for kind in type(value).__mro__)


def is_module(model: Any) -> bool:
    return _inherits(model, "LightningModule")


def is_data_module(data: Any) -> bool:
    return _inherits(data, "LightningDataModule")


def overrides(owner: Any, method: str) -> bool:
    package = getattr(owner, method).__module__.partition(".")[0]
    return package not in ("lightning", "pytorch_lightning")


def loaders(data_module: Any) -> tuple[Any, Any]:
    """The training batches, and the validation batches or None."""
    data_module.prepare_data()
    data_module.setup("fit")
    validation = data_module.val_dataloader() if overrides(data_module, "val_dataloader") else None
    if isinstance(validation, list) and validation and _inherits(validation[0], "DataLoader"):
        validation = validation[0]
    return data_module.train_dataloader(), validation


def prepare(module: Any, *, steps: int, batches_per_epoch: int | None) -> None:
    """Give the module what it expects of a Trainer, and run its set-up hooks."""
    if not module.automatic_optimization:
        raise AutoprecError(
            "manual optimisation is not supported: training_step runs the backward pass and the "
            "update itself, so a recipe cannot scale or clip them"
        )
    module._trainer = SimpleNamespace(
        estimated_stepping_batches=steps,
        max_steps=steps,
        max_epochs=-(-steps // (batches_per_epoch or steps)),
        num_training_batches=batches_per_epoch or steps,
        accumulate_grad_batches=1,
        current_epoch=0,
        global_step=0,
        global_rank=0,
        local_rank=0,
        world_size=1,
        num_devices=1,
        is_global_zero=True,
        sanity_checking=False,
        logger=None,
        loggers=[],
        logged={},
    )
    logged = module._trainer.logged
    module.log = lambda name, value, *_, **__: logged.update({name: value})
    module.log_dict = lambda values, *_, **__: logged.update(values)
    module.print = print
    module.setup("fit")
    module.configure_model()


def compute_loss(module: Any, batch: Any) -> Any:
    """training_step's loss; in eval mode validation_step's, if it returns or logs one."""
    batch = module.on_after_batch_transfer(batch, 0)
    logged = module._trainer.logged
    try:
        if not module.training and overrides(module, "validation_step"):
            result = _call(module.validation_step, batch)
            named = (dict(result) if isinstance(result, Mapping) else {}) | logged
            losses = sorted((name for name in named if "loss" in name.lower()), key=len)
            if losses:
                return named[losses[0]]
            # A bare result beside other logged values might be an accuracy.
            if getattr(result, "ndim", None) == 0 and not logged:
                return result
        result = _call(module.training_step, batch)
        return result.get("loss") if isinstance(result, Mapping) else result
    finally:
        logged.clear()


def _call(step: Any, batch: Any) -> Any:
    return step(batch, 0) if len(inspect.signature(step).parameters) > 1 else step(batch)


def optimizer_and_schedule(module: Any) -> tuple[Any, Any, str, int]:
    """The optimizer, its scheduler or None, and the scheduler's interval and frequency."""
    config = module.configure_optimizers()
    if (
        isinstance(config, list | tuple)
        and len(config) == 2
        and isinstance(config[0], list | tuple)
    ):
        config = {"optimizer": config[0], "lr_scheduler": config[1]}
    config = _only(config, "optimizers")
    if not isinstance(config, Mapping):
        config = {"optimizer": config}
    optimizer = _only(config["optimizer"], "optimizers")
    schedule = _only(config.get("lr_scheduler"), "schedulers")
    if not isinstance(schedule, Mapping):
        schedule = {"scheduler": schedule}
    interval, frequency = schedule.get("interval", "epoch"), schedule.get("frequency", 1)
    return optimizer, schedule["scheduler"], interval, frequency


def _only(value: Any, plural: str) -> Any:
    if not isinstance(value, list | tuple):
        return value
    if len(value) > 1:
        raise AutoprecError(
            f"configure_optimizers() returns {len(value)} {plural}; several are not supported, "
            "because a recipe describes one loss scale and one update"
        )
    return value[0] if value else None
