"""`autoprec run`: this process becomes the user's script."""

import os
import signal
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from autoprec import api
from autoprec.core.errors import AutoprecError
from autoprec.core.files import shown
from autoprec.healing.telling import tell
from autoprec.jobs.baseline import baseline_path, load_baseline
from autoprec.jobs.environment import RUN, hooked
from autoprec.jobs.run_settings import RunSettings
from autoprec.jobs.script import Script


def run_tuned(path: Path, command: Sequence[str], **options: bool) -> NoReturn:
    baseline = load_baseline(path)
    script = Script.here(command) if command else baseline.source(baseline_path(path))
    if not isinstance(script, Script):
        raise AutoprecError(
            f"{shown(path)} was not tuned from a script, so it has no command; give one, as in "
            f"`autoprec run {shown(path)} -- python train.py`"
        )
    script = script.revealed()
    script.require_runnable()
    _become(script, RunSettings.tuned(script, path, baseline, **options))


def run_untuned(
    command: Sequence[str], target: str | None, precision: str | None, **options: bool
) -> NoReturn:
    script = Script.here(command)
    script.require_runnable()
    _become(script, RunSettings.untuned(script, api.probe(target=target), precision, **options))


def _become(script: Script, settings: RunSettings) -> NoReturn:
    if settings.news:
        tell(settings.news)
    os.chdir(script.folder)
    environment = {**os.environ, "PWD": script.folder}
    if not settings.gains_nothing:
        environment = hooked(environment, RUN, settings.model_dump_json())
    for name in ("SIGPIPE", "SIGXFSZ"):  # Python ignores these, which a new program would inherit
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_DFL)
    try:
        os.execvpe(script.launch[0], script.launch, environment)
    except OSError as error:
        raise AutoprecError(f"cannot run '{script.command[0]}': {error.strerror}") from None
