"""DDP's `join`, within which a rank that has run out of batches answers only DDP's own calls."""

from typing import Any

import torch

from autoprec.step import ranks
from autoprec.step.precision import Precision
from autoprec.torch_compat import targets
from autoprec.torch_compat.patching import Arguments, Function, Patches


def allow_uneven_ranks(patches: Patches, precision: Precision) -> None:
    def on_enter(arguments: Arguments) -> None:
        ranks.state.are_uneven = True

    def wrap_exit(stock: Function) -> Function:
        def __exit__(join: Any, kind: Any, *error: Any) -> None:
            try:
                stock(join, kind, *error)
            finally:
                ranks.state.are_uneven = False
            # DDP averages scaled gradients, and a rank that was waiting has missed some overflows.
            if kind is None and (scaler := precision.scaler):
                own = scaler.state_dict()
                lowest = ranks.lowest(torch.tensor([*own.values()], device=precision.layout.device))
                scale, clean_steps = lowest.tolist()
                scaler.load_state_dict({"scale": scale, "clean_steps": int(clean_steps)})

        return __exit__

    patches.before(f"{targets.JOIN}.__enter__", on_enter)
    patches.wrap(f"{targets.JOIN}.__exit__", wrap_exit)
