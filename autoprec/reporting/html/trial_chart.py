"""The chart of speed against gap, with a mark for every trial."""

import math
from collections import defaultdict

from autoprec.core.wording import counted, percent
from autoprec.jobs.results import TrialSummary, TuneResult
from autoprec.recipes.modes import Mode
from autoprec.reporting.html.curve_charts import recipe_name
from autoprec.reporting.html.scales import around_tolerance, linear
from autoprec.reporting.html.svg import NARROW, WIDE, Chart, Plot

_GRID = 4  # marks nearer than this many pixels merge
_SHAPES = {"passed": "disc", "failed": "times", "inconclusive": "hollow"}


def trials_chart(result: TuneResult, *, wide: bool) -> Chart | None:
    if not result.trials:
        return None
    plot = _frame(result, WIDE if wide else NARROW)
    # A trial with no gap or no speed-up still gets a mark, in a margin of its own.
    no_gap, not_timed = 16, plot.left - 76
    if not all(_known(_gap(trial)) for trial in result.trials):
        plot.path(f"M{plot.left} {no_gap - 11}H{plot.right}v22H{plot.left}z", "zone")
        plot.text(plot.left - 7, no_gap + 4, "unknown", "end")
    if not all(_known(trial.speedup) for trial in result.trials):
        plot.path(f"M{not_timed - 11} 5h22V{plot.bottom}h-22z", "zone")
        plot.text(not_timed, plot.bottom + 16, "not timed", "middle")

    groups: dict[tuple[int, int, Mode, str], list[TrialSummary]] = defaultdict(list)
    for trial in result.trials:
        x = plot.across(trial.speedup or 0) if _known(trial.speedup) else not_timed
        y = plot.up(_gap(trial) or 0) if _known(_gap(trial)) else no_gap
        groups[round(x), _GRID * round(y / _GRID), trial.recipe.precision, trial.status].append(
            trial
        )
    for (x, y, mode, status), trials in groups.items():
        first = trials[0]
        more = f", and {counted(len(trials) - 1, 'more trial')}" if trials[1:] else ""
        tip = f"Trial {first.number} ({recipe_name(first.recipe, result)}): {first.reason}{more}"
        if status == "failed":
            plot.cross(x, y, mode, tip)
        else:
            plot.dot(x, y, 4.5, f"{_SHAPES[status]} {mode}", tip)

    modes = dict.fromkeys(trial.recipe.precision for trial in result.trials)
    statuses = [trial.status for trial in result.trials]
    legend = [(f"swatch {mode}", str(mode)) for mode in modes] + [
        (shape, f"{statuses.count(status)} {status}")
        for status, shape in _SHAPES.items()
        if status in statuses
    ]
    if result.evidence and _known(gap := result.evidence.gap) and _known(result.speedup):
        tip = f"Recommended: a gap of {percent(gap or 0)}"
        plot.dot(plot.across(result.speedup or 0), plot.up(gap or 0), 9, "ring", tip)
        legend.append(("ring", "recommended"))
    caption = (
        "Lower and further right is better. Each trial sits at its mode's speed-up. The gap is "
        "unknown where it broke off or could not be judged. A pass beyond the tolerance is "
        "within fp32's own scatter. Any pass still needs the soak."
    )
    return Chart("Speed against gap to fp32", caption, [plot], legend, wide)


def _frame(result: TuneResult, width: int) -> Plot:
    tolerance = result.options.tolerance
    gaps = [_gap(trial) for trial in result.trials]
    speedups = [trial.speedup for trial in result.trials]
    confirmed = result.evidence.gap if result.evidence else None
    shown = [speedup for speedup in (1.0, result.speedup, *speedups) if speedup is not None]
    plot = Plot(
        "Speed against gap to fp32",
        linear([speedup * room for speedup in shown for room in (0.95, 1.05)], unit="x"),
        around_tolerance([gap for gap in (confirmed, *gaps) if gap is not None], tolerance),
        width=width,
        left=62 if all(map(_known, speedups)) else 108,
        top=16 if all(map(_known, gaps)) else 36,
    )
    limit, fp32 = plot.up(tolerance), plot.across(1.0)
    plot.path(f"M{plot.left} {limit:.0f}H{plot.right}V{plot.bottom}H{plot.left}z", "zone good")
    plot.axes(f"speed-up over fp32, {result.speed_source}")
    plot.path(f"M{fp32:.0f} {plot.top}V{plot.bottom}", "axis")
    plot.text(fp32 + 4, plot.bottom - 5, "fp32")
    plot.path(f"M{plot.left} {limit:.0f}H{plot.right}", "limit")
    plot.text(plot.right - 3, limit - 5, f"tolerance {100 * tolerance:g}%", "end alarm")
    return plot


def _gap(trial: TrialSummary) -> float | None:
    is_reference = trial.recipe.precision is Mode.FP32 and trial.status == "passed"
    return 0.0 if is_reference and trial.gap is None else trial.gap


def _known(value: float | None) -> bool:
    return value is not None and math.isfinite(value)
