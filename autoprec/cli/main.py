"""The entry point: exit statuses, and errors as messages or as JSON."""

import io
import json
import signal
import sys
import traceback
from typing import NoReturn

import click

from autoprec.cli.commands import autoprec
from autoprec.core.errors import AutoprecError, OutOfTime


def main() -> NoReturn:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # a module's name must not crash a legacy console
            stream.reconfigure(errors="backslashreplace")
    try:
        sys.exit(autoprec.main(prog_name="autoprec", standalone_mode=False))
    except click.ClickException as error:
        error.show()
        _exit(2, "error", error.format_message(), quiet=True)
    except AutoprecError as error:
        _exit(2, "error", str(error))
    except OutOfTime as error:
        _exit(3, "inconclusive", str(error) or "the budget ran out")
    except (click.Abort, KeyboardInterrupt):
        _exit(130, "interrupted", "`tune` carries on from here if you run the same command again")
    except Exception as error:
        traceback.print_exc()
        _exit(4, "bug", f"{type(error).__name__} in autoprec itself; please report the traceback")


def _exit(code: int, status: str, message: str, *, quiet: bool = False) -> NoReturn:
    if not quiet:
        click.echo(f"autoprec: {status}: {message}", err=True)
    if "--json" in sys.argv:
        click.echo(json.dumps({"status": status, "error": message}))
    sys.exit(code)
