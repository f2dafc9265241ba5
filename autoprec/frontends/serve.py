"""The inside of a worker process."""

import gc
import multiprocessing
import os
import pickle
import re
import sys
import traceback
from collections.abc import Callable
from contextlib import nullcontext, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

from autoprec.core.errors import AutoprecError
from autoprec.core.records import Record
from autoprec.core.secrets import redacted
from autoprec.core.user_code import UserCodeError, is_device_error, is_out_of_memory, one_line
from autoprec.cost.placeholders import placeholders_in_use, without_weights
from autoprec.emulation.approximations import unsupported_kernel
from autoprec.frontends.model_file.file_context import EstimateContext, ModelFileContext
from autoprec.process import inputs
from autoprec.process.containment import Message
from autoprec.process.heap import reusing_freed_memory
from autoprec.process.script_runner import ScriptRunner
from autoprec.process.sources import ImportedSources
from autoprec.sandbox import cell_plan, entry, inside
from autoprec.trials.context import WorkerContext
from autoprec.trials.setup import Purpose
from autoprec.trials.task import NeedsValues, Task
from autoprec.verdict.findings import Fault

_MIXED_DTYPES = re.compile(r"(?s)(?=.*(Half|BFloat16))(?=.*\b[Ff]loat(32|Tensor)?\b)")
_FIXED_CAST = (
    "If this runs without autoprec: fp32 is the reference, so half weights were cast up, and a "
    "script's models return fp32. Write `x.to(other.dtype)` in place of a fixed cast to half."
)


def serve(connection: Connection) -> None:
    """Answer tasks until the other end closes."""
    os.dup2(2, 1)  # stdout belongs to the result
    sys.stdout = sys.stderr
    multiprocessing.set_start_method(None, force=True)  # DataLoader's usual way to start workers
    gc.freeze()  # torch's own objects would make every collection take a tenth of a second
    with suppress(EOFError, ConnectionError):
        connection.send(("ready", None))
        setup, environment, folder, sys.path[:] = connection.recv()
        os.environ.clear()  # the fork server's dates from when it started
        os.environ.update(environment)
        os.chdir(folder)
        if (setup.model_path or setup.pickled_workload) and (sandbox := cell_plan.current()):
            entry.enter(sandbox, [setup.model_path or ""])
            inside.install()
            inputs.watch()
        kind = EstimateContext if setup.only_estimates else ModelFileContext
        context = kind(setup, lambda passes: connection.send(("progress", passes)))
        perform = ScriptRunner(setup, context.report).run if setup.script else _Performer(context)
        while True:
            connection.send(perform(pickle.loads(connection.recv_bytes())))


class _Performer:
    """Runs a model file's tasks, in this very process."""

    def __init__(self, context: WorkerContext) -> None:
        self._context, path = context, context.setup.model_path
        self._sources = ImportedSources(Path(path) if path else None)
        if context.setup.purpose is Purpose.ESTIMATE:
            context.lifetime.enter_context(without_weights())

    def __call__(self, task: Task[Any]) -> Message:
        context, emulated = self._context, self._context.setup.emulated is not None
        with reusing_freed_memory() if emulated else nullcontext():  # nothing is timed
            kind, content = attempt(lambda: task.execute(context), self._sources, emulated=emulated)
            gc.collect()  # the model is in reference cycles, and must go before the next
        if torch.cuda.is_initialized():
            with suppress(RuntimeError):
                torch.cuda.empty_cache()
        return kind, content


def attempt(work: Callable[[], Record], sources: ImportedSources, *, emulated: bool) -> Message:
    """Its answer, or what went wrong. A "failure" is an exception in the user's own code."""
    try:
        return "answer", (pickle.dumps(work()), sources.digests(), ())
    except (Exception, SystemExit) as error:
        cause = error.__cause__ or error
        if is_out_of_memory(error) or is_out_of_memory(cause):
            detail = f"ran out of memory ({one_line(cause)})"
            return "accident", Fault(kind="out-of-memory", summary="out of memory", detail=detail)
        if is_device_error(cause):  # wherever it surfaced, since CUDA reports it late
            detail = f"hit {one_line(cause)}"
            return "accident", Fault(kind="device-error", summary="CUDA error", detail=detail)
        if isinstance(cause, SystemExit):
            detail = f"called sys.exit({cause.code!r})" if cause is error else str(error)
            return "accident", Fault(
                kind="exit", summary="called sys.exit", detail=detail, called_exit=True
            )
        if not isinstance(error, AutoprecError):
            return "bug", redacted(traceback.format_exc())
        if isinstance(error, NeedsValues):
            return "needs-values", str(error)
        limit = unsupported_kernel(cause) if emulated else None
        if _MIXED_DTYPES.search(str(cause)):
            limit = limit or _FIXED_CAST
        if (mode := placeholders_in_use()) and (line := mode.reads.of_a_placeholder):
            if mode.could_be_real:  # a fault of the user's own raises again on real values
                return "needs-values", f"{line} needs the values that the model computes"
            limit = f"{line} was given a placeholder, as the step is too large to run for real."
        kind = "failure" if isinstance(error, UserCodeError) else "error"
        return kind, "\n".join(filter(None, [str(error), limit]))
