"""Few modules that mend a pass when kept in fp32, found by trying them, where no op stands out."""

from collections.abc import Callable
from functools import cache

from torch import nn

Kept = frozenset[str]

_MOST_TRIES = 60


def fewest_modules(model: nn.Module, mends: Callable[[Kept], bool]) -> Kept | None:
    """It starts from all the model's parts, drops those that are not needed, and goes inside."""
    parts: dict[str, list[str]] = {}
    for name, _ in model.named_modules():
        if name:
            parts.setdefault(name.rpartition(".")[0], []).append(name)
    tried = cache(mends)

    def works(kept: Kept) -> bool:
        return tried.cache_info().misses < _MOST_TRIES and tried(kept)

    def without_spare(kept: Kept, among: list[str]) -> Kept:
        if works(fewer := kept.difference(among)):
            return fewer
        if (half := len(among) // 2) == 0:
            return kept
        return without_spare(without_spare(kept, among[half:]), among[:half])

    kept, unopened = frozenset([""]), [""]
    while unopened:
        name = unopened.pop(0)
        if name in parts and works(inside := kept - {name} | {*parts[name]}):
            kept = without_spare(inside, parts[name])
            unopened += [part for part in parts[name] if part in kept]
    return None if "" in kept else kept
