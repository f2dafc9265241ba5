"""The flags that commands share. Values stay text here; `core.options` validates them."""

import logging
from collections.abc import Callable
from typing import Any, TypeVar

import click

Command = TypeVar("Command", bound=Callable[..., Any])

_REPEATABLE = ("precision", "pin", "maximize", "minimize", "allow-network", "keep")
_FLAGS: dict[str, tuple[str | None, str]] = {
    "target": ("GPU", "Answer for this GPU (t4, a100...) on the CPU: emulated and estimated."),
    "device": ("D", "The real device to run on. Default: the best one present."),
    "precision": ("P", "A mode to consider, such as fp16-mixed. Repeatable for tune."),
    "objective": ("speed|memory", "What best means. Default: speed."),
    "compile": (None, "Try torch.compile too. Default: only where your code compiles."),
    "tolerance": ("T", "Allowed gap to fp32, as a share of what fp32 learns. Default: 1%."),
    "maximize": ("NAME", "Also hold this metric, which the script prints or logs. Repeatable."),
    "minimize": ("NAME", "The same, for one where lower is better."),
    "metric-tolerance": ("X", "Allowed drop in evaluate(), or share of a script's. Default: 0.01."),
    "pin": ("KNOB", "Never change this: lr, eps, clip, warmup, keep_fp32... Repeatable."),
    "steps": ("N", "Optimizer steps per trial. Default: 60."),
    "val-batches": ("N", "Batches per validation. Default: 16."),
    "trial-batch": ("N", "Samples of each batch that trials take. Default: all, unless slow."),
    "seed": ("N", "Default: 0."),
    "trials": ("N", "Explore this many Optuna trials, even if an early one passes."),
    "clip-norm": ("X", "The gradient clipping that your training already does."),
    "accumulate": ("N", "Batches per optimizer step in your training. Default: 1."),
    "checkpoint": ("FILE", "Start from this checkpoint."),
    "out": ("DIR", "Default: reports/<model>-<device>/."),
    "allow-network": ("HOST[:PORT]", "Let trials talk freely to this host. Repeatable."),
    "keep": ("PATH", "Keep what trials write under this path, such as a cache. Repeatable."),
    "budget": ("TIME", "Wall-clock limit, such as 10m."),
    "hang-timeout": ("TIME", "End a trial that makes no progress for this long. Default: 10m."),
    "workers": ("N", "Run trials side by side, one per GPU."),
    "cluster": ("ADDRESS", "Run trials on the Dask scheduler at this address."),
}
ALL = tuple(_FLAGS)
PERMITS = ("allow-network", "keep")
WHERE_TO_RUN = ("device", *PERMITS, "budget", "hang-timeout", "workers", "cluster")


def verbose(command: Command) -> Command:
    def start_logging(context: click.Context, option: click.Parameter, wanted: bool) -> None:
        if wanted:
            handler = logging.StreamHandler()
            handler.setFormatter(logging.Formatter("autoprec: %(message)s"))
            logger = logging.getLogger("autoprec")
            logger.addHandler(handler)
            logger.setLevel(logging.INFO)

    help_text = "Print the whole answer, and log each decision on stderr."
    return click.option(
        "--verbose", is_flag=True, expose_value=False, callback=start_logging, help=help_text
    )(command)


def flags(*names: str) -> Callable[[Command], Command]:
    """These flags, and --json."""

    def decorate(command: Command) -> Command:
        help_text = "Print one JSON object, and nothing else, on stdout."
        command = click.option("--json", "as_json", is_flag=True, help=help_text)(command)
        for name in reversed(names):
            metavar, help_text = _FLAGS[name]
            kind: dict[str, Any] = {"is_flag": True, "default": None}
            if metavar:
                kind = {"metavar": metavar, "multiple": name in _REPEATABLE}
            command = click.option(f"--{name}", help=help_text, **kind)(command)
        return command

    return decorate
