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


def _figure(value: float) -> str:
    return f"{value:.3g}" if value < 100 else f"{float(f'{value:.3g}'):,.0f}"


def _range(estimate: Estimate) -> str:
    return "{:.1f}-{:.1f}x".format(*estimate.speedup_range) if estimate.speedup_range else ""


def _largest_batch(estimate: Estimate) -> str:
    largest = estimate.largest_batch or 0
    return f"{largest:,}{'+' * (largest >= BATCH_CAP)}"


_LINES: dict[str, Callable[[Estimate], str]] = {
    "step ms": lambda estimate: _figure(estimate.step_ms),
    "samples/s": lambda estimate: _figure(estimate.samples_per_second),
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
    marks = (f"{_MARKS[one.status]}: {one.reason}" for one in result.missing)
    return sections(
        paragraph(
            f"{result.model}: {counted(result.parameters, 'parameter')}, {step} in each step, "
            f"{'compiled' if result.compiled else 'eager'}. Every figure is estimated."
        ),
        _table(result),
        paragraph(_legend(result)),
        bullets("Marks", dict.fromkeys(marks)),
        bullets("Notes", result.notes),
    )


def _table(result: EstimateResult) -> str:
    found: list[Estimate | NoEstimate] = [*result.estimates, *result.missing]
    cells = {(one.target, one.precision): one for one in found}
    modes = [mode for mode in Mode if (result.targets[0], mode) in cells]
    lines = {name: line for name, line in _LINES.items() if any(map(line, result.estimates))}

    def cell(one: Estimate | NoEstimate) -> str:
        if isinstance(one, NoEstimate):
            return _MARKS[one.status]
        return "\n".join(line(one) for line in lines.values())

    rows = []
    for index, target in enumerate(result.targets):
        if index % _CARDS_TO_A_SCREEN == 0:
            rows.append(["estimated", *(mode.replace("-", "-\n") for mode in modes)])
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
