"""What runs in each Python process of a trial."""

import sys
from functools import cache

from autoprec.sandbox import denials, gateway, hub, programs, redirect, renaming, tls, trackers
from autoprec.sandbox.cell_plan import current
from autoprec.sandbox.mirror import Mirror


@cache
def install() -> None:
    """Call at the start of every Python process. Does nothing outside a trial."""
    if (plan := current()) is None:
        return
    if plan.mechanism != "overlay":
        sys.dont_write_bytecode = True
        redirect.install(mirror := Mirror(plan))
        programs.install(mirror)
    if plan.mechanism == "python":
        gateway.supervise_from_inside(plan)
    renaming.install()
    denials.install(plan)
    tls.install(plan)
    trackers.install(plan)
    hub.install()
