"""`autoprec.enable`: what `autoprec run` does, begun from inside a process or a notebook."""

import atexit
import os
import sys
from contextlib import ExitStack
from functools import partial, wraps
from pathlib import Path
from types import MethodType
from typing import Any, NoReturn

import torch
from torch.optim import Optimizer

from autoprec.core.errors import AutoprecError
from autoprec.frontends.script.discovery import live_instances
from autoprec.frontends.script.healed_run import HealedRun, at_exit
from autoprec.hardware.catalogue import find_gpu
from autoprec.healing.telling import tell
from autoprec.jobs.baseline import load_baseline
from autoprec.jobs.environment import RUN, TRIAL
from autoprec.jobs.run_settings import RunSettings
from autoprec.jobs.script import Script
from autoprec.process.pool import probe_machine
from autoprec.torch_compat.grad_scaler import disarm, rearm
from autoprec.torch_compat.internals import remove_mode
from autoprec.torch_compat.tf32_switches import allow_tf32, tf32_allowed

_in_force = ExitStack()


class Enabled:
    """It lasts until `disable`, the end of a `with` block, or the next `autoprec.enable`."""

    def __init__(self, undo: ExitStack) -> None:
        self._undo = undo

    def disable(self) -> None:
        """Print the summary, and leave torch and the models as they would be without autoprec."""
        self._undo.close()

    def __enter__(self) -> "Enabled":
        return self

    def __exit__(self, *error: object) -> None:
        self.disable()


def enable(
    baseline: str | os.PathLike[str] | None = None,
    *,
    target: str | None = None,
    precision: str | None = None,
    rewind: bool = False,
) -> Enabled:
    """From here on, train in mixed precision, audited against fp32 and repaired as it goes.

    Args:
        baseline: A baseline, its folder or its notebook, whose recipe to start from.
        target: With no baseline, a GPU such as "t4" to choose the mode for. Default: this machine.
        precision: With no baseline, a mode. Default: the fastest mixed one.
        rewind: Go back to a good state after a loss spike that does not recover.

    Returns:
        An object with `disable()`, which is also a context manager.

    Example:
        >>> with autoprec.enable(target="t4"):
        ...     model = torch.nn.Linear(4, 1)
    """
    _in_force.close()
    undo = _in_force.enter_context(ExitStack())
    if TRIAL in os.environ or RUN in os.environ:  # a command of autoprec's is already in charge
        return Enabled(undo)
    script = Script.here(["python", *filter(None, sys.argv)])
    if baseline is None:
        hardware = find_gpu(target).describe() if target else probe_machine(None)
        settings = RunSettings.untuned(script, hardware, precision, guard=True, rewind=rewind)
    elif target or precision:
        raise AutoprecError("a baseline has its own GPU and precision; give it alone")
    else:
        path = Path(baseline)
        settings = RunSettings.tuned(script, path, load_baseline(path), guard=True, rewind=rewind)
    if settings.news:
        tell(settings.news)
    if not settings.gains_nothing:
        run = _RunFromInside(settings)
        undo.callback(run.uninstall)
        run.install()
    return Enabled(undo)


class _RunFromInside(HealedRun):
    """Optimizers and scalers may be there already, and the process goes on afterwards."""

    def install(self) -> None:
        matmul, convolution = tf32_allowed("matmul"), tf32_allowed("conv")
        self.patches.callback(allow_tf32, matmul=matmul, convolution=convolution)
        self.patches.callback(lambda: rearm(live_instances(torch.amp.GradScaler)))
        super().install()
        disarm(live_instances(torch.amp.GradScaler))
        for kind in _subclasses(Optimizer):
            if getattr(vars(kind).get("step"), "hooked", False):  # torch decorates it only once
                self.patches.set_attribute(kind, "step", self._hooked_step(kind.step))
        for optimizer in live_instances(Optimizer):
            if getattr(optimizer, "param_groups", None):
                self._take_in(optimizer)
        self._at_exit = partial(at_exit, self)
        atexit.register(self._at_exit)

    def uninstall(self) -> None:
        atexit.unregister(self._at_exit)
        self.close()
        self.precision.give_up()
        self.replaying = True  # for the hooks that classes and schedulers have kept
        remove_mode(self.weight_reads)
        remove_mode(self.leaks)
        if self._emulation:
            self._emulation.close()
        self.patches.close()

    def refuse(self, error: AutoprecError) -> NoReturn:
        raise error

    def _take_in(self, optimizer: Optimizer) -> None:
        self.models.add_optimizer(optimizer)
        if own := vars(optimizer).get("step"):  # a scheduler's wrapper of the step as it was

            @wraps(own)
            def step(_: Optimizer, /, *args: Any, **kwargs: Any) -> Any:
                return own(*args, **kwargs)

            hooked = MethodType(self._hooked_step(step), optimizer)
            self.patches.set_attribute(optimizer, "step", hooked)


def _subclasses(kind: type[Optimizer]) -> set[type[Optimizer]]:
    return {kind}.union(*map(_subclasses, kind.__subclasses__()))
