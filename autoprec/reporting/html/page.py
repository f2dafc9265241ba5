"""Gathers a result's figures, charts and code, and fills in the page."""

import shlex
from functools import cache
from pathlib import PurePath
from typing import Any, NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined

from autoprec.core.version import __version__
from autoprec.core.wording import percent, size, times
from autoprec.jobs.baseline import FILE_NAME
from autoprec.jobs.results import TuneResult
from autoprec.reporting.cells import candidate_table
from autoprec.reporting.characters import visible
from autoprec.reporting.html.curve_charts import loss_charts, loss_scale_chart, recipe_name
from autoprec.reporting.html.range_chart import ranges_chart
from autoprec.reporting.html.trial_chart import trials_chart
from autoprec.reporting.snippets import FRAMEWORKS, snippet

# The page is committed, so its size must not follow the length of the search.
_MOST_TRIALS = 60
_MOST_FINDINGS = 12
_HEADLINES = {"none": "No recipe passes", "inconclusive": "Inconclusive"}
_FRAMEWORK_NAMES = {"torch": "PyTorch", "lightning": "Lightning", "accelerate": "Accelerate"}
_LOOP = """\
import autoprec

recipe = autoprec.load_recipe({path!r})
precision = autoprec.apply(recipe, model, optimizer{accumulate})  # and scheduler=, if you have one
for batch in data:
    with precision.autocast():
        loss = compute_loss(model, precision.cast(batch))
    precision.backward(loss)
    precision.step()
"""


class _Figure(NamedTuple):
    name: str
    value: str
    detail: str
    source: str


def report_html(result: TuneResult) -> str:
    curves = [chart for chart in (*loss_charts(result), loss_scale_chart(result)) if chart]
    # Charts go two to a row, and this one takes up the slack.
    charts = [trials_chart(result, wide=len(curves) % 2 == 0), *curves, ranges_chart(result)]
    model, recipe = PurePath(result.model), result.recipe
    template = _environment().get_template("report.html.jinja")
    page = template.render(
        result=result,
        model=model.name if model.is_absolute() and not result.command else result.model,
        headline=recipe_name(recipe, result) if recipe else _HEADLINES.get(result.status, ""),
        emulated=result.numerics == "emulated",
        figures=_figures(result),
        table=_table(result),
        charts=[chart for chart in charts if chart],
        findings=result.findings[:_MOST_FINDINGS],
        trials=[(t, recipe_name(t.recipe, result)) for t in result.trials[:_MOST_TRIALS]],
        code=_code(result),
        version=__version__,
    )
    return visible(page)


def _figures(result: TuneResult) -> list[_Figure]:
    if result.evidence is None:
        return []
    evidence, cost = result.evidence, result.evidence.performance
    numerics = "emulated" if result.numerics == "emulated" else "measured"
    figures = []
    if cost.speedup:
        detail = "of fp32's speed"
        if cost.speedup_interval:
            detail = "95% interval {:.2f} to {:.2f}".format(*cost.speedup_interval)
        figures.append(_Figure("Speed", times(cost.speedup), detail, cost.speed_source))
    detail = "at a step's peak" if cost.fits else "too large for the card"
    figures.append(_Figure("Memory", size(cost.memory_bytes), detail, cost.memory_source))
    if evidence.gradient_error is not None:
        detail = "against fp32 on the same step"
        if evidence.control_gradient_error is not None:
            detail += f"; {percent(evidence.control_gradient_error)} in its control"
        figures.append(_Figure("Grad error", percent(evidence.gradient_error), detail, numerics))
    if evidence.gap is not None:
        limit = f"of what fp32 learned; limit {100 * result.options.tolerance:g}%"
        if evidence.gap_scatter is not None:
            limit = f"of what fp32 learned; its own scatter is {percent(evidence.gap_scatter)}"
        figures.append(_Figure("Gap to fp32", percent(evidence.gap), limit, numerics))
    if evidence.headroom:
        room = times(evidence.headroom)
        figures.append(_Figure("Headroom", room, "below fp16's limit", numerics))
    return figures


def _table(result: TuneResult) -> dict[str, Any]:
    found, rows = candidate_table(result.candidates)
    emulated = "emulated" if result.numerics == "emulated" else ""
    columns = [
        (column.name.replace("\n", " "), emulated if column.from_trials else column.source)
        for column in found
    ]
    statuses = [candidate.status for candidate in result.candidates]
    return {"columns": columns, "rows": list(zip(statuses, rows, strict=True))}


def _code(result: TuneResult) -> dict[str, str]:
    if result.recipe is None:
        return {}
    path, batches = PurePath(result.baseline or FILE_NAME), result.options.accumulate
    spelt = path.name if path.is_absolute() else path.as_posix()
    if result.command:
        return {"With no edit to the script": shlex.join(["autoprec", "run", spelt])}
    loop = _LOOP.format(
        path=spelt,
        accumulate=f", accumulate={batches}" if batches > 1 else "",
    )
    return {"With autoprec.apply": loop} | {
        f"{_FRAMEWORK_NAMES.get(name, name)}, without autoprec": snippet(result.recipe, name)
        for name in FRAMEWORKS
    }


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters.update(percent=percent, times=times)
    return environment
