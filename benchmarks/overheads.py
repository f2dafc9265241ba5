"""What autoprec adds to a training step: as a trial, under the guard and under the tracer.

    python benchmarks/overheads.py

Each figure is a ratio to a plain step, interleaved in the same run, on one thread.
"""

import copy
import subprocess
import sys
import time
import warnings
from contextlib import nullcontext
from statistics import median

import cloudpickle
import torch
from common import MODELS, interleaved_ratio, loss
from tabulate import tabulate
from transformers.debug_utils import DebugUnderflowOverflow

import autoprec
from autoprec.emulation.numerics import cuda_numerics
from autoprec.frontends.model_file.file_context import ModelFileContext
from autoprec.frontends.model_file.loop import ModelFileLoop
from autoprec.tracing.tracer import Tracer
from autoprec.trials.plan import Plan
from autoprec.trials.recorder import RunRecorder
from autoprec.trials.setup import Setup

SCALE = {"init": 1024.0}


def adamw(model):
    return torch.optim.AdamW(model.parameters(), lr=1e-4)


def hand_written(model, batch, half, around=nullcontext):
    """The loop from PyTorch's mixed-precision recipe."""
    model = copy.deepcopy(model)
    optimizer = adamw(model)
    scaler = torch.amp.GradScaler("cpu", SCALE["init"], enabled=half)

    def step():
        with around(model):
            with torch.autocast("cpu", torch.float16, enabled=half):
                value = loss(model, batch)
            scaler.scale(value).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()

    step.model = model
    return step


def trial(model, batch, recipe):
    workload = autoprec.Workload(
        build_model=lambda: model,
        train_data=lambda: [batch],
        val_data=lambda: [batch],
        compute_loss=loss,
        build_optimizer=adamw,
    )
    context = ModelFileContext(Setup(pickled_workload=cloudpickle.dumps(workload), device="cpu"))
    plan = Plan(recipe=recipe, seed=0, steps=60)
    built = context.build(recipe, 0)
    return ModelFileLoop(built, RunRecorder(built.precision, plan)).take_step


def applied(model, batch, recipe, *, guard):
    model = copy.deepcopy(model)
    precision = autoprec.apply(recipe, model, adamw(model), guard=guard)

    def step():
        with precision.autocast():
            value = loss(model, precision.cast(batch))
        precision.backward(value)
        precision.step()

    return step


def guard_ratio(model, batch, recipe):
    """The guard measures headroom on one step in so many, so the two kinds are timed apart."""
    plain = applied(model, batch, recipe, guard=False)
    quiet, watching = (
        interleaved_ratio(plain, applied(model, batch, recipe, guard=guard), 24)[1]
        for guard in (autoprec.Guard(watch_every=10**9), autoprec.Guard(watch_every=1))
    )
    return quiet + (watching - quiet) / autoprec.Guard().watch_every


def measure(name, precision):
    model, batch = MODELS[name]()
    half = precision == "fp16-mixed"
    recipe = autoprec.Recipe(precision=precision, loss_scale=SCALE if half else None)
    with cuda_numerics(half=half, tf32=False):
        plain = hand_written(model, batch, half)
        milliseconds, as_trial = interleaved_ratio(plain, trial(model, batch, recipe), 24)
        hooked = hand_written(model, batch, half)
        DebugUnderflowOverflow(hooked.model)
        debuggers = [
            hand_written(model, batch, half, Tracer),
            hooked,
            hand_written(model, batch, half, lambda model: torch.autograd.detect_anomaly()),
        ]
        traced = [interleaved_ratio(plain, step)[1] for step in debuggers]
        return [name, precision, milliseconds, as_trial, guard_ratio(model, batch, recipe), *traced]


def seconds_for_help():
    def once():
        start = time.perf_counter()
        subprocess.run(
            [sys.executable, "-m", "autoprec", "--help"], capture_output=True, check=True
        )
        return time.perf_counter() - start

    return median(once() for _ in range(9))


def main():
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "Anomaly Detection")
    rows = [measure(name, precision) for name in MODELS for precision in ("fp32", "fp16-mixed")]
    headers = ["model", "mode", "plain ms", "trial", "guard", "tracer"]
    headers += ["DebugUnderflowOverflow", "detect_anomaly"]
    print(tabulate(rows, headers, "github", floatfmt=["", "", ".0f", *[".3f"] * 2, *[".2f"] * 3]))
    print(f"\n`autoprec --help`: {seconds_for_help():.2f} s")


if __name__ == "__main__":
    main()
