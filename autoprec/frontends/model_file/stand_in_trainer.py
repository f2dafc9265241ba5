"""What a LightningModule finds at `self.trainer` in a trial."""

import math
from typing import Any

# Long, so that a usual warm-up fits into it and a decay leaves trials near the peak learning rate.
_ASSUMED_STEPS = 20_000
_FEWEST_EPOCHS = 10


class _Silent:
    """A logger, or anything that a logger hands out. It takes any call and keeps nothing."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self

    def __getitem__(self, key: Any) -> Any:
        return self

    def __setitem__(self, key: Any, value: Any) -> None:
        pass

    def __iter__(self) -> Any:
        return iter(())


class StandInTrainer:
    """One process on one device. What it has to make up goes into `notes` when asked for."""

    global_rank = local_rank = node_rank = 0
    world_size = num_devices = num_nodes = 1
    is_global_zero = True
    sanity_checking = testing = predicting = fast_dev_run = False
    limit_train_batches = limit_val_batches = 1.0
    log_every_n_steps = 50
    logger = _Silent()
    loggers = callbacks = ()

    def __init__(
        self,
        notes: dict[str, str],
        *,
        batches_per_epoch: int | None = None,
        accumulate: int = 1,
        datamodule: Any = None,
    ) -> None:
        self._notes = notes
        self.datamodule = datamodule
        self.num_training_batches = batches_per_epoch or math.inf
        self.accumulate_grad_batches = accumulate
        self.steps_per_epoch = math.ceil((batches_per_epoch or 0) / accumulate) or None
        self.global_step = 0
        self.training = True
        self.optimizers: list[Any] = []
        self.lr_scheduler_configs: list[Any] = []
        self.callback_metrics: dict[str, Any] = {}

    @property
    def validating(self) -> bool:
        return not self.training

    @property
    def current_epoch(self) -> int:
        return self.global_step // self.steps_per_epoch if self.steps_per_epoch else 0

    @property
    def estimated_stepping_batches(self) -> int:
        return self._assume(_ASSUMED_STEPS, "steps")

    max_steps = estimated_stepping_batches

    @property
    def max_epochs(self) -> int:
        epochs = math.ceil(_ASSUMED_STEPS / (self.steps_per_epoch or _ASSUMED_STEPS))
        return self._assume(max(_FEWEST_EPOCHS, epochs), "epochs")

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"trials run without a Trainer, so there is no trainer.{name}")

    def _assume(self, length: int, unit: str) -> int:
        self._notes[f"length in {unit}"] = (
            f"The LightningModule asks its Trainer how long training lasts, and is told "
            f"{length:,} {unit}."
        )
        return length
