"""What every process of a trial is told about its sandbox."""

import json
import os
from typing import Literal, NamedTuple

VARIABLE = "AUTOPREC_SANDBOX_PLAN"
STAND_IN = "/./."  # starts the target of a link that stands in the mirror for a real entry
SHARED_MEMORY = "/dev/shm"
MADE_ELSEWHERE = "made-"  # starts the name of a link to what a trial made outside its folder

# All but "overlay" use the mirror. All but "python" have their system calls supervised.
Mechanism = Literal["overlay", "landlock", "mirror", "python"]


class CellPlan(NamedTuple):
    mechanism: Mechanism
    folder: str  # the command's working folder
    shared: str  # scratch for all trials
    trial: str  # scratch for this trial
    unprotected: list[str]  # what is written for real
    hosts: list[str]  # from --allow-network

    @property
    def layers(self) -> str:
        """Holds what the trial wrote: `N/files` lies over the folder that `N/place` links to."""
        return f"{self.trial}/layers"

    def protects(self, path: str) -> bool:
        is_shared = is_within(path, SHARED_MEMORY)
        places = (place for place in self.unprotected if not (is_shared and place == "/dev"))
        return not any(is_within(path, place) for place in places)


def current() -> CellPlan | None:
    text = os.environ.get(VARIABLE)
    return CellPlan(*json.loads(text)) if text else None


def is_within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder.rstrip("/") + "/")
