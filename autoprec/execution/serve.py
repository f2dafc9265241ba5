"""The inside of a worker process."""

import gc
import multiprocessing
import os
import pickle
import sys
import traceback
from contextlib import nullcontext, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

from autoprec.core.errors import AutoprecError
from autoprec.core.findings import Fault
from autoprec.emulation.limits import unsupported_kernel
from autoprec.execution.heap import reusing_freed_memory
from autoprec.execution.sources import ImportedSources
from autoprec.trials.context import WorkerContext
from autoprec.workload.user_code import is_out_of_memory, one_line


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
        context = WorkerContext(setup, lambda passes: connection.send(("progress", passes)))
        sources = ImportedSources(Path(setup.model_path) if setup.model_path else None)
        while True:
            request = connection.recv_bytes()
            with reusing_freed_memory() if setup.emulated else nullcontext():  # nothing is timed
                kind, content = _attempt(request, context, sources)
                gc.collect()  # the model is in reference cycles, and must go before the next
            if torch.cuda.is_initialized():
                # An error may have left the CUDA context unusable.
                kind = "last answer" if kind == "answer" and context.had_error else kind
                with suppress(RuntimeError):
                    torch.cuda.empty_cache()
            connection.send((kind, content))


def _attempt(request: bytes, context: WorkerContext, sources: ImportedSources) -> tuple[str, Any]:
    try:
        answer = pickle.loads(request).execute(context)
        return "answer", (pickle.dumps(answer), sources.digests())
    except (Exception, SystemExit) as error:
        cause = error.__cause__ or error
        if is_out_of_memory(error) or is_out_of_memory(cause):
            detail = f"ran out of memory ({one_line(cause)})"
            return "accident", Fault(kind="out-of-memory", summary="out of memory", detail=detail)
        if isinstance(cause, SystemExit):
            detail = f"called sys.exit({cause.code!r})" if cause is error else str(error)
            return "accident", Fault(
                kind="exit", summary="called sys.exit", detail=detail, called_exit=True
            )
        if not isinstance(error, AutoprecError):
            return "bug", traceback.format_exc()
        limit = unsupported_kernel(cause) if context.setup.emulated else None
        return "error", "\n".join(filter(None, [str(error), limit]))
