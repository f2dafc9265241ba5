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

from autoprec.core.errors import AutoprecError
from autoprec.core.user_code import UserCodeError, calling, definition_of, quietly
from autoprec.frontends.model_file import lightning_module
from autoprec.frontends.model_file.checkpoints import Checkpoint
from autoprec.frontends.model_file.data import Data
from autoprec.frontends.model_file.lightning_steps import Steps
from autoprec.frontends.model_file.optimizers import build_optimizer
from autoprec.jobs.options import Method
from autoprec.jobs.workload import Workload
from autoprec.step import wrappers
from autoprec.tensors.batches import copy_to
from autoprec.tensors.random_state import seed_everything
from autoprec.torch_compat.compiler import is_compiled
from autoprec.trials.schedule import Outline, Schedule, describe
from autoprec.verdict.limits import LIMITS

_NEEDS_COMPUTE_LOSS = (
    "compute_loss(model, batch) is not defined; it is needed unless the model is a "
    "LightningModule or model(**batch).loss works"
)


class ResolvedWorkload:
    def __init__(self, workload: Workload, method: Method, device: torch.device) -> None:
        self.definition, self.method, self._device = workload, method, device
        self.data = Data(workload, seed=method.seed, val_batches=method.val_batches, device=device)
        self.notes = self.data.notes
        """What the user should know about the defaults and adjustments, by topic."""
        self.compiles = False
        """Whether the user's code calls `torch.compile`. Known once a model has been built."""
        self._steps = Steps(self.notes)
        self._shares_weights: bool | None = None
        self._outline: Outline | None = None

    def build(self, seed: int) -> tuple[nn.Module, Optimizer, Schedule | None]:
        """A fresh model on the device, at its starting point, with its optimizer and schedule."""
        model = self._build_model(seed)
        path = self.method.checkpoint
        checkpoint = Checkpoint.read(Path(path)) if path else None
        if checkpoint:
            wrappers.widen_trained_weights(model)
            checkpoint.load_weights(model)
        optimizer, schedulers = build_optimizer(self.definition, model, self.notes)
        if checkpoint:
            own = [timed.scheduler for timed in schedulers]
            self.notes["checkpoint"] = checkpoint.load_training_state(optimizer, own)
        if lightning_module.is_module(model):
            lightning_module.start(model)
        model.train()
        if not schedulers:
            return model, optimizer, None
        schedule, within = Schedule(optimizer, schedulers), self.method.steps // 3
        if self._outline is None:
            self._outline = schedule.outline(LIMITS.longest_soak * self.method.steps)
            self.notes |= describe(self._outline, within)
            del model, optimizer, schedulers, schedule, checkpoint
            gc.collect()  # two models may not fit
            return self.build(seed)
        if self._outline.peak > within:
            schedule.hurry(peak=self._outline.peak, within=within)
        return model, optimizer, schedule

    def loss(self, model: Any, batch: Any) -> Tensor:
        function, name = self.definition.compute_loss, "compute_loss()"
        if function:
            with calling(name, function):
                loss = function(model, batch)
        elif lightning_module.is_module(model):
            function, name = model.training_step, "training_step()"
            loss = self._steps.loss(model, batch)
        else:
            name = "model(**batch).loss"
            loss = _default_loss(model, batch)
        if not (isinstance(loss, Tensor) and loss.numel() == 1 and loss.is_floating_point()):
            found = type(loss).__name__
            if isinstance(loss, Tensor):
                found = f"a {loss.dtype} tensor of shape {tuple(loss.shape)}"
            problem = f"returned {found}; the loss must be a scalar floating-point tensor"
        elif model.training and torch.is_grad_enabled() and not loss.requires_grad:
            problem = "returned a loss with no gradient; is it detached, or every weight frozen?"
        else:
            return loss.reshape(())
        raise AutoprecError(f"{definition_of(function)}{name} {problem}")

    @property
    def has_evaluate(self) -> bool:
        return self.definition.evaluate is not None

    def evaluate(self, model: nn.Module, batches: list[Any]) -> float:
        function = self.definition.evaluate
        assert function is not None
        with calling("evaluate()", function):
            score = function(model, batches)
        try:
            return float(score + 0.0)  # float() alone would take text
        except (TypeError, ValueError, RuntimeError):
            raise AutoprecError(
                f"{definition_of(function)}evaluate() returned {type(score).__name__}; "
                "it must return one number"
            ) from None

    def _build_model(self, seed: int) -> nn.Module:
        if self._shares_weights is None:
            # Weights that outlive their model belong to the user, as with `lambda: model`.
            weights = [weakref.ref(p) for p in self._call_build_model(seed).parameters()]
            gc.collect()
            # A LightningModule may build its weights only in setup(); a copy is always safe then.
            self._shares_weights = not weights or any(weight() is not None for weight in weights)
        with quietly():
            model = self._call_build_model(seed)
        if self._shares_weights:
            with calling("copying the model that build_model() reuses"):
                model = copy.deepcopy(model)
        if lightning_module.is_module(model):
            trainer = lightning_module.trainer_for(
                model, self.data.batches_per_epoch, self.method.accumulate
            )
            trainer.datamodule = self.data.data_module
            lightning_module.prepare(model, trainer, self.notes)
        if next(model.parameters(), None) is None:
            place = definition_of(self.definition.build_model)
            raise AutoprecError(f"{place}build_model() returned a model with no parameters")
        self.notes |= wrappers.describe(model)
        with calling("moving the model to its device"):
            if any(t.device != self._device for t in (*model.parameters(), *model.buffers())):
                model.to(self._device)
            model.train()
        if wrappers.has_lazy_weights(model):
            self._shape_lazy_weights(model, seed)
        return model

    def _call_build_model(self, seed: int) -> nn.Module:
        function = self.definition.build_model
        seed_everything(seed, self._device)
        with calling("build_model()", function):
            built = function()
        if not isinstance(built, nn.Module):
            raise AutoprecError(
                f"{definition_of(function)}build_model() returned {type(built).__name__}, "
                "not a torch.nn.Module"
            )
        if is_compiled(built) or is_compiled(self.definition.compute_loss):
            self.compiles = True
        try:
            return wrappers.unwrap(built)
        except AutoprecError as error:
            raise AutoprecError(f"{definition_of(function)}{error}") from None

    def _shape_lazy_weights(self, model: nn.Module, seed: int) -> None:
        """Before a recipe casts them, so that every mode starts from the same values."""
        batch = copy_to(next(self.data.training(seed)).content, self._device)
        seed_everything(seed, self._device)
        with torch.no_grad():
            self.loss(model, batch)
        if wrappers.has_lazy_weights(model):
            raise AutoprecError(
                f"{definition_of(self.definition.build_model)}build_model() returned a model with "
                "lazy weights that the first batch does not reach; give them their shapes there"
            )


def _default_loss(model: nn.Module, batch: Any) -> Any:
    if not isinstance(batch, Mapping):
        raise AutoprecError(f"{_NEEDS_COMPUTE_LOSS}, and the batch is a {type(batch).__name__}")
    try:
        with calling("model(**batch)"):
            output = model(**batch)
    except UserCodeError as error:
        if not isinstance(error.__cause__, TypeError):
            raise
        raise UserCodeError(f"{error}\n{_NEEDS_COMPUTE_LOSS}") from error.__cause__
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    if loss is None:
        raise AutoprecError(f"{_NEEDS_COMPUTE_LOSS}, and that gives no loss; are there labels?")
    return loss
