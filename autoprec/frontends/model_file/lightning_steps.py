"""A LightningModule's training and validation losses."""

import inspect
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from autoprec.core.errors import AutoprecError
from autoprec.core.user_code import UserCodeError, calling, definition_of
from autoprec.frontends.model_file.lightning_module import overrides

# The whole loss and nothing else: neither `kl_loss` nor `gloss_accuracy`.
_WHOLE_LOSS = re.compile(
    r"((val|valid|validation|eval|dev|total)[\W_]?)*loss([\W_](val|valid|validation|total))*", re.I
)


class Steps:
    """Where a LightningModule's losses come from. The choice holds for all runs."""

    def __init__(self, notes: dict[str, str]) -> None:
        self._notes = notes
        self._chosen = False
        self._validation_loss: str | None = None

    def loss(self, module: Any, batch: Any) -> Any:
        module.trainer.training, module.trainer.validating = module.training, not module.training
        batch = _transferred(module, batch)
        if module.training:
            return _training_loss(module, batch)
        if self._validation_loss or not self._chosen:
            losses = _validation_losses(module, batch)
            if not self._chosen:
                self._choose(losses)
            if self._validation_loss in losses:
                return losses[self._validation_loss]
            if self._validation_loss:
                raise AutoprecError(
                    f"{definition_of(module.validation_step)}validation_step() gives "
                    f"'{self._validation_loss}' for some batches only; it is needed for each"
                )
        try:
            return _training_loss(module, batch)
        except UserCodeError as error:
            hint = (
                "It ran on a validation batch, as validation_step() logs no tensor as 'val_loss'."
            )
            raise UserCodeError(f"{error}\n{hint}") from error.__cause__

    def _choose(self, losses: Mapping[str, Tensor]) -> None:
        self._chosen = True
        self._validation_loss = name = max(losses, key=lambda n: "total" in n.lower(), default=None)
        self._notes["validation loss"] = (
            f"The validation loss is '{name}' from validation_step()."
            if name
            else "The validation loss is training_step()'s, in eval mode: no validation_step() "
            "logs or returns a value named as the whole loss, such as 'val_loss'."
        )


def _transferred(module: Any, batch: Any) -> Any:
    """Lightning's transfer hooks, outside autocast and with the DataModule's first, as there."""
    hooks = {
        "on_before_batch_transfer": (0,),
        "transfer_batch_to_device": (module.device, 0),
        "on_after_batch_transfer": (0,),
    }
    for hook, arguments in hooks.items():
        owners = (module.trainer.datamodule, module)
        owner = next((one for one in owners if one is not None and overrides(one, hook)), None)
        if owner is not None:
            owner.trainer = module.trainer
            with calling(f"{hook}()"), torch.autocast(module.device.type, enabled=False):
                batch = getattr(owner, hook)(batch, *arguments)
    return batch


def _training_loss(module: Any, batch: Any) -> Any:
    trainer = module.trainer
    index = trainer.global_step * trainer.accumulate_grad_batches % trainer.num_training_batches
    result = _call(module, "training_step", batch, int(index))
    return result.get("loss") if isinstance(result, Mapping) else result


def _validation_losses(module: Any, batch: Any) -> dict[str, Tensor]:
    """A bare result is never taken for the loss: it may as well be an accuracy."""
    if not overrides(module, "validation_step"):
        return {}
    (logged := module.trainer.callback_metrics).clear()
    result = _call(module, "validation_step", batch, 0)
    named = {**(result if isinstance(result, Mapping) else {}), **logged}
    logged.clear()
    return {
        name: torch.as_tensor(value)
        for name, value in named.items()
        if _WHOLE_LOSS.fullmatch(str(name))
        and (isinstance(value, float) or (isinstance(value, Tensor) and value.numel() == 1))
    }


def _call(module: Any, name: str, batch: Any, batch_index: int) -> Any:
    step = getattr(module, name)
    parameters = inspect.signature(step).parameters.values()
    kinds = [parameter.kind for parameter in parameters if parameter.kind.name != "VAR_KEYWORD"]
    takes = 2 if inspect.Parameter.VAR_POSITIONAL in kinds else len(kinds)
    with calling(f"{name}()", step):
        return step(*(batch, batch_index, 0)[:takes])
