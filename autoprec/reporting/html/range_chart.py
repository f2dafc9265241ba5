"""The chart of each module's range against fp16's limits."""

import math
from typing import NamedTuple

from autoprec.jobs.results import TuneResult
from autoprec.recipes.formats import FP16
from autoprec.reporting.html.scales import Scale, linear, logarithmic
from autoprec.reporting.html.svg import WIDE, Chart, Plot
from autoprec.verdict.runs import Run

_ROW = 17
_LONGEST_NAME = 48
_MOST_ROWS = 24
_MOST_COLUMNS = 300
_LIMITS = {
    FP16.smallest: "smallest fp16",
    FP16.smallest_normal: "smallest normal",
    FP16.largest: "fp16 limit 65,504",
}


class _Module(NamedTuple):
    name: str
    low: float
    high: float
    style: str


def ranges_chart(result: TuneResult) -> Chart | None:
    run = result.curves.soak
    if run is None or not run.ranges:
        return None
    modules = _modules(run)
    values = [value for module in modules for value in (module.low, module.high)]
    # A few values far below fp16's smallest must not squeeze the part that matters.
    ends = [FP16.smallest / 2, FP16.largest * 4, *(max(value, 1e-12) for value in values)]
    axis, named = logarithmic(ends, most_ticks=9), _worth_naming(modules)
    plots = [_rows(named, axis)]
    caption = (
        "Each module's non-zero outputs on the soak's last batch, from the 1st percentile to the "
        "largest. "
    )
    if run.recipe.precision.compute is FP16:
        caption += (
            "The top end also covers the fp16 values seen inside it earlier in the soak. "
            "An fp32 output may lie past the limit without overflowing."
        )
    else:
        caption += f"This run is in {run.recipe.precision}, so fp16's limits are for comparison."
    if len(named) < len(modules):
        plots.insert(0, _overview(modules, axis))
        caption += (
            f" Above, all {len(modules):,} modules; below, {len(named)} of them by name: the "
            "highest and the lowest, and the highest of any kept in fp32."
        )
    labels = {"candidate": str(run.recipe.precision), "kept": "kept in fp32"}
    styles = sorted({module.style for module in modules})
    legend = [(f"swatch {style}", labels[style]) for style in styles]
    return Chart("Module ranges against fp16's limits", caption, plots, legend, wide=True)


def _modules(run: Run) -> list[_Module]:
    inside = tuple(f"{name}." for name in run.recipe.keep_fp32)
    return [
        _Module(
            name,
            0.0 if math.isnan(low) else low,
            math.inf if math.isnan(high) else high,
            "kept" if f"{name}.".startswith(inside) else "candidate",
        )
        for name, (low, high) in run.ranges.items()
    ]


def _worth_naming(modules: list[_Module]) -> list[_Module]:
    """All of them in the order that they ran, or else a selection with the highest first."""
    if len(modules) <= _MOST_ROWS:
        return modules
    highest = sorted(modules, key=lambda module: -module.high)
    lowest = sorted(modules, key=lambda module: module.low)
    kept = [module for module in highest if module.style == "kept"]
    chosen = list(dict.fromkeys([*kept[:4], *lowest[:3], *highest]))[: _MOST_ROWS * 2 // 3]
    return sorted(chosen, key=lambda module: -module.high)


def _rows(modules: list[_Module], axis: Scale) -> Plot:
    names = [_shortened(module.name) for module in modules]
    left = max(90, 20 + 7 * max(map(len, names)))
    height = 22 + _ROW * len(modules) + 44
    plot = Plot(
        "Range of each module", axis, Scale(0, 1, []), WIDE, height, left, top=22, margin=66
    )
    plot.axes("magnitude")
    for value, label in _LIMITS.items():
        x = plot.across(value)
        plot.path(f"M{x:.0f} {plot.top - 4}V{plot.bottom}", _line_style(value))
        plot.text(x, plot.top - 9, label, "middle alarm" if value == FP16.largest else "middle")
    for row, (module, name) in enumerate(zip(modules, names, strict=True)):
        y, start, end = (
            plot.top + _ROW * row + 12,
            plot.across(module.low),
            plot.across(module.high),
        )
        plot.text(left - 10, y + 4, name, "end name", "" if name == module.name else module.name)
        tip = f"{module.low:.3g} to {_figure(module.high)}"
        plot.path(f"M{start:.0f} {y}H{end:.0f}", f"bar {module.style}", tip)
        plot.text(end + 9, y + 4, _figure(module.high), "halo")
    return plot


def _overview(modules: list[_Module], axis: Scale) -> Plot:
    """A column per module, or per few neighbours where there are more than can be told apart."""
    order = linear([0, len(modules) + 1], whole=True)
    plot = Plot("Range of all modules", order, axis, WIDE, 230, margin=110)
    plot.axes("modules, in the order that they ran")
    size = math.ceil(len(modules) / _MOST_COLUMNS)
    width = 0.72 * size * (plot.right - plot.left) / (len(modules) + 1)
    for style in ("candidate", "kept"):
        columns = []
        for start in range(0, len(modules), size):
            if group := [one for one in modules[start : start + size] if one.style == style]:
                top = plot.up(max(module.high for module in group))
                bottom = max(plot.up(min(module.low for module in group)), top + 2)
                x = plot.across(start + (size + 1) / 2)
                columns.append(f"M{x:.1f} {top:.0f}V{bottom:.0f}")
        if columns:
            plot.path("".join(columns), f"columns {style}", width=f"{min(width, 12):.1f}")
    for value, label in _LIMITS.items():
        y = plot.up(value)
        plot.path(f"M{plot.left} {y:.0f}H{plot.right}", _line_style(value))
        plot.text(plot.right + 6, y + 4, label, "alarm" if value == FP16.largest else "")
    return plot


def _line_style(limit: float) -> str:
    return "limit" if limit == FP16.largest else "limit faint"


def _shortened(name: str) -> str:
    """Both ends stay: the start has the layer's number and the end says what it is."""
    if len(name) <= _LONGEST_NAME:
        return name
    half = _LONGEST_NAME // 2
    return f"{name[: half - 1]}…{name[-half:]}"


def _figure(value: float) -> str:
    if not math.isfinite(value):
        return "not finite"
    return f"{value:,.0f}" if 100 <= value < 1e6 else f"{value:.3g}"
