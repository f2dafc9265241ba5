"""The inside of a worker process."""

import gc
import multiprocessing
import os
import pickle
import sys
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

import torch

from autoprec.core.errors import AutoprecError
from autoprec.core.runs import Fault
from autoprec.emulation.limits import unsupported_kernel
from autoprec.trials.bench import Bench
from autoprec.trials.task import Setup, Task
from autoprec.workload.user_code import is_out_of_memory, one_line


def serve(connection: Connection, setup: Setup) -> None:
    """Answer tasks until the other end closes."""
    os.dup2(2, 1)  # stdout belongs to the result
    sys.stdout = sys.stderr
    multiprocessing.set_start_method(None, force=True)  # DataLoader's usual way to start workers
    bench = Bench(setup, lambda passes: connection.send(("progress", passes)))
    gc.freeze()  # torch's own objects would make every collection take a tenth of a second
    with suppress(EOFError, BrokenPipeError, ConnectionResetError):
        while True:
            kind, content = _attempt(pickle.loads(connection.recv_bytes()), bench)
            gc.collect()
            if torch.cuda.is_initialized():
                # An error may have left the CUDA context unusable.
                kind = "last answer" if kind == "answer" and bench.had_error else kind
                with suppress(RuntimeError):
                    torch.cuda.empty_cache()
            connection.send((kind, content))


def _attempt(task: Task[Any], bench: Bench) -> tuple[str, Any]:
    try:
        return "answer", task.execute(bench)
    except Exception as error:
        cause = error.__cause__ or error
        if is_out_of_memory(cause):
            detail = f"ran out of memory ({one_line(cause)})"
            return "last answer", Fault(
                kind="out-of-memory", summary="out of memory", detail=detail
            )
        if isinstance(cause, SystemExit):
            return "last answer", Fault(kind="exit", summary="called sys.exit", detail=str(error))
        if not isinstance(error, AutoprecError):
            return "bug", traceback.format_exc()
        limit = unsupported_kernel(cause) if bench.setup.emulated else None
        return "error", "\n".join(filter(None, [str(error), limit]))
