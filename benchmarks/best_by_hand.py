"""Hold `tune`'s recipe against every set-up that an expert would try by hand on this CPU.

    python benchmarks/best_by_hand.py [MODEL.py ...] [--runs N] [--compile]

Each model is tuned as a script. Its recipe then takes turns with all combinations of bf16 autocast,
channels-last, a fused optimizer and, with --compile, torch.compile: one thread, process time.
"""

import argparse
import importlib
import sys
import tempfile
import time
from collections.abc import Callable
from itertools import compress, product
from pathlib import Path
from statistics import median
from typing import Any

import torch
from as_script import write_script
from tabulate import tabulate

import autoprec

Step = Callable[[], None]

MODELS = sorted((Path(__file__).parents[1] / "suites" / "speed").glob("*.py"))
WORDS = ("bf16", "channels-last", "fused", "compiled")
WARM_UP_ROUNDS, ROUNDS = 2, 15


def by_hand(job: Any, batch: Any, bf16: bool, last: bool, fused: bool, compiled: bool) -> Step:
    model = job.build_model().to(memory_format=torch.channels_last if last else None)
    own = job.build_optimizer(model)
    optimizer = type(own)(model.parameters(), lr=own.defaults["lr"], fused=fused or None)
    forward = torch.compile(model) if compiled else model

    def step() -> None:
        with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
            loss = job.compute_loss(forward, batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def by_recipe(job: Any, batch: Any, recipe: autoprec.Recipe) -> Step:
    model = job.build_model()
    precision = autoprec.apply(recipe, model, job.build_optimizer(model))

    def step() -> None:
        with precision.autocast():
            loss = job.compute_loss(model, precision.cast(batch))
        precision.backward(loss)
        precision.step()

    return step


def tuned(path: Path, compiled: bool) -> autoprec.Recipe:
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, write_script(path.read_text(), Path(out))]
        return autoprec.tune(
            command, device="cpu", compile=compiled, out=out, progress=False
        ).recipe


def seconds(step: Step) -> float:
    start = time.process_time()
    step()
    step()
    return time.process_time() - start


def rows(path: Path, runs: int, compiles: bool) -> list[list[str]]:
    answers = {
        compiled: [tuned(path, compiled) for _ in range(runs)] for compiled in {False, compiles}
    }
    sys.path.insert(0, str(path.parent))
    job = importlib.import_module(path.stem)
    batch = next(iter(job.train_data()))
    has_bf16 = autoprec.probe(device="cpu").precisions["bf16-mixed"] == "accelerated"
    has_convolutions = any(weight.ndim == 4 for weight in job.build_model().parameters())
    setups = list(
        product({False, has_bf16}, {False, has_convolutions}, (False, True), {False, compiles})
    )
    torch.compiler.reset()
    steps: dict[Any, Step] = {setup: by_hand(job, batch, *setup) for setup in setups}
    steps |= {recipes[0]: by_recipe(job, batch, recipes[0]) for recipes in answers.values()}
    rounds = [
        {key: seconds(step) for key, step in steps.items()} for _ in range(WARM_UP_ROUNDS + ROUNDS)
    ]
    plain = (False,) * len(WORDS)
    speed = {key: median(r[plain] / r[key] for r in rounds[WARM_UP_ROUNDS:]) for key in steps}
    table = []
    for compiled, (recipe, *others) in answers.items():
        best = max((setup for setup in setups if compiled or not setup[-1]), key=speed.__getitem__)
        table.append(
            [
                path.stem + (" --compile" if compiled else ""),
                f"{', '.join(compress(WORDS, best)) or 'fp32'}: {speed[best]:.2f}x",
                f"{recipe.label(autoprec.Recipe())}: {speed[recipe]:.2f}x",
                f"{speed[recipe] / speed[best]:.2f}",
                f"{1 + others.count(recipe)} of {runs}",
            ]
        )
    return table


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", type=Path, default=MODELS)
    parser.add_argument("--runs", type=int, default=1, help="tune this often, to see it repeat")
    parser.add_argument("--compile", action="store_true", help="also with torch.compile")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    torch._dynamo.config.recompile_limit = 64  # so that no set-up by hand falls back to eager
    headers = ["Model", "Best by hand", "autoprec", "Share", "Same recipe"]
    found = [
        row for model in arguments.models for row in rows(model, arguments.runs, arguments.compile)
    ]
    print(tabulate(found, headers, tablefmt="github", disable_numparse=True))
