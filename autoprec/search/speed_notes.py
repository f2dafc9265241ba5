"""What the speed switches and fp8 gained, in words."""

import math
from collections.abc import Iterator

from autoprec.core.wording import counted, times
from autoprec.recipes.modes import Mode
from autoprec.search.candidate import Candidate, Gain
from autoprec.search.search import Search
from autoprec.search.switches import LEAST_GAIN
from autoprec.verdict.runs import Compilation

_MOST_BREAKS = 3


def gain_of(search: Search, winner: Candidate, switch: str) -> str:
    gain = (winner.gains or {})[switch]
    how = "estimated" if search.executor.emulated else "measured"
    text = f"{times(gain.ratio)} the speed without it ({how})"
    if switch != "compile":
        return text
    if not gain.is_clear:
        text = f"your code compiles, so it was judged compiled, though that gives only {text}"
    confirmed = winner.confirmation.run.compilation if winner.confirmation else None
    if compilation := gain.compilation or confirmed:
        text += f". {_cost(search, gain, compilation)}. {_breaks(compilation)}"
    return text


def notes(search: Search) -> Iterator[str]:
    if winner := search.winner:
        gains = (winner.gains or {}).items()
        idle = [
            f"{winner.recipe.switched(name).describe(name)} ({times(gain.ratio)})"
            for name, gain in gains
            if not (gain.is_clear or getattr(winner.recipe, name))
        ]
        if idle:
            yield f"Left out, for no clear gain of {LEAST_GAIN - 1:.0%} or more: {', '.join(idle)}."
        compiles = search.executor.profile.compiles
        if compiles and not winner.recipe.compile:
            found = "is about as fast or faster" if winner.is_plain_fp32 else "passed only"
            yield (
                f"Warning: your code calls torch.compile, and this recipe {found} without it. "
                "No recipe turns that call off, so remove it."
            )
    yield from _fp8(search)


def _cost(search: Search, gain: Gain, compilation: Compilation) -> str:
    where = " on this CPU" if search.executor.emulated else ""
    cached = ", with torch's cache already filled" if compilation.from_cache else ""
    text = f"Compiling took {compilation.seconds:.0f} s{where}{cached}"
    if not gain.is_clear:
        return text
    steps = math.ceil(1000 * compilation.seconds / gain.saved_ms)
    return f"{text}, which pays after about {float(f'{steps:.2g}'):,.0f} steps"


def _breaks(compilation: Compilation) -> str:
    lines = compilation.graph_breaks
    if not lines:
        return "No graph breaks"
    first = "the first " if lines[_MOST_BREAKS:] else ""
    return f"{counted(len(lines), 'graph break')}, {first}at {', '.join(lines[:_MOST_BREAKS])}"


def _fp8(search: Search) -> Iterator[str]:
    layers, costs = search.ranking.fp8_layers, {c.mode: c.performance for c in search.candidates}
    fp8, bf16 = costs.get(Mode.FP8_MIXED), costs.get(Mode.BF16_MIXED)
    if not (layers and fp8):
        return
    name, compiles = search.executor.hardware.name, search.ranking.may_compile
    if bf16 and bf16.step_ms < fp8.step_ms:
        speed = times(bf16.step_ms / fp8.step_ms)
        yield f"fp8-mixed would be slower than bf16-mixed: {speed} its speed ({fp8.speed_source})."
    if not layers.gaining:
        hint = "" if compiles else " Without --compile, its casts cost more than they need to."
        yield f"By estimate, no linear layer is large enough to gain from fp8 on the {name}.{hint}"
    elif layers.skip:
        yield (
            f"By estimate, {layers.gaining:,} of {layers.count:,} linear layers gain from fp8. "
            "The rest are too small, and stay in bf16."
        )
