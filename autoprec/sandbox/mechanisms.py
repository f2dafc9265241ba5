"""Choosing the best protection that this machine allows."""

import os
from collections.abc import Callable
from typing import get_args

from autoprec.core.errors import AutoprecError
from autoprec.sandbox.cell_plan import Mechanism

CHOICE = "AUTOPREC_SANDBOX"
_BEST_FIRST: tuple[Mechanism, ...] = get_args(Mechanism)


def choose(failure: Callable[[Mechanism], str | None]) -> Mechanism:
    """`failure` tries a mechanism, and says why it does not work."""
    wanted = os.environ.get(CHOICE)
    reason = f"it must be one of {', '.join(_BEST_FIRST)}"
    for mechanism in _BEST_FIRST:
        if mechanism == wanted or (not wanted and mechanism != "python"):
            if (found := failure(mechanism)) is None:
                return mechanism
            reason = found
    if wanted:
        raise AutoprecError(f"{CHOICE}={wanted} cannot be used: {reason}")
    raise AutoprecError(
        f"this system cannot contain a trial ({reason}). If your code writes files and uses the "
        f"network only through Python and torch, set {CHOICE}=python, which redirects those"
    )
