"""The commands. Each imports what it needs when it runs, so that `--help` is instant."""

import json
import os
import shlex
import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import click

from autoprec.cli.flags import ALL, PERMITS, WHERE_TO_RUN, flags, verbose
from autoprec.core.errors import AutoprecError
from autoprec.core.secrets import hidden
from autoprec.core.version import __version__
from autoprec.core.wording import inert

_EXIT_STATUSES = {"none": 1, "failed": 1, "faulty": 1, "error": 2, "inconclusive": 3}
_FRAMEWORKS = ("torch", "lightning", "transformers", "accelerate", "fastai")
_PATH = click.Path(path_type=Path)
_SOURCE = click.argument("source", nargs=-1, required=True, metavar="(-- COMMAND | MODEL)")


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(__version__)
def autoprec() -> None:
    """Find the fastest precision that trains your PyTorch model as fp32 does, and guard it in CI.

    Exit status: 0 recommended, passed or healthy; 1 no recipe, a regression or a fault; 2 bad
    input; 3 inconclusive; 4 a bug in autoprec; 130 interrupted.
    """


@autoprec.command()
@_SOURCE
@flags(*ALL)
@verbose
def tune(source: tuple[str, ...], as_json: bool, **options: Any) -> int:
    """Find the fastest recipe that passes, and save its baseline.

    COMMAND starts your training script, as in `-- python train.py --lr 3e-4`. MODEL is a
    notebook, a model file (`autoprec init` writes one) or a suite.
    """
    from autoprec import api
    from autoprec.jobs.results import SuiteResult
    from autoprec.reporting.text import suite_text, tune_text

    result = api.tune(_source(source), **options)
    return _finish(result, suite_text if isinstance(result, SuiteResult) else tune_text, as_json)


@autoprec.command()
@click.argument("baselines", nargs=-1, type=_PATH)
@click.option("--strict", is_flag=True, help="Fail on whatever could not be checked.")
@click.option("--update", is_flag=True, help="Re-record the evidence of recipes that still pass.")
@click.option("--adopt", type=_PATH, metavar="FILE", help="Add a run's repairs, if they pass.")
@click.option("--junit", type=_PATH, metavar="FILE", help="Write the checks as JUnit XML.")
@click.option("--markdown", type=_PATH, metavar="FILE", help="Write a summary for a pull request.")
@flags(*WHERE_TO_RUN)
@verbose
def check(
    baselines: tuple[Path, ...],
    junit: Path | None,
    markdown: Path | None,
    as_json: bool,
    **options: Any,
) -> int:
    """Re-run saved baselines on today's code.

    Each of BASELINES is a baseline, its folder, a project or a suite. Default: this project.
    A command after `--` gives the secrets that a baseline leaves out.
    """
    from autoprec import api
    from autoprec.core.files import write_atomically
    from autoprec.reporting.text import check_text

    if "--" in sys.argv and (command := sys.argv[sys.argv.index("--") + 1 :])[1:]:
        baselines = baselines[: -len(command)]
        os.environ.update(hidden(command)[1])
    result = api.check(*baselines, **options)
    if junit:
        from autoprec.reporting.junit import junit_xml

        write_atomically(junit, junit_xml(result))
    if markdown:
        from autoprec.reporting.markdown import check_markdown

        write_atomically(markdown, check_markdown(result))
    return _finish(result, check_text, as_json)


@autoprec.command()
@click.argument("words", nargs=-1, required=True, metavar="[BASELINE] [-- COMMAND]")
@click.option("--target", metavar="GPU", help="With no baseline: choose the mode for this GPU.")
@click.option("--precision", metavar="P", help="With no baseline. Default: the fastest mixed mode.")
@click.option("--rewind", is_flag=True, help="Go back to a good state after a lasting loss spike.")
@click.option("--no-guard", is_flag=True, help="Do not watch, audit or repair the run.")
def run(
    words: tuple[str, ...], target: str | None, precision: str | None, rewind: bool, no_guard: bool
) -> NoReturn:
    """Train for real in mixed precision, audited against fp32 and repaired as it goes.

    With a BASELINE, it starts from that recipe, and COMMAND is by default the one that was tuned.
    The command's files, streams, signals and exit status are its own.
    """
    from autoprec.cli.run import run_tuned, run_untuned
    from autoprec.jobs import notebook

    options = {"guard": not no_guard, "rewind": rewind}
    is_a_command = "--" in sys.argv and len(sys.argv) - sys.argv.index("--") > len(words)
    if is_a_command or ((target or precision) and words[0].endswith(notebook.SUFFIX)):
        run_untuned(words, target, precision, **options)
    if target or precision or (shutil.which(words[0]) and not Path(words[0]).exists()):
        raise AutoprecError(
            "to run with no baseline, put `--` before the command, as in `autoprec run -- python "
            "train.py`; a baseline has its own GPU and precision"
        )
    run_tuned(Path(words[0]), words[1:], **options)


@autoprec.command()
@_SOURCE
@click.option(
    "--scan", is_flag=True, help="List the batches of the whole data set nearest to overflow."
)
@click.option("--replay", type=_PATH, metavar="FILE", help="Explain a step that the guard saved.")
@flags(*(name for name in ALL if name not in ("objective", "compile", "trials", "out")))
@verbose
def diagnose(source: tuple[str, ...], as_json: bool, **options: Any) -> int:
    """Say where and why a precision goes wrong, with a tested fix."""
    from autoprec import api
    from autoprec.reporting.text import diagnose_text

    return _finish(api.diagnose(_source(source), **options), diagnose_text, as_json)


@autoprec.command()
@_SOURCE
@click.option("--target", metavar="GPU", multiple=True, help="Repeatable. Default: every GPU.")
@click.option("--precision", metavar="P", multiple=True, help="Repeatable. Default: every mode.")
@click.option("--batch-size", metavar="N", help="Default: that of your data.")
@click.option(
    "--compile", is_flag=True, help="Under torch.compile. Default: only where your code compiles."
)
@click.option("--total-steps", metavar="N", help="Add the hours that this many steps take.")
@click.option("--price", metavar="DOLLARS", help="Of one GPU-hour. Add the cost of those steps.")
@flags(*PERMITS)
def estimate(source: tuple[str, ...], as_json: bool, **options: Any) -> int:
    """Estimate a step's speed and memory on GPUs that you do not have, with no training.

    COMMAND starts your training script, as in `-- python train.py`. MODEL is a model file.
    """
    from autoprec import api
    from autoprec.reporting.estimates import estimate_text

    return _finish(api.estimate(_source(source), **options), estimate_text, as_json)


@autoprec.command()
@flags("target", "device")
def probe(as_json: bool, **options: Any) -> int:
    """Say which precisions this machine, or a target, supports."""
    from autoprec import api
    from autoprec.reporting.text import probe_text

    hardware = api.probe(**options)
    return _print({"status": "ok", **hardware.to_dict()} if as_json else probe_text(hardware))


@autoprec.command()
@click.argument("baseline", type=_PATH, required=False)
@click.option(
    "--for",
    "framework",
    type=click.Choice(_FRAMEWORKS, case_sensitive=False),
    default="torch",
    help="The framework that the code is for.",
)
@flags()
def show(baseline: Path | None, framework: str, as_json: bool) -> int:
    """Print a baseline's table, and the code that applies its recipe.

    BASELINE may be left out if reports/ holds only one.
    """
    from autoprec.core.files import shown
    from autoprec.jobs.baseline import baseline_path, load_baseline, only_baseline
    from autoprec.reporting.snippets import snippet
    from autoprec.reporting.text import baseline_text

    baseline = baseline or only_baseline()
    saved = load_baseline(baseline)
    saved = saved.replace(script=saved.script and saved.script.hidden())
    today = next((row.precision for row in saved.candidates if row.today), None)
    from_script = saved.script is not None
    code = snippet(
        saved.recipe, framework, from_script=from_script, today=today, sharded=saved.sharded
    )
    if as_json:
        return _print({"status": "ok", **saved.to_dict(), "code": code})
    source = saved.source(baseline_path(baseline))
    table = baseline_text(saved, shown(source) if isinstance(source, Path) else None)
    if saved.script:
        table += f"\n\nTo train with no edit:\n\nautoprec run {shlex.quote(str(baseline))}"
    click.echo(f"{inert(table)}\n\nFor {framework}:\n\n{code.rstrip()}")
    return 0


@autoprec.command()
@click.argument("path", type=_PATH, default="model.py")
@flags()
def init(path: Path, as_json: bool) -> int:
    """Write a starter model file that runs as it is."""
    from importlib.resources import files

    from autoprec.core.files import write_atomically

    if path.exists():
        raise AutoprecError(f"{path} already exists; name another file")
    write_atomically(path, files("autoprec.cli").joinpath("starter.py.txt").read_text("utf-8"))
    advice = f"Wrote {path}. Put your model and data in it, then run: autoprec tune {path}"
    return _print({"status": "ok", "path": str(path)} if as_json else advice)


def _source(words: tuple[str, ...]) -> Path | list[str]:
    """One word is a file, unless it follows `--` and is not one of autoprec's own kinds."""
    is_file = words[0].lower().endswith((".py", ".yaml", ".yml")) or "--" not in sys.argv
    return Path(words[0]) if len(words) == 1 and is_file else list(words)


def _finish(result: Any, as_text: Callable[[Any], str], as_json: bool) -> int:
    _print(result.to_dict() if as_json else as_text(result))
    return _EXIT_STATUSES.get(result.status, 0)


def _print(output: str | dict[str, Any]) -> int:
    click.echo(
        inert(output) if isinstance(output, str) else json.dumps(output, indent=2, allow_nan=False)
    )
    return 0
