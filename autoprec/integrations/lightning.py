"""A Lightning precision plugin that carries a whole recipe."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import wraps
from typing import Any, cast

from lightning.pytorch import LightningModule, plugins, strategies
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities import GradClipAlgorithmType
from torch import Tensor, nn
from torch.optim import Optimizer

from autoprec.core.errors import AutoprecError
from autoprec.frontends.own_loop import applied
from autoprec.integrations.outside_steps import leave_other_calls_alone
from autoprec.recipes.recipe import RecipeLike, as_recipe
from autoprec.step.applied import Applied
from autoprec.step.guard import Guard
from autoprec.step.layout import Layout
from autoprec.step.updater import Updater
from autoprec.step.wrappers import unwrap
from autoprec.torch_compat.patching import Patches

__all__ = ["RecipePrecision"]


class RecipePrecision(plugins.Precision):
    """Trains under a recipe: `Trainer(plugins=[RecipePrecision(recipe)])`.

    Only `training_step` is reduced. Validation, test and prediction run as they were written.
    The names in `keep_fp32` are those of the LightningModule's own `named_modules()`.
    """

    def __init__(self, recipe: RecipeLike, *, guard: bool | Guard | None = None) -> None:
        self.recipe = as_recipe(recipe)
        mode = self.recipe.precision
        bits = {"float16": "16", "bfloat16": "bf16", "float32": "32"}[mode.compute.dtype]
        self.precision = cast(Any, f"{bits}-{'mixed' if mode.autocasts else 'true'}")
        self._guard = guard
        self._layout: Layout | None = None
        self._step: Applied | None = None
        self._fitting = False
        self._has_gradients = False

    def convert_module(self, module: nn.Module) -> nn.Module:
        assert isinstance(module, LightningModule)
        self._fitting = module.trainer.state.fn == TrainerFn.FITTING
        _check_strategy(module.trainer.strategy)
        if self._fitting and not module.automatic_optimization:
            raise AutoprecError(
                "manual optimisation is not supported: a recipe is tested with one backward pass "
                "and one update per step, and the module would be making its own"
            )
        # Lightning moves the model only after this call, and a layout belongs to one device.
        module.to(module.trainer.strategy.root_device)
        self._layout = Layout(self.recipe, unwrap(module))
        self._layout.install()
        leave_other_calls_alone(self.recipe, self._layout.model)
        return module

    def connect(
        self, model: nn.Module, optimizers: list[Optimizer], lr_schedulers: list[Any]
    ) -> tuple[nn.Module, list[Optimizer], list[Any]]:
        assert self._layout
        if self._fitting:
            if len(optimizers) != 1:
                raise AutoprecError(
                    f"a recipe needs exactly one optimizer, and this module has {len(optimizers)}"
                )
            Updater.check(self.recipe, optimizers[0])
            # Lightning divides the loss among accumulated batches and steps the schedulers.
            self._step = applied(self.recipe, self._layout, optimizers[0], guard=self._guard)
            self._has_gradients = False
        return model, optimizers, lr_schedulers

    def forward_context(self) -> AbstractContextManager[None]:
        return self._layout.left_alone() if self._layout else nullcontext()

    @contextmanager
    def train_step_context(self) -> Iterator[None]:
        """The batch is cast here and not in `convert_input`, so that audits have it whole."""
        assert self._step
        step, module = self._step, cast(LightningModule, self._step.model)
        own = module.training_step

        @wraps(own)
        def training_step(batch: Any, *args: Any, **kwargs: Any) -> Any:
            is_a_loader = isinstance(batch, Iterator)  # for a step that takes `dataloader_iter`
            return own(batch if is_a_loader else step.cast(batch), *args, **kwargs)

        with step.training(), Patches() as patches:
            patches.set_attribute(module, "training_step", training_step)
            yield

    def backward(  # type: ignore[override]
        self, tensor: Tensor, model: LightningModule, optimizer: Any, *args: Any, **kwargs: Any
    ) -> None:
        assert self._step
        self._has_gradients = True
        self._step.backpropagate(tensor, lambda scaled: model.backward(scaled, *args, **kwargs))

    def optimizer_step(  # type: ignore[override]
        self, optimizer: Optimizer, model: LightningModule, closure: Callable[[], Any]
    ) -> Any:
        assert self._step
        loss = closure()
        if self._has_gradients:  # training_step may return None to skip a batch
            self._has_gradients = False
            self._after_closure(model, optimizer)
            self._step.step()
        return loss

    def clip_gradients(
        self,
        optimizer: Optimizer,
        clip_val: int | float = 0.0,
        gradient_clip_algorithm: GradClipAlgorithmType = GradClipAlgorithmType.NORM,
    ) -> None:
        """The user's own clipping. The recipe's is part of the step."""
        assert self._step
        if clip_val <= 0:
            return
        by_norm = gradient_clip_algorithm == GradClipAlgorithmType.NORM
        if self.recipe.clip_norm is None:
            self._step.gradient_norm()  # taken now, since clamping would hide an overflow
            super().clip_gradients(optimizer, clip_val, gradient_clip_algorithm)
        elif not by_norm or clip_val != self.recipe.clip_norm:
            raise AutoprecError(
                f"the recipe clips the norm at {self.recipe.clip_norm:g}, but gradient_clip_val "
                f"clips the {'norm' if by_norm else 'values'} at {clip_val:g}; "
                "remove gradient_clip_val"
            )

    def state_dict(self) -> dict[str, Any]:
        return self._step.state_dict() if self._step else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self._fitting and self._step:
            self._step.load_state_dict(state_dict)


def _check_strategy(strategy: strategies.Strategy) -> None:
    whole_model = isinstance(strategy, strategies.SingleDeviceStrategy | strategies.DDPStrategy)
    if not whole_model or isinstance(strategy, strategies.DeepSpeedStrategy):
        raise AutoprecError(
            f"{type(strategy).__name__} is not supported: FSDP, DeepSpeed and model parallelism "
            "shard and cast the weights by their own policy; use one device or DDP"
        )
