"""The cells of the tables, as text, for every format that shows them."""

import textwrap
from collections.abc import Sequence
from typing import NamedTuple

from autoprec.core.wording import percent, size, times
from autoprec.jobs.results import CandidateRow, Check, Performance

CHECK_HEADERS = ["check", "saved", "now", "limit", "result"]
_MOST_METRICS, _METRIC_WIDTH = 2, 13


class Column(NamedTuple):
    name: str
    """It may hold a line break, for a terminal."""
    source: str = ""
    """How its figures were come by, such as `estimated`."""
    from_trials: bool = False
    """Its figures come from training, and so are emulated under a target."""

    @property
    def header(self) -> str:
        return f"{self.name}\n{self.source}" if self.source else self.name


def candidate_table(
    candidates: Sequence[CandidateRow], *, brief: bool = False
) -> tuple[list[Column], list[list[str]]]:
    """Columns and rows. A cell may hold line breaks; a column with nothing in it is left out.

    A `brief` table has no list of changes, no range of an estimate and no reduced share.
    """
    costs = [row.performance for row in candidates if row.performance]
    estimated = "estimated" if any(cost.speed_source == "estimated" for cost in costs) else ""
    metrics = list(dict.fromkeys(name for row in candidates for name in row.metrics))[
        :_MOST_METRICS
    ]
    columns = [
        Column("recipe"),
        Column("step ms", estimated),
        Column("speed-up", estimated or "95% interval"),
        Column("memory", costs[0].memory_source if costs else ""),
        Column("reduced\nmatmul"),
        Column("grad\nerror", from_trials=True),
        Column("gap to\nfp32", from_trials=True),
        *(Column(textwrap.fill(name, _METRIC_WIDTH), from_trials=True) for name in metrics),
        Column("fp16\nheadroom", from_trials=True),
        Column("verdict"),
    ]
    rows = [
        [
            "\n".join([row.precision, *(f"+ {change}" for change in row.changes if not brief)]),
            *(_costs(row.performance, brief) if row.performance else [""] * 4),
            "" if row.gradient_error is None else percent(row.gradient_error),
            _gap(row),
            *(_metric(row, name) for name in metrics),
            times(row.headroom) if row.headroom else "",
            f"{row.status}: {row.reason}" if row.reason else row.status,
        ]
        for row in candidates
    ]
    used = [index for index in range(len(columns)) if any(row[index] for row in rows)]
    return [columns[index] for index in used], [[row[index] for index in used] for row in rows]


def _metric(row: CandidateRow, name: str) -> str:
    value = row.metrics.get(name)
    return "" if name not in row.metrics else "nan" if value is None else f"{value:.4g}"


def _gap(row: CandidateRow) -> str:
    if row.gap is None:
        return ""
    return percent(row.gap) + ("" if row.gap_scatter is None else f"\n+-{percent(row.gap_scatter)}")


def _costs(cost: Performance, brief: bool) -> list[str]:
    speedup = times(cost.speedup) if cost.speedup else ""
    if cost.speedup_interval:
        low, high = cost.speedup_interval
        speedup += f" +-{(high - low) / 2:.2f}"
    elif not brief and cost.speedup_range and cost.speedup_range[0] < cost.speedup_range[1]:
        speedup += "\n{:.2f}-{:.2f}".format(*cost.speedup_range)
    return [
        f"{cost.step_ms:.3g}" if cost.step_ms < 100 else f"{cost.step_ms:,.0f}",
        speedup,
        size(cost.memory_bytes) + ("" if cost.fits else "\ntoo large"),
        "" if brief else f"{cost.reduced_share:.0%}",
    ]


def check_row(check: Check) -> list[str]:
    """The cells under CHECK_HEADERS."""

    def figure(value: float | None) -> str:
        if value is None:
            return ""
        if check.unit in ("number", "ms"):
            number = f"{value:,.0f}" if 1000 <= abs(value) < 1e7 else f"{value:.3g}"
            return f"{number} ms" if check.unit == "ms" else number
        return {"share": percent, "times": times, "bytes": size}[check.unit](value)

    sign = "<=" if check.bound == "at most" else ">="
    unit = " (steps)" if check.name == "finite" else ""
    return [
        check.name + (" (estimated)" if check.estimated else unit),
        figure(check.saved),
        figure(check.now),
        "" if check.limit is None else f"{sign} {figure(check.limit)}",
        f"{check.status}: {check.reason}" if check.reason else check.status,
    ]
