"""Giving a script a trial's seed: added to its own, or in place of a missing one."""

import operator
import random
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from autoprec.torch_compat import targets
from autoprec.torch_compat.patching import Function, Patches


def reseed(patches: Patches, seed: int) -> None:
    """A generator that the script seeds for itself is left alone: it often defines the data."""

    def shifted(stock: Function) -> Function:
        def seed_with(*args: Any, **kwargs: Any) -> Any:
            own = next(iter((*args, *kwargs.values())), None)
            with suppress(TypeError):  # text, or an array
                own = (operator.index(0 if own is None else own) + seed) % 2**32
            return stock(own)

        return seed_with

    for stock in (random.seed, np.random.seed, torch.manual_seed):
        stock(seed)
    for target in ("random:seed", "numpy.random:seed", *targets.SEEDS):
        patches.wrap(target, shifted)
    unseeded = np.random.SeedSequence(seed)

    def repeatable(stock: Function) -> Function:
        return lambda seed=None: stock(unseeded.spawn(1)[0] if seed is None else seed)

    patches.wrap("numpy.random:default_rng", repeatable)
