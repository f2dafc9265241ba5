"""The numbers that a script prints or logs during a trial, and the metrics among them."""

import logging
import math
import re
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from numbers import Real
from typing import Any

from torch import Tensor

from autoprec.core.secrets import redacted
from autoprec.frontends.script.frameworks import LIGHTNING_PACKAGES
from autoprec.jobs.options import Method
from autoprec.torch_compat import targets
from autoprec.torch_compat.patching import Arguments, Function, Patches
from autoprec.verdict.metrics import (
    Metric,
    Reading,
    is_higher_better,
    meant_by,
    readings_in,
    words_of,
)

_MOST_NAMES = 500
_LONGEST_LINE = 4000
# A library's function, and its arguments: a mapping, or a name and a value.
_LOGGERS = {
    targets.TENSORBOARD_SCALAR: ("tag", "scalar_value"),
    "tensorboardX.writer:SummaryWriter.add_scalar": ("tag", "scalar_value"),
    "mlflow.tracking.client:MlflowClient.log_metric": ("key", "value"),
    "mlflow:log_metrics": ("metrics",),
    "accelerate.accelerator:Accelerator.log": ("values",),
}


@dataclass
class _Series:
    first: float
    last: Reading
    step: int
    samples: int
    is_logged: bool
    """It came as a number, so the same name in the text is only a rounded copy."""


class Reported:
    def __init__(self, method: Method, steps: Callable[[], int]) -> None:
        self.samples = 0
        """In the latest evaluation."""
        self.in_half = False
        self._steps = steps
        self._asked = dict.fromkeys(method.maximize, True) | dict.fromkeys(method.minimize, False)
        self._unasked: dict[tuple[str, ...], bool] = {}
        """What a framework's evaluation has given, and whether higher is better."""
        self._series: dict[tuple[str, ...], _Series] = {}
        self._unfinished: dict[object, str] = {}
        self._is_logging = False

    def install(self, patches: Patches) -> None:
        patches.before("transformers.trainer:Trainer.log", self._from_trainer)
        for package in LIGHTNING_PACKAGES:
            owner = (
                f"{package}.trainer.connectors.logger_connector.logger_connector:_LoggerConnector"
            )
            patches.before(f"{owner}.log_eval_end_metrics", self._from_lightning)
            patches.before(f"{owner}.log_metrics", partial(self._from_logger, ["metrics"]))
        if not self._asked:
            return
        for stream in (sys.stdout, sys.stderr):
            patches.set_attribute(stream, "write", self._reading_stream(stream, stream.write))
        patches.wrap("logging:Logger.callHandlers", self._reading_records)
        for target, names in _LOGGERS.items():
            patches.before(target, partial(self._from_logger, names), optional=True)
        patches.wrap("wandb:init", self._following, optional=True)

    @property
    def names(self) -> list[str]:
        return [series.last.name for series in self._series.values()]

    @property
    def metrics(self) -> tuple[Metric, ...]:
        """Those that have been reported since training began."""
        meant = ((meant_by(name, self.names), higher) for name, higher in self._asked.items())
        asked = {words_of(names[0]): higher for names, higher in meant if len(names) == 1}
        directions = asked | {key: up for key, up in self._unasked.items() if key not in asked}
        found = ((self._series[key], up) for key, up in directions.items() if key in self._series)
        return tuple(self._metric(series, up) for series, up in found if series.step)

    def has_all(self, since: int, *, exactly: bool) -> bool:
        """Whether each name that was asked for has been reported after that step."""
        for name in self._asked:
            found = [words_of(one) for one in meant_by(name, self.names)]
            is_fresh = any(self._series[key].step > since for key in found)
            if not is_fresh or (exactly and found != [words_of(name)]):
                return False
        return True

    def flush(self) -> None:
        for stream in list(self._unfinished):
            self._read(self._unfinished.pop(stream))

    def _metric(self, series: _Series, higher_is_better: bool) -> Metric:
        name, value, resolution = series.last
        span = abs(value - series.first)
        return Metric(
            name=name,
            higher_is_better=higher_is_better,
            step=series.step,
            value=value,
            resolution=max(resolution, _one_sample(series, higher_is_better)),
            span=span if math.isfinite(span) else 0.0,
            in_half=self.in_half,
        )

    def _note(self, reading: Reading, *, is_logged: bool) -> None:
        key = words_of(reading.name)
        earlier = self._series.get(key)
        if earlier is None and len(self._series) >= _MOST_NAMES:
            return
        if is_logged or not (earlier and earlier.is_logged):
            first = earlier.first if earlier else reading.value
            self._series[key] = _Series(first, reading, self._steps(), self.samples, is_logged)

    def _read(self, line: str) -> None:
        for reading in readings_in(redacted(line[:_LONGEST_LINE])):
            self._note(reading, is_logged=False)

    def _log(self, values: Any) -> None:
        for name, value in values.items() if isinstance(values, Mapping) else ():
            if isinstance(value, Real) or (isinstance(value, Tensor) and value.numel() == 1):
                number = value.item() if isinstance(value, Tensor) else value
                self._note(Reading(str(name), float(number)), is_logged=True)

    def _reading_stream(self, stream: object, write: Function) -> Function:
        def reading(text: str, /) -> Any:
            if isinstance(text, str) and not self._is_logging:
                *lines, rest = re.split("[\r\n]", self._unfinished.pop(stream, "") + text)
                self._unfinished[stream] = rest[:_LONGEST_LINE]
                for line in lines:
                    self._read(line)
            return write(text)

        return reading

    def _reading_records(self, handle: Function) -> Function:
        """The message alone, wherever it goes: a handler would add its own words and numbers."""

        def reading(logger: logging.Logger, record: logging.LogRecord) -> None:
            with suppress(TypeError, ValueError):  # logging reports a bad format by itself
                for line in record.getMessage().splitlines():
                    self._read(line)
            self._is_logging = True
            try:
                handle(logger, record)
            finally:
                self._is_logging = False

        return reading

    def _from_logger(self, names: Any, arguments: Arguments) -> None:
        given = [arguments[name] for name in names]
        self._log({given[0]: given[1]} if given[1:] else given[0])

    def _following(self, init: Function) -> Function:
        """wandb makes `log` anew for each run."""

        def logging_(log: Function) -> Function:
            def logged(data: Any, *args: Any, **kwargs: Any) -> Any:
                self._log(data)
                return log(data, *args, **kwargs)

            return logged

        def following(*args: Any, **kwargs: Any) -> Any:
            run, wandb = init(*args, **kwargs), sys.modules["wandb"]
            run.log, vars(wandb)["log"] = logging_(run.log), logging_(wandb.log)
            return run

        return following

    def _from_trainer(self, arguments: Arguments) -> None:
        settings, logs = arguments["self"].args, arguments["logs"]
        self._log(logs)
        best = f"eval_{(settings.metric_for_best_model or '').removeprefix('eval_')}"
        evaluated = [name for name in logs if name.startswith("eval_")]
        self._take_unasked(evaluated, {best: settings.greater_is_better})

    def _from_lightning(self, arguments: Arguments) -> None:
        callbacks, logs = arguments["self"].trainer.callbacks, arguments["metrics"]
        self._log(logs)
        watchers = (one for one in callbacks if getattr(one, "monitor", None))
        modes = {one.monitor: one.mode == "max" for one in watchers if hasattr(one, "mode")}
        self._take_unasked(list(logs), modes)

    def _take_unasked(self, names: list[str], declared: Mapping[str, bool | None]) -> None:
        for name in names:
            if (higher := declared.get(name, is_higher_better(name))) is not None:
                self._unasked[words_of(name)] = higher


def _one_sample(series: _Series, higher_is_better: bool) -> float:
    """Its worth, for a share or a percentage of the samples. 0 for any other metric."""
    _, value, resolution = series.last
    if not (series.samples and 0 <= value <= 100):
        return 0.0
    worth = (1 if value <= 1 else 100) / series.samples
    is_a_count = abs(value - worth * round(value / worth)) <= max(resolution / 2, 1e-6 * value)
    return worth if is_a_count or (higher_is_better and value <= 1) else 0.0
