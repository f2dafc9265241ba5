"""`estimate`'s table for a terminal: cards down, precisions across."""

from collections.abc import Callable

from tabulate import tabulate

from autoprec.core.wording import counted, size, times
from autoprec.cost.prediction import BATCH_CAP
from autoprec.jobs.results import Estimate, EstimateResult, NoEstimate
from autoprec.recipes.modes import Mode
from autoprec.reporting.prose import bullets, paragraph, sections

_MARKS = {"unavailable": "n/a", "failed": "fails"}
_CARDS_TO_A_SCREEN = 4


def _figure(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:.3g}" if value < 100 else f"{float(f'{value:.3g}'):,.0f}"


def _range(estimate: Estimate) -> str:
    return "{:.1f}-{:.1f}x".format(*estimate.speedup_range) if estimate.speedup_range else ""


def _largest_batch(estimate: Estimate) -> str:
    largest = estimate.largest_batch or 0
    return f"{largest:,}{'+' * (largest >= BATCH_CAP)}"


_LINES: dict[str, Callable[[Estimate], str]] = {
    "step ms": lambda estimate: _figure(estimate.step_ms),
    "samples/s": lambda estimate: _figure(estimate.samples_per_s),
    "tokens/s": lambda estimate: _figure(estimate.tokens_per_s),
    "hours": lambda estimate: _figure(estimate.hours),
    "dollars": lambda estimate: _figure(estimate.dollars),
    "speed-up": lambda estimate: times(estimate.speedup or 1),
    "its range": _range,
    "memory": lambda estimate: size(estimate.memory_bytes),
    "fits": lambda estimate: "yes" if estimate.fits else "NO",
    "max batch": _largest_batch,
}


def estimate_text(result: EstimateResult) -> str:
    step = f"a batch of {result.batch_size:,}"
    if result.batches_per_step > 1:
        step = f"{result.batches_per_step} batches of {result.batch_size:,}"
    job = "Every figure is estimated."
    if result.parallelism:
        job = (
            f"{result.parallelism} spreads it over {result.gpus:,} GPUs. Every figure is estimated "
            "for one of them, with its communication; a cost is for all."
        )
    marks = [f"{_MARKS[one.status]}: {one.reason}" for one in result.missing]
    if any(one.precision is result.today for one in result.estimates):
        marks.append("*: the mode that the script has today")
    marks += [
        f"{mode} is left out: it has the figures of {twin}" for mode, twin in _twins(result).items()
    ]
    return sections(
        paragraph(
            f"{result.model}: {counted(result.parameters, 'parameter')}, {step} in each step, "
            f"{'compiled' if result.compiled else 'eager'}. {job}"
        ),
        _table(result),
        paragraph(_legend(result)),
        bullets("To make it fit", _changes(result)),
        bullets("Marks", dict.fromkeys(marks)),
        bullets("Notes", result.notes),
    )


def _twins(result: EstimateResult) -> dict[Mode, Mode]:
    """Modes that change nothing in this model beyond what an earlier one does."""
    figures: dict[Mode, list[object]] = {}
    for one in result.estimates:
        figures.setdefault(one.precision, []).append((one.target, one.step_ms, one.memory_bytes))
    twins = {mode: next(m for m in figures if figures[m] == own) for mode, own in figures.items()}
    return {mode: twin for mode, twin in twins.items() if mode not in (twin, result.today)}


def _changes(result: EstimateResult) -> list[str]:
    """For each card, in the script's own half precision, or else the fastest with fp32 weights."""
    cards: dict[str, list[str]] = {}
    for target in result.targets:
        found = [one for one in result.estimates if one.target == target]
        own = [one for one in found if one.precision is result.today and one.precision.half]
        mixed = [one for one in found if not one.precision.half_optimizer]
        best = min(own or mixed or found, key=lambda one: one.step_ms, default=None)
        if best and best.to_fit:
            cards.setdefault(f"in {best.precision}: {best.to_fit}.", []).append(target)
    return [f"{', '.join(targets)}, {change}" for change, targets in cards.items()]


def _table(result: EstimateResult) -> str:
    found: list[Estimate | NoEstimate] = [*result.estimates, *result.missing]
    cells = {(one.target, one.precision): one for one in found}
    modes = [mode for mode in Mode if (result.targets[0], mode) in cells]
    modes = [mode for mode in modes if mode not in _twins(result)]
    lines = {name: line for name, line in _LINES.items() if any(map(line, result.estimates))}

    def cell(one: Estimate | NoEstimate) -> str:
        if isinstance(one, NoEstimate):
            return _MARKS[one.status]
        return "\n".join(line(one) for line in lines.values())

    rows = []
    for index, target in enumerate(result.targets):
        if index % _CARDS_TO_A_SCREEN == 0:
            rows.append(
                ["estimated", *(m.replace("-", "-\n") + "*" * (m is result.today) for m in modes)]
            )
        rows += [[target], ["\n".join(lines), *(cell(cells[target, mode]) for mode in modes)]]
    aligned = ["left", *["right"] * len(modes)]
    text = tabulate(rows, tablefmt="plain", colalign=aligned, disable_numparse=True).splitlines()
    width = max(map(len, text))

    def ruled(line: str) -> str:
        if line in result.targets:
            return f"{line} ".ljust(width, "-")
        return f"\n{line}" if line.startswith("estimated") else line

    return "\n".join(ruled(line.rstrip()) for line in text).lstrip("\n")


def _legend(result: EstimateResult) -> str:
    first = result.estimates[0]
    low, high = (limit / first.step_ms for limit in first.step_ms_range or ())
    return (
        "The speed-up is over fp32 on the same card. Nine in ten published speed-ups lay within "
        f"such a range, and nine in ten step times within {low:.1f}-{high:.1f}x the estimate. "
        "The max batch takes memory to grow in proportion: `--batch-size N` tests another. "
        "Nothing here shows that a mode trains well: `autoprec tune --target GPU` tests that."
    )
