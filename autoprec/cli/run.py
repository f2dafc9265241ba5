"""`autoprec run`: this process becomes the user's script."""

import os
import signal
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from autoprec.core.errors import AutoprecError
from autoprec.core.files import shown
from autoprec.jobs.baseline import baseline_path, load_baseline
from autoprec.jobs.environment import RUN, hooked
from autoprec.jobs.script import RunSettings, Script


def become_script(path: Path, command: Sequence[str], *, guard: bool) -> NoReturn:
    baseline = load_baseline(path)
    script = Script.here(command) if command else baseline.source(baseline_path(path))
    if not isinstance(script, Script):
        raise AutoprecError(
            f"{shown(path)} was not tuned from a script, so it has no command; give one, as in "
            f"`autoprec run {shown(path)} -- python train.py`"
        )
    script = script.revealed()
    script.require_runnable()
    settings = RunSettings(
        script=script.hidden(),
        recipe=baseline.recipe,
        hardware=baseline.hardware,
        guard=guard,
        calls=baseline.calls,
        half_only=baseline.half_only,
        trial_steps=baseline.options.steps,
    )
    os.chdir(script.folder)
    environment = hooked({**os.environ, "PWD": script.folder}, RUN, settings.model_dump_json())
    for name in ("SIGPIPE", "SIGXFSZ"):  # Python ignores these, which a new program would inherit
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_DFL)
    try:
        os.execvpe(script.launch[0], script.launch, environment)
    except OSError as error:
        raise AutoprecError(f"cannot run '{script.command[0]}': {error.strerror}") from None
