"""A whole recipe for the transformers Trainer and its subclasses."""

from functools import partial
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, TypeVar

from accelerate.optimizer import AcceleratedOptimizer
from torch import Tensor, nn
from transformers import Trainer, TrainingArguments

from autoprec.core.errors import AutoprecError
from autoprec.frontends.own_loop import applied
from autoprec.integrations.outside_steps import leave_other_calls_alone
from autoprec.recipes.modes import Mode
from autoprec.recipes.recipe import Recipe, RecipeLike, as_recipe
from autoprec.step.applied import Applied
from autoprec.step.guard import Guard
from autoprec.step.layout import Layout
from autoprec.step.updater import Updater
from autoprec.step.wrappers import unwrap

__all__ = ["with_recipe"]

AnyTrainer = TypeVar("AnyTrainer", bound=Trainer)


def with_recipe(
    trainer: AnyTrainer, recipe: RecipeLike, *, guard: bool | Guard | None = None
) -> AnyTrainer:
    """Put a Trainer and its model under a recipe, in place: `with_recipe(trainer, recipe).train()`.

    Build it with `bf16=False` and `fp16=False`. Evaluation and generation run as they were written.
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

    From there the Trainer's own code hands over the loss and the step, and saves and restores the
    state as `scaler.pt`, on any device.
    """

    precision: Applied

    def __init__(self, recipe: Recipe, guard: bool | Guard | None, model: Any) -> None:
        self.recipe, self.guard = recipe, guard
        self.layout = Layout(recipe, unwrap(model))
        self.layout.install()
        leave_other_calls_alone(recipe, self.layout.model)
        self.in_training_step = self.saw_forward = False

    def begin(self, trainer: Any) -> None:
        self._trainer, model, optimizer = trainer, trainer.model, trainer.optimizer
        while isinstance(optimizer, AcceleratedOptimizer):
            optimizer = optimizer.optimizer
        Updater.check(self.recipe, optimizer)
        # Again: `model_init` builds a model for each run, and PEFT upcasts a checkpoint's adapters.
        self.layout = Layout(self.recipe, unwrap(model))
        self.layout.install()
        leave_other_calls_alone(self.recipe, self.layout.model)
        self.precision = applied(self.recipe, self.layout, optimizer, guard=self.guard)

    def scale(self, loss: Tensor) -> Any:
        if not self.saw_forward:
            raise AutoprecError(
                "this Trainer's training_step does not call compute_loss, so its forward pass "
                "ran outside the recipe"
            )
        return SimpleNamespace(
            backward=partial(self.precision.backpropagate, loss, Tensor.backward)
        )

    def gradient_norm(self, *args: Any, **kwargs: Any) -> Tensor:
        """Only for the log: the step itself clips."""
        return self.precision.gradient_norm()

    def step(self, optimizer: Any, closure: Any = None) -> None:
        self.saw_forward = False
        self.precision.step()
        # Accelerate would otherwise hold the scheduler on a skipped step.
        self._trainer.optimizer._accelerate_step_called = True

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
        self._run.begin(self)
        return optimizer

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        self._run.in_training_step = True
        try:
            return super().training_step(*args, **kwargs)
        finally:
            self._run.in_training_step = False

    def compute_loss(self, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        run = self._run
        if not run.in_training_step:
            return super().compute_loss(model, inputs, *args, **kwargs)
        run.saw_forward = True
        with run.precision.training():
            return super().compute_loss(model, run.precision.cast(inputs), *args, **kwargs)

    def prediction_step(self, *args: Any, **kwargs: Any) -> Any:
        with self._run.layout.left_alone():
            return super().prediction_step(*args, **kwargs)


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
    if args.fp16 or args.bf16:
        name = "fp16" if args.fp16 else "bf16"
        raise AutoprecError(
            f"the recipe sets the precision, but this Trainer has {name}=True; pass "
            f"bf16=False, fp16=False to {type(args).__name__} (TRL turns bf16 on by default)"
        )
    if accelerator.mixed_precision != "no":
        raise AutoprecError(
            f"the recipe sets the precision, but Accelerate is set to {accelerator.mixed_precision}"
            "; pass --mixed_precision no to `accelerate launch`"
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
    """The Trainer's clipping stays. Only its default of 1.0 gives way to a recipe that clips."""
    own = args.max_grad_norm
    if not own or own < 0:
        return recipe
    if recipe.clip_norm is None:
        return recipe.replace(clip_norm=own)
    if own in (recipe.clip_norm, TrainingArguments.max_grad_norm):
        return recipe
    raise AutoprecError(
        f"the recipe clips at {recipe.clip_norm:g}, but max_grad_norm is {own:g}; "
        "remove max_grad_norm"
    )
