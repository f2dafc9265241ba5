"""The cheapest set of modules that, kept in fp32, removes the faults of a pass."""

from collections.abc import Callable, Iterable
from functools import cache

from torch import nn

from autoprec.diagnosis.culprits import Culprit
from autoprec.tensors.ops import PRODUCTS
from autoprec.tracing.tracer import Op

Kept = frozenset[str]

_MOST_REPLAYS = 150
_UPSTREAM_OPS = 200


def covers(kept: Iterable[str], module: str) -> bool:
    return any(module == name or module.startswith(f"{name}.") for name in kept)


class Fp32ModuleSearch:
    """Follows the trace from one culprit to the next, instead of trying every module."""

    def __init__(self, model: nn.Module, culprit_with: Callable[[Kept], Culprit | None]) -> None:
        self._modules = dict(model.named_modules())
        self._total = sum(p.numel() for p in model.parameters())
        self._culprit_with = cache(culprit_with)

    def share(self, kept: Iterable[str]) -> float:
        """Of the model's parameters, those in these modules."""
        parameters = {p for name in kept for p in self._modules[name].parameters()}
        return sum(p.numel() for p in parameters) / self._total

    def in_model_order(self, kept: Iterable[str]) -> tuple[str, ...]:
        """Without the modules that are inside another of them."""
        names = set(kept)
        return tuple(n for n in self._modules if n in names and not covers(names - {n}, n))

    def find(self, start: Kept) -> Kept | None:
        kept = start
        while culprit := self._culprit_with(kept):
            moved_on = (
                wider
                for wider in self.options(culprit, kept)
                if self._culprit_with.cache_info().misses < _MOST_REPLAYS
                and ((left := self._culprit_with(wider)) is None or left.site != culprit.site)
            )
            if (wider := next(moved_on, None)) is None:
                return None
            kept = wider
        # A module that was added for one culprit may be redundant after those added later.
        for name in sorted(kept - start, key=lambda name: (-self.share([name]), name)):
            if self._culprit_with(kept - {name}) is None:
                kept -= {name}
        return kept

    def options(self, culprit: Culprit, kept: Kept) -> list[Kept]:
        """The culprit, the modules that feed it, and its parents: the cheapest first."""
        op = culprit.op and (culprit.op.forward or culprit.op)
        own = {culprit.module} if culprit.module else set()
        feeders = _feeding_modules(op, kept) if op else []
        additions = [own]
        # Autocast would cast fp32 inputs of a matmul straight back.
        if op and op.name not in (*PRODUCTS, "baddbmm", "_to_copy"):
            additions += [*({name} for name in feeders), set(feeders)]
        additions += [*(own | {name} for name in feeders), own | set(feeders)]
        parts = (culprit.module or "").split(".")
        parents = [".".join(parts[:length]) for length in range(len(parts) - 1, 0, -1)]
        additions += [{parent} for parent in parents]
        widened = dict.fromkeys(frozenset(self.in_model_order(kept | new)) for new in additions)
        # With every parameter in fp32 it would be fp32 under another name.
        useful = [option for option in widened if option != kept and self.share(option) < 1]
        return sorted(useful, key=self.share)


def _feeding_modules(op: Op, kept: Kept) -> list[str]:
    """The nearest other modules upstream that compute in half precision."""
    found: dict[str, None] = {}
    seen, frontier = {op}, [*op.inputs, *op.selectors]
    while frontier and len(seen) < _UPSTREAM_OPS:
        source = frontier.pop(0)
        if source in seen:
            continue
        seen.add(source)
        name = source.module
        is_parent = name is not None and op.module is not None and covers([name], op.module)
        if name and not is_parent and not covers(kept, name):
            if source.dtype.itemsize == 2:
                found[name] = None
        else:
            frontier += [*source.inputs, *source.selectors]
    return list(found)
