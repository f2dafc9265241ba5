import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

import autoprec

collect_ignore_glob = ["test_*.py"] if sys.platform == "win32" else []


@pytest.fixture
def launch(project):
    """Starts Python in the background, in a process group of its own, as a shell would."""
    psutil = pytest.importorskip("psutil")
    started = []
    path = [str(Path(autoprec.__file__).parents[1]), os.environ.get("PYTHONPATH")]

    def start(*arguments, prefix=(), **options):
        process = psutil.Popen(
            [*prefix, sys.executable, *map(str, arguments)],
            text=True,
            start_new_session=True,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, path))},
            **{"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options},
        )
        started.append(process)
        return process

    yield start
    for process in started:
        with suppress(psutil.NoSuchProcess):
            process.kill()
        process.communicate(timeout=60)
