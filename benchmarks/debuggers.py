"""What autoprec, transformers' DebugUnderflowOverflow and torch's detect_anomaly find on the suite.

    python benchmarks/debuggers.py

The other two watch the usual training loop, with CUDA's arithmetic emulated, for as many steps as
the referee trains.
"""

import contextlib
import io
import re
import runpy
import warnings
from itertools import cycle, islice
from pathlib import Path

import torch
import yaml
from tabulate import tabulate
from transformers.debug_utils import DebugUnderflowOverflow

import autoprec
from autoprec.emulation.numerics import cuda_numerics

CASES = Path(__file__).parents[1] / "suites" / "cases"


def watched(case, expected, watch):
    """Train and validate until the watcher, or anything else, raises."""
    job = runpy.run_path(str(case))
    torch.manual_seed(0)
    model = job["build_model"]()
    precision = autoprec.apply(expected["precision"], model, job["build_optimizer"](model))

    def loss(batch):
        with precision.autocast():
            return job["compute_loss"](model, precision.cast(batch))

    with cuda_numerics(half=True, tf32=False), watch(model):
        for batch in islice(cycle(job["train_data"]()), expected.get("steps", 60)):
            precision.backward(loss(batch))
            precision.step()
        model.eval()
        with torch.no_grad():
            for batch in job["val_data"]():
                loss(batch)


def with_hooks(case, expected):
    finished = []

    def watch(model):
        for name, module in model.named_modules():
            module.register_forward_hook(lambda *_, name=name: finished.append(name))
        DebugUnderflowOverflow(model)
        return contextlib.redirect_stdout(io.StringIO())

    try:
        watched(case, expected, watch)
    except ValueError:
        return f"inf/NaN at `{finished[-1] or 'the model'}`"
    except RuntimeError as error:
        return "(the model raises)" if "without overflow" in str(error) else "(the tool raises)"
    return "nothing"


def with_anomaly_mode(case, expected):
    try:
        watched(case, expected, lambda model: torch.autograd.detect_anomaly())
    except RuntimeError as error:
        node = re.search(r"Function '(\w+)'", str(error))
        return f"NaN in {node[1]}" if node else "(the model raises)"
    return "nothing"


def with_autoprec(case, expected):
    precision = expected["precision"]
    target = "a100" if precision.startswith("bf16") else "t4"
    result = autoprec.diagnose(case, target=target, precision=precision, progress=False)
    if not result.findings:
        return "nothing"
    first = result.findings[0]
    return f"{first.cause}, {first.phase}" + (f", `{first.module}`" if first.module else "")


def main():
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    rows = []
    for name, expected in yaml.safe_load((CASES / "expected.yaml").read_text()).items():
        found = [
            tool(CASES / name, expected) for tool in (with_autoprec, with_hooks, with_anomaly_mode)
        ]
        healthy = " (healthy)" if expected["outcome"] == "healthy" else ""
        rows.append([name.removesuffix(".py") + healthy, *found])
    print(
        tabulate(rows, ["case", "autoprec", "DebugUnderflowOverflow", "detect_anomaly"], "github")
    )


if __name__ == "__main__":
    main()
