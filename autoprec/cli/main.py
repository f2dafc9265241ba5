"""The entry point: exit statuses, and errors as messages or as JSON."""

import errno
import io
import json
import os
import signal
import sys
from contextlib import suppress
from itertools import takewhile
from typing import NoReturn

from autoprec.core.secrets import redacted
from autoprec.core.wording import inert

_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def main() -> NoReturn:
    for number in _SIGNALS:
        signal.signal(number, _interrupted)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # a module's name must not crash a legacy console
            stream.reconfigure(errors="backslashreplace")
    code = _run()
    for number in _SIGNALS:  # the answer is out, and unloading torch takes a while
        signal.signal(number, signal.SIG_IGN)
    sys.exit(code)


def _run() -> int:
    import traceback

    import click

    from autoprec.cli.commands import autoprec
    from autoprec.core.errors import AutoprecError, OutOfTime

    try:
        return int(autoprec.main(prog_name="autoprec", standalone_mode=False) or 0)
    except click.ClickException as error:
        error.show()
        if isinstance(error, click.NoSuchOption) and any(w.endswith(".py") for w in sys.argv[2:]):
            _write(2, "A script's own options go after `--`: autoprec tune -- python train.py ...")
        _report("error", error.format_message(), quiet=True)
        return 2
    except AutoprecError as error:
        _report("error", str(error))
        return 2
    except OutOfTime as error:
        _report("inconclusive", str(error) or "the budget ran out")
        return 3
    except Exception as error:
        if isinstance(error.__cause__, KeyboardInterrupt):
            _interrupted()
        if isinstance(error, OSError) and error.errno in _NO_ROOM:
            _report("error", f"cannot write the output: {error.strerror}")
            os._exit(2)  # a normal exit would fail to flush it again, and change the status
        traceback.print_exc()
        _report("bug", f"{type(error).__name__} in autoprec itself; please report the traceback")
        return 4


def _interrupted(*_: object) -> NoReturn:
    """Leave at once, as safely as after SIGKILL: files are whole, and workers die with us.

    A KeyboardInterrupt could be swallowed, or turned into a crash, by the library that it lands in.
    """
    for number in _SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    if os.isatty(2):
        _write(2, "")  # leave the progress bar's line
    resumes = "tune" in sys.argv[1:2]
    advice = "any recipe confirmed so far is saved; run the same command to carry on"
    _report("interrupted", advice if resumes else "nothing to report")
    os._exit(130)


def _report(status: str, message: str, *, quiet: bool = False) -> None:
    message = redacted(message)
    if not quiet:
        _write(2, inert(f"autoprec: {status}: {message}"))
    if "--json" in takewhile("--".__ne__, sys.argv):  # what follows is the script's
        _write(1, json.dumps({"status": status, "error": message}))


def _write(descriptor: int, line: str) -> None:
    """Past Python's buffers, which a signal may have caught in the middle of a write."""
    encoding = getattr(sys.stderr, "encoding", None) or "utf-8"
    with suppress(OSError):
        os.write(descriptor, f"{line}\n".encode(encoding, "backslashreplace"))
