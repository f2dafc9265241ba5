"""The charts over steps: validation loss, training loss and the loss scale."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from autoprec.core.wording import counted
from autoprec.jobs.results import TuneResult
from autoprec.recipes.recipe import Recipe
from autoprec.reporting.html.scales import Scale, linear, logarithmic
from autoprec.reporting.html.svg import Chart, Plot, Point
from autoprec.verdict.runs import Run

_LOG_ABOVE = 100  # the ratio of the largest loss to the smallest


class _Line(NamedTuple):
    style: str
    label: str
    run: Run
    points: list[Point]


def recipe_name(recipe: Recipe, result: TuneResult) -> str:
    return recipe.label(result.options.own_settings, " + ")


def loss_charts(result: TuneResult) -> Iterator[Chart]:
    reference, candidate = result.curves.reference, result.curves.candidate
    controls = result.curves.controls
    both = {"reference": reference, "candidate": None if candidate == reference else candidate}
    runs = [(style, recipe_name(run.recipe, result), run) for style, run in both.items() if run]
    paired = "Both runs share initial weights and batches. " if len(runs) == 2 else ""
    stops = "".join(f" {name}: {run.fault.summary}." for _, name, run in runs if run.fault)

    lines = [_Line(style, name, run, list(run.validation)) for style, name, run in runs]
    if any(line.points for line in lines):
        caption = f"{paired}The weights are evaluated in fp32.{stops}"
        drawn = [
            *(_Line("control", "fp32 controls", run, list(run.validation)) for run in controls),
            *lines,
        ]
        if controls:
            caption += " A control is fp32 with its first step disturbed by rounding."
        title = "Training loss in fp32, averaged" if result.command else "Validation loss"
        yield _chart(title, caption, drawn, _loss_axis(drawn), dots=True)
    lines = [line._replace(points=list(enumerate(line.run.train_losses, 1))) for line in lines]
    if any(line.points for line in lines):
        caption = f"Each step's loss, as that run computed it.{stops}"
        yield _chart("Training loss", caption, lines, _loss_axis(lines))


def loss_scale_chart(result: TuneResult) -> Chart | None:
    curves = result.curves
    runs = [("soak", "soak", curves.soak), ("candidate", "paired run", curves.candidate)]
    lines = [
        _Line(style, f"{label}, {counted(run.skips, 'skip')}", run, _stairs(run))
        for style, label, run in runs
        if run and run.scales and (run.steps or run.skips)
    ]
    if not lines:
        return None
    scales = [scale for line in lines for _, scale in line.points]
    axis = logarithmic([scale * room for scale in scales for room in (0.5, 2)], base=2)
    caption = (
        f"Under {recipe_name(lines[0].run.recipe, result)}. A dynamic scale halves, skipping the "
        "update, when the gradients overflow. One that keeps falling is a fault."
    )
    return _chart("Loss scale", caption, lines, axis)


def _stairs(run: Run) -> list[Point]:
    ends = [step for step, _ in run.scales[1:]] + [max(run.steps, run.scales[-1][0])]
    return [
        (step, scale)
        for (start, scale), end in zip(run.scales, ends, strict=True)
        for step in (start, end)
    ]


def _loss_axis(lines: list[_Line]) -> Scale:
    losses = [loss for line in lines for _, loss in line.points if math.isfinite(loss)]
    spread = bool(losses) and min(losses) > 0 and max(losses) > _LOG_ABOVE * min(losses)
    return logarithmic(losses) if spread else linear(losses)


def _chart(title: str, caption: str, lines: list[_Line], y: Scale, *, dots: bool = False) -> Chart:
    faults = {
        line.run.fault.step: line.run.recipe.precision
        for line in lines
        if line.run.fault and line.run.fault.step
    }
    steps = [step for line in lines for step, _ in line.points]
    plot = Plot(title, linear([0, 1, *steps, *faults], whole=True), y)
    plot.axes("step")
    for line in lines:
        plot.curve(line.points, line.style, dots=dots and line.style != "control")
    for step, mode in faults.items():
        x = plot.across(step)
        plot.path(f"M{x:.0f} {plot.top}V{plot.bottom}", "limit")
        side = "end" if x > (plot.left + plot.right) / 2 else "start"
        plot.text(x, plot.top - 5, f"{mode} stopped at step {step}", f"{side} alarm")
    legend = dict.fromkeys((f"stroke {line.style}", line.label) for line in lines if line.points)
    return Chart(title, caption, [plot], list(legend))
