"""What to say of a metric that was asked for, and that fp32's trial did not give."""

import math
from collections.abc import Iterator

from autoprec.core.errors import AutoprecError, suggestion
from autoprec.jobs.options import Method
from autoprec.verdict.metrics import meant_by
from autoprec.verdict.runs import Run

_MOST_NAMES = 30


def require_metrics(method: Method, reference: Run) -> None:
    """A name is wrong only if the script has had its chance to report it."""
    seen = reference.names_reported
    for name in method.metric_names:
        meant = meant_by(name, seen)
        if len(meant) > 1:
            raise AutoprecError(f"the metric '{name}' could be {_quoted(meant)}; give one of those")
        if not meant and reference.saw_evaluation:
            raise AutoprecError(
                f"the script prints or logs no metric '{name}' within a trial"
                f"{suggestion(name, seen)}. {_names_seen(reference)}"
            )


def unread_metrics(method: Method, reference: Run) -> Iterator[str]:
    names = [metric.name for metric in reference.metrics]
    if missing := [name for name in method.metric_names if not meant_by(name, names)]:
        yield (
            f"Trials could not reach an evaluation within ten times --steps, so {_quoted(missing)} "
            f"was not compared: make the script evaluate sooner for `tune`. "
            + _names_seen(reference)
        )
    if broken := [metric.name for metric in reference.metrics if not math.isfinite(metric.value)]:
        yield f"In fp32 too, {_quoted(broken)} is not finite, so it was not compared."


def _names_seen(run: Run) -> str:
    seen = run.names_reported
    if not seen:
        return "No named number was seen."
    more = f", and {len(seen) - _MOST_NAMES:,} more" if len(seen) > _MOST_NAMES else ""
    return f"The names seen are {', '.join(map(repr, seen[:_MOST_NAMES]))}{more}."


def _quoted(names: list[str]) -> str:
    return " or ".join(map(repr, names))
