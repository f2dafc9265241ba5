"""A workload with its defaults filled in, and with what it returns checked."""

import copy
import gc
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from autoprec.core.errors import AutoprecError
from autoprec.core.options import Method
from autoprec.workload import lightning
from autoprec.workload.batches import copy_to
from autoprec.workload.checkpoints import Checkpoint
from autoprec.workload.data import Data
from autoprec.workload.definition import Workload
from autoprec.workload.models import unwrap
from autoprec.workload.randomness import seed_everything
from autoprec.workload.schedule import Schedule
from autoprec.workload.user_code import calling, definition_of

# What a LightningModule is told the whole training run lasts, in trial lengths.
_ASSUMED_LENGTH = 10


class Job:
    def __init__(self, workload: Workload, method: Method, device: torch.device) -> None:
        self.workload, self._method, self._device = workload, method, device
        self.notes: dict[str, str] = {}
        """What the user should know about the defaults and adjustments, by topic."""
        self.data = Data(workload, seed=method.seed, val_batches=method.val_batches)
        if self.data.validates_on_training_data:
            self.notes["data"] = "No val_data() and one batch: validation uses the training batch."
        elif self.data.held_out:
            self.notes["data"] = (
                f"No val_data(): the first {self.data.held_out} of each epoch's training batches "
                "are held out for validation."
            )
        self._shares_weights: bool | None = None
        self._warm_up: int | None = None

    def build(self, seed: int) -> tuple[nn.Module, Optimizer, Schedule | None]:
        """A fresh model on the device, at its starting point, with its optimizer and schedule."""
        seed_everything(seed, self._device)
        model = self._build_model(seed)
        path = self._method.checkpoint
        checkpoint = Checkpoint.read(Path(path)) if path else None
        if checkpoint:
            checkpoint.load_weights(model)
        with calling("moving the model to its device"):
            model.to(self._device).train()
        optimizer, schedule = self._build_optimizer(model)
        if checkpoint:
            checkpoint.load_training_state(optimizer, schedule and schedule.scheduler)
        if schedule is None:
            return model, optimizer, None
        if self._warm_up is None:
            self._warm_up = schedule.steps_to_peak()
            del model, optimizer, schedule
            return self.build(seed)
        if self._warm_up > (within := self._method.steps // 3):
            schedule.hurry(peak=self._warm_up, within=within)
            self.notes["warm-up"] = (
                f"The scheduler's warm-up of {self._warm_up:,} steps is compressed to {within}, "
                "so that trials reach the peak learning rate."
            )
        return model, optimizer, schedule

    def loss(self, model: nn.Module, batch: Any) -> Tensor:
        function = self.workload.compute_loss
        name = "compute_loss()"
        if function is None and lightning.is_module(model):
            function, name = lightning.compute_loss, "training_step()"
        with calling(name if function else "model(**batch)", function):
            loss = function(model, batch) if function else _default_loss(model, batch)
        if not (isinstance(loss, Tensor) and loss.numel() == 1 and loss.is_floating_point()):
            found = type(loss).__name__
            if isinstance(loss, Tensor):
                found = f"a {loss.dtype} tensor of shape {tuple(loss.shape)}"
            problem = f"returned {found}; the loss must be a scalar floating-point tensor"
        elif torch.is_grad_enabled() and not loss.requires_grad:
            problem = "returned a loss with no gradient; is it detached, or every weight frozen?"
        else:
            return loss.reshape(())
        raise AutoprecError(f"{definition_of(function)}{name} {problem}")

    def evaluate(self, model: nn.Module, batches: list[Any]) -> float | None:
        function = self.workload.evaluate
        if function is None:
            return None
        with calling("evaluate()", function):
            score = function(model, [copy_to(batch, self._device) for batch in batches])
        try:
            return float(score)
        except (TypeError, ValueError, RuntimeError):
            raise AutoprecError(
                f"{definition_of(function)}evaluate() returned {type(score).__name__}; "
                "it must return one number"
            ) from None

    def _build_model(self, seed: int) -> nn.Module:
        if self._shares_weights is None:
            # Weights that outlive their model belong to the user, as with `lambda: model`.
            weights = [weakref.ref(p) for p in self._call_build_model().parameters()]
            gc.collect()
            self._shares_weights = any(weight() is not None for weight in weights)
            seed_everything(seed, self._device)
        model = self._call_build_model()
        if self._shares_weights:
            with calling("copying the model that build_model() reuses"):
                model = copy.deepcopy(model)
        if lightning.is_module(model):
            with calling("setting up the LightningModule"):
                lightning.prepare(
                    model,
                    steps=_ASSUMED_LENGTH * self._method.steps,
                    batches_per_epoch=self.data.batches_per_epoch,
                )
        if next(model.parameters(), None) is None:
            place = definition_of(self.workload.build_model)
            raise AutoprecError(f"{place}build_model() returned a model with no parameters")
        if half := {str(p.dtype) for p in model.parameters() if p.dtype.itemsize == 2}:
            self.notes["dtype"] = (
                f"The model loads with {min(half).removeprefix('torch.')} weights; "
                "the fp32 reference casts them to true fp32."
            )
        return model

    def _call_build_model(self) -> nn.Module:
        function = self.workload.build_model
        with calling("build_model()", function):
            built = function()
        if not isinstance(built, nn.Module):
            raise AutoprecError(
                f"{definition_of(function)}build_model() returned {type(built).__name__}, "
                "not a torch.nn.Module"
            )
        model = unwrap(built)
        if model is not built:
            self.notes["compile"] = "torch.compile is off in trials: the speeds are eager mode's."
        return model

    def _build_optimizer(self, model: nn.Module) -> tuple[Optimizer, Schedule | None]:
        workload, scheduler, period = self.workload, None, 1
        source = f"{definition_of(workload.build_optimizer)}build_optimizer()"
        if workload.build_optimizer:
            with calling("build_optimizer()", workload.build_optimizer):
                optimizer = workload.build_optimizer(model)
        elif lightning.is_module(model):
            source = "configure_optimizers()"
            with calling(source):
                optimizer, scheduler, interval, period = lightning.optimizer_and_schedule(model)
            if interval == "epoch":
                epoch = self.data.batches_per_epoch or _ASSUMED_LENGTH * self._method.steps
                period *= max(1, epoch // self._method.accumulate)
        else:
            optimizer = torch.optim.AdamW(model.parameters())
            self.notes["optimizer"] = "No build_optimizer(): using AdamW with torch's defaults."
        if isinstance(optimizer, list | tuple):
            raise AutoprecError(
                f"{source} returned {len(optimizer)} objects; several optimizers are not "
                "supported, and a scheduler comes from build_scheduler(optimizer)"
            )
        if not isinstance(optimizer, Optimizer):
            raise AutoprecError(f"{source} returned {type(optimizer).__name__}, not an optimizer")
        if set(model.parameters()).isdisjoint(
            p for g in optimizer.param_groups for p in g["params"]
        ):
            raise AutoprecError(f"{source} must optimise the model that it is given")
        if workload.build_scheduler:
            with calling("build_scheduler()", workload.build_scheduler):
                scheduler, period = workload.build_scheduler(optimizer), 1
        if isinstance(scheduler, ReduceLROnPlateau):
            self.notes["plateau"] = "The plateau scheduler is held still in trials."
            scheduler = None
        return optimizer, None if scheduler is None else Schedule(scheduler, optimizer, period)


def _default_loss(model: nn.Module, batch: Any) -> Any:
    output = model(**batch) if isinstance(batch, Mapping) else None
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    if loss is None:
        raise AutoprecError(
            "compute_loss(model, batch) is not defined; it is needed unless the model is a "
            "LightningModule or model(**batch).loss works"
        )
    return loss
