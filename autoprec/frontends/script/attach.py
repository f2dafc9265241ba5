"""Getting into a script's process. Nothing heavy is imported until the script imports torch."""

import gc
import os
import sys
from types import ModuleType

from autoprec.jobs.environment import TRIAL
from autoprec.torch_compat.import_hooks import once_imported

# With Python's usual 700, a fifth of a short trial goes on collecting while torch is imported.
_OBJECTS_PER_COLLECTION = 50_000


def enter() -> None:
    if TRIAL in os.environ:
        from autoprec.process import inputs
        from autoprec.sandbox import inside

        inside.install()
        inputs.watch()
        gc.set_threshold(_OBJECTS_PER_COLLECTION)
    once_imported("torch", _hook)


def _hook(torch: ModuleType) -> None:
    try:
        if TRIAL in os.environ:
            from autoprec.frontends.script.start import start
        else:
            from autoprec.frontends.script.healed_run import start
    except ModuleNotFoundError as error:
        sys.exit(f"autoprec is not installed for {sys.executable}, which has no {error.name}")
    start()
