"""A script's own GradScaler, turned off. It only carries another scaler's state in checkpoints."""

from collections.abc import Callable, Iterable
from typing import Any

from autoprec.torch_compat.patching import Function, Patches


def disarm(scalers: Iterable[Any]) -> None:
    for own in scalers:
        own.was_enabled, own._enabled = own._enabled, False


def rearm(scalers: Iterable[Any]) -> None:
    for own in scalers:
        own._enabled = vars(own).pop("was_enabled", own._enabled)


def disarm_grad_scalers(patches: Patches, scaler_in_use: Callable[[], Any]) -> None:
    """`scaler_in_use` gives the recipe's, or None."""

    def wrap_init(init: Function) -> Function:
        def disabled(own: Any, *args: Any, **kwargs: Any) -> None:
            init(own, *args, **kwargs)
            disarm([own])

        return disabled

    def state_dict(own: Any) -> dict[str, Any]:
        if not ((scaler := scaler_in_use()) or own.was_enabled):
            return {}
        state = scaler.state_dict() if scaler else {"scale": own._init_scale, "clean_steps": 0}
        return {
            "scale": state["scale"],
            "growth_factor": 2.0,
            "backoff_factor": 0.5,
            "growth_interval": own._growth_interval if own.was_enabled else 2000,
            "_growth_tracker": state["clean_steps"],
        }

    def load_state_dict(own: Any, state: dict[str, Any]) -> None:
        if state and (scaler := scaler_in_use()) and scaler.settings.dynamic:
            scaler.load_state_dict(
                {"scale": state["scale"], "clean_steps": state["_growth_tracker"]}
            )

    patches.wrap("torch.amp:GradScaler.__init__", wrap_init)
    patches.set("torch.amp:GradScaler.state_dict", state_dict)
    patches.set("torch.amp:GradScaler.load_state_dict", load_state_dict)
