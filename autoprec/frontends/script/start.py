"""What a script's process does with the task that it was started for."""

import gc
import os
import pickle
from pathlib import Path

from autoprec.cost.placeholders import without_weights
from autoprec.frontends.script.link import Link
from autoprec.frontends.script.sample import FirstLook
from autoprec.frontends.script.script_trial import ScriptTrial
from autoprec.jobs.environment import TRIAL
from autoprec.trials.basic_tasks import Trial
from autoprec.trials.setup import Purpose


def start() -> None:
    request = pickle.loads(Path(os.environ[TRIAL]).read_bytes())
    link, task = Link(request), request.task
    capture = ScriptTrial(link, task.plan) if isinstance(task, Trial) else FirstLook(link)
    capture.install()
    if request.setup.purpose is Purpose.ESTIMATE:
        capture.patches.enter_context(without_weights())
    gc.freeze()  # the search for the script's models need not go through torch's own objects
