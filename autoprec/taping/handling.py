"""Whether a call ran under the recipe, which a replay must know."""

from typing import NamedTuple

import torch

from autoprec.recipes.calls import Call


class Handling(NamedTuple):
    """What is done with one call."""

    call: Call | None = None
    left_alone: bool = False
    autocast: torch.dtype | None = None
    """The script's own, for a call that is left alone."""
    lacks_its_autocast: bool = False
    """It has one, which would not be safe here."""
    own_policy: bool = False
    """FSDP casts as the script has told it to."""
