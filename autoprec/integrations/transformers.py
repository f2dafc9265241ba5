"""A whole recipe for the transformers Trainer and its subclasses."""

import warnings
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from accelerate.optimizer import AcceleratedOptimizer
from torch import Tensor, nn
from transformers import Trainer, TrainingArguments

from autoprec.core.errors import AutoprecError
from autoprec.core.modes import Mode
from autoprec.core.recipe import Recipe, RecipeLike, as_recipe
from autoprec.training.guard import Guard
from autoprec.training.layout import Layout
from autoprec.training.precision import Precision
from autoprec.training.updater import Updater
from autoprec.workload.batches import cast_floats
from autoprec.workload.models import unwrap

__all__ = ["with_recipe"]

AnyTrainer = TypeVar("AnyTrainer", bound=Trainer)


def with_recipe(
    trainer: AnyTrainer, recipe: RecipeLike, *, guard: bool | Guard = False
) -> AnyTrainer:
    """Put a Trainer and its model under a recipe, in place: `with_recipe(trainer, recipe).train()`.

    Leave `fp16` and `bf16` out of the TrainingArguments.
    """
    recipe = as_recipe(recipe)
    _refuse_conflicts(trainer, recipe)
    run = _Run(_with_one_clip(recipe, trainer.args), guard, trainer.model)
    kind = type(trainer)
    trainer.__class__ = type(kind.__name__, (_UnderRecipe, kind), {"_run": run})
    trainer.accelerator.scaler = run
    trainer.accelerator.clip_grad_norm_ = run.gradient_norm
    return trainer


class _Run:
    """The recipe at work, in the place of Accelerate's GradScaler.

    From there the Trainer's own code scales the loss, holds the scheduler on a skipped step, and
    saves and restores the state as `scaler.pt`, on any device.
    """

    precision: Precision

    def __init__(self, recipe: Recipe, guard: bool | Guard, model: Any) -> None:
        self.recipe, self.guard = recipe, guard
        self.layout = Layout(recipe, unwrap(model))
        self.layout.install()
        self.saw_forward = False

    def begin(self, model: Any, optimizer: Any) -> None:
        while isinstance(optimizer, AcceleratedOptimizer):
            optimizer = optimizer.optimizer
        Updater.check(self.recipe, optimizer)
        if unwrap(model) is not self.layout.model:  # `model_init` builds one for each run
            self.layout = Layout(self.recipe, unwrap(model))
        self.layout.install()  # again, since PEFT upcasts the adapters of a checkpoint
        self.precision = Precision(self.recipe, self.layout, optimizer, guard=self.guard)

    def scale(self, loss: Tensor) -> Tensor:
        if not self.saw_forward:
            raise AutoprecError(
                "this Trainer's training_step does not call compute_loss, so its forward pass "
                "ran outside the recipe"
            )
        return self.precision.scale(loss)

    def gradient_norm(self, *args: Any, **kwargs: Any) -> Tensor:
        """Only for the log: the step itself clips."""
        return self.precision.gradient_norm()

    def step(self, optimizer: Any, closure: Any = None) -> None:
        self.saw_forward = False
        self.precision.step()

    def update(self) -> None:
        """`step` has already adjusted the scale."""

    def get_scale(self) -> float:
        return self.precision.loss_scale

    def state_dict(self) -> dict[str, Any]:
        return self.precision.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if "precision" in state:  # otherwise a GradScaler's, from a run without a recipe
            self.precision.load_state_dict(state)


if TYPE_CHECKING:
    _Base = Any
else:
    _Base = object


class _UnderRecipe(_Base):  # type: ignore[misc]
    """Mixed in ahead of the Trainer's class, so that it also wraps a subclass's overrides."""

    _run: _Run

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        # This comes before DDP wraps the model and before a checkpoint's optimizer state loads.
        optimizer = super().create_optimizer(*args, **kwargs)
        self._run.begin(self.model, self.optimizer)
        return optimizer

    def compute_loss(self, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        training = self.is_in_train and torch.is_grad_enabled()
        self._run.saw_forward |= training
        step = self._run.precision if training else self._run.layout
        with step.autocast():
            return super().compute_loss(model, step.cast(inputs), *args, **kwargs)

    def prediction_step(self, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        # `generate` does not pass through compute_loss. Metrics get their labels unrounded.
        layout = self._run.layout
        labels = {name: inputs[name] for name in self.label_names if name in inputs}
        with layout.autocast():
            outputs = super().prediction_step(
                model, {**layout.cast(inputs), **labels}, *args, **kwargs
            )
        return cast_floats(outputs, torch.float32)


def _refuse_conflicts(trainer: Trainer, recipe: Recipe) -> None:
    args, accelerator = trainer.args, trainer.accelerator
    backend = accelerator.distributed_type.value
    replicated = backend == "NO" or backend.startswith("MULTI_")
    sharded_on_load = getattr(trainer, "is_distributed_loading_by_transformers", False)
    if isinstance(trainer, _UnderRecipe):
        raise AutoprecError("this Trainer is already under a recipe")
    if args.fsdp or args.deepspeed or sharded_on_load or not replicated:
        raise AutoprecError(
            "FSDP, DeepSpeed and tensor parallelism are not supported: they shard and cast the "
            "weights by their own policy; use one device or DDP"
        )
    if args.fp16 or args.bf16 or accelerator.mixed_precision != "no":
        raise AutoprecError(
            "the recipe sets the precision, so remove fp16 and bf16 from TrainingArguments, and "
            "mixed_precision from `accelerate launch`"
        )
    if args.fp16_full_eval or args.bf16_full_eval:
        raise AutoprecError(
            "fp16_full_eval and bf16_full_eval would recast the weights, the recipe's fp32 "
            "modules included; remove them"
        )
    if args.tf32 is not None and args.tf32 != (recipe.precision is Mode.TF32):
        raise AutoprecError(f"tf32={args.tf32} contradicts a {recipe.precision} recipe; remove it")
    if args.n_gpu > 1:
        raise AutoprecError(
            f"the Trainer would use DataParallel on {args.n_gpu} GPUs, whose replicas do not keep "
            "the recipe's dtypes; launch with torchrun, or set CUDA_VISIBLE_DEVICES to one GPU"
        )
    if "lomo" in args.optim or "layerwise" in args.optim:
        raise AutoprecError(
            "LOMO and layerwise optimizers update the weights during the backward pass, before "
            "the gradients can be unscaled or checked"
        )


def _with_one_clip(recipe: Recipe, args: TrainingArguments) -> Recipe:
    """The Trainer's default of 1.0 gives way to the recipe. Any other value was chosen."""
    own = args.max_grad_norm
    if not own or own < 0 or own == recipe.clip_norm:
        return recipe
    if own == TrainingArguments.max_grad_norm:
        if recipe.clip_norm is None:
            warnings.warn(
                "this recipe does not clip, so the Trainer's default max_grad_norm=1.0 is off. "
                "To keep it, tune with --clip-norm 1; to silence this, pass max_grad_norm=0",
                stacklevel=3,
            )
        return recipe
    if recipe.clip_norm is None:
        return recipe.replace(clip_norm=own)
    raise AutoprecError(
        f"the recipe clips at {recipe.clip_norm:g}, but max_grad_norm is {own:g}; "
        "remove max_grad_norm"
    )
