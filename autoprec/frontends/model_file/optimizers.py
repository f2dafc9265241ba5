"""The optimizer and its schedulers: the model file's, a LightningModule's, or the default."""

import math
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from autoprec.core.errors import AutoprecError
from autoprec.core.user_code import calling, definition_of
from autoprec.frontends.model_file import lightning_module
from autoprec.jobs.workload import Workload
from autoprec.trials.schedule import Timed

_ONE_OPTIMIZER = "several optimizers are not supported, as a recipe has one loss scale and update"


def build_optimizer(
    workload: Workload, model: Any, notes: dict[str, str]
) -> tuple[Optimizer, list[Timed]]:
    configs: list[Mapping[str, Any]] = []
    source = f"{definition_of(workload.build_optimizer)}build_optimizer()"
    if workload.build_optimizer:
        with calling("build_optimizer()", workload.build_optimizer):
            optimizer = workload.build_optimizer(model)
    elif lightning_module.is_module(model) and lightning_module.overrides(
        model, "configure_optimizers"
    ):
        source = f"{definition_of(model.configure_optimizers)}configure_optimizers()"
        with calling("configure_optimizers()", model.configure_optimizers):
            model.trainer.strategy.setup_optimizers(model.trainer)
        optimizer = model.trainer.optimizers[0]
        optimizer = optimizer if optimizer.param_groups else None  # Lightning's stand-in for None
        configs = [vars(config) for config in model.trainer.lr_scheduler_configs]
    else:
        optimizer = torch.optim.AdamW(model.parameters())
        notes["optimizer"] = "No build_optimizer(): using AdamW with torch's defaults."
    _require_optimizer(optimizer, model, source)

    if workload.build_scheduler:
        source = f"{definition_of(workload.build_scheduler)}build_scheduler()"
        with calling("build_scheduler()", workload.build_scheduler):
            scheduler = workload.build_scheduler(optimizer)
        configs = [] if scheduler is None else [{"scheduler": scheduler, "interval": "step"}]
    for config in configs:
        _require_scheduler(config.get("scheduler"), optimizer, source)
    if lightning_module.is_module(model):
        _tell_trainer(model.trainer, optimizer, configs)
    timed = (_timed(config, model, notes) for config in configs)
    return optimizer, [one for one in timed if one]


def _require_optimizer(optimizer: Any, model: nn.Module, source: str) -> None:
    if isinstance(optimizer, list | tuple) and len(optimizer) > 1:
        raise AutoprecError(
            f"{source} returned {len(optimizer)} objects; {_ONE_OPTIMIZER}, and a scheduler comes "
            "from build_scheduler(optimizer)"
        )
    if not isinstance(optimizer, Optimizer):
        raise AutoprecError(f"{source} returned {type(optimizer).__name__}, not an optimizer")
    trained = {parameter for group in optimizer.param_groups for parameter in group["params"]}
    if (strangers := trained - set(model.parameters())) == trained:
        raise AutoprecError(f"{source} must optimise the model that it is given")
    if strangers:
        raise AutoprecError(
            f"{source} also trains tensors from outside the model, which one trial would hand on "
            "to the next; make them part of what build_model() returns"
        )


def _require_scheduler(scheduler: Any, optimizer: Optimizer, source: str) -> None:
    if not callable(getattr(scheduler, "step", None)):
        raise AutoprecError(f"{source} returned {type(scheduler).__name__}, not a scheduler")
    if getattr(scheduler, "optimizer", optimizer) is not optimizer:
        raise AutoprecError(f"{source} returned a scheduler of some other optimizer")


def _timed(config: Mapping[str, Any], model: Any, notes: dict[str, str]) -> Timed | None:
    scheduler, period = config["scheduler"], config.get("frequency", 1)
    if isinstance(scheduler, ReduceLROnPlateau) or config.get("reduce_on_plateau"):
        notes["plateau"] = "The plateau scheduler is held still in trials."
        return None
    if not lightning_module.is_module(model):
        return Timed(scheduler)
    trainer, per_epoch = model.trainer, config.get("interval", "epoch") == "epoch"
    hooked = lightning_module.overrides(model, "lr_scheduler_step")
    step = _through_hook(model, scheduler, per_epoch=per_epoch) if hooked else None
    epoch = lightning_module.steps_per_epoch(trainer)
    if not per_epoch:  # Lightning counts this frequency in batches
        period //= math.gcd(period, trainer.accumulate_grad_batches)
        return Timed(scheduler, period, step, epoch)
    if epoch is None:
        epoch = lightning_module.STEPS_PER_EPOCH_OF_A_STREAM
        notes["epochs"] = (
            f"The data has no length, so trials take an epoch to be {epoch:,} steps for the "
            "per-epoch scheduler."
        )
    return Timed(scheduler, period * epoch, step)


def _through_hook(module: Any, scheduler: Any, *, per_epoch: bool) -> Callable[[int], None]:
    def step(position: int) -> None:
        # Such a hook reads the clock, which a compressed warm-up runs ahead of. Lightning calls it
        # before it counts the epoch as done.
        trainer = module.trainer
        real = trainer.global_step
        lightning_module.set_clock(trainer, position - per_epoch)
        try:
            module.lr_scheduler_step(scheduler, None)
        finally:
            lightning_module.set_clock(trainer, real)

    return step


def _tell_trainer(trainer: Any, optimizer: Optimizer, configs: list[Mapping[str, Any]]) -> None:
    def count_step(*_: Any) -> None:
        lightning_module.set_clock(trainer, trainer.global_step + 1)

    trainer.optimizers = [optimizer]
    trainer.strategy.lr_scheduler_configs = [SimpleNamespace(**config) for config in configs]
    optimizer.register_step_post_hook(count_step)
