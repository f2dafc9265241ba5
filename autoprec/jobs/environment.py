"""The environment that makes each Python process of a command load autoprec as it starts."""

import os
from collections.abc import Mapping
from pathlib import Path

TRIAL, RUN = "AUTOPREC_TRIAL", "AUTOPREC_RUN"
_FOLDER = Path(__file__).parents[1] / "frontends" / "script" / "startup"


def hooked(environment: Mapping[str, str], purpose: str, settings: str) -> dict[str, str]:
    """`purpose` is TRIAL or RUN, the variable that will hold the settings."""
    path = os.pathsep.join(filter(None, [str(_FOLDER), environment.get("PYTHONPATH")]))
    others = {name: value for name, value in environment.items() if name not in (TRIAL, RUN)}
    return others | {"PYTHONPATH": path, "AUTOPREC_STARTUP": str(_FOLDER), purpose: settings}
