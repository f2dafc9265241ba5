"""What emulation costs: a step in each mode on an emulated A100, against a plain fp32 step.

Run from the repository's root: python benchmarks/emulation_cost.py
"""

import warnings
from collections.abc import Callable

import torch
from common import MODELS, interleaved_ratio, loss
from tabulate import tabulate

import autoprec
from autoprec.emulation.numerics import cuda_numerics
from autoprec.recipes.modes import Mode
from autoprec.step.applied import MissingFormatWarning
from autoprec.torch_compat.tf32_switches import allow_tf32

GOAL = 1.2
MODES = [mode for mode in Mode if not mode.uses_fp8]  # torchao emulates that one
# Small enough that the model never fits its one batch, whose gradients would then be denormal.
LEARNING_RATE = 1e-5
# torch's default of 1e-8 is zero in fp16, and a step on NaNs is not the step to time.
EPS = 1e-4


def plain_step(name: str) -> Callable[[], None]:
    torch.manual_seed(0)
    model, batch = MODELS[name]()
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, eps=EPS)

    def step() -> None:
        loss(model, batch).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def emulated_step(name: str, mode: Mode) -> Callable[[], None]:
    torch.manual_seed(0)
    model, batch = MODELS[name]()
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, eps=EPS)
    scaling = {"loss_scale": {"init": 1024}} if mode.half == "fp16" else {}
    allow_tf32(matmul=False, convolution=True)  # torch's defaults, which the tf32 mode changes
    precision = autoprec.apply({"precision": mode.value, **scaling}, model, optimizer)

    def step() -> None:
        # Opened for each step, and so counted in it, to leave the plain step on torch's kernels.
        with cuda_numerics(half=mode.half is not None, tf32=True):
            with precision.autocast():
                value = loss(model, precision.cast(batch))
            precision.backward(value)
            if not (precision.step() and value.isfinite()):
                raise RuntimeError(f"{name} did not train in {mode}, so its time means nothing")

    return step


def main() -> None:
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", MissingFormatWarning)
    rows, misses = [], 0
    for name in MODELS:
        times, ratios = zip(
            *(interleaved_ratio(plain_step(name), emulated_step(name, mode)) for mode in MODES),
            strict=True,
        )
        misses += sum(ratio > GOAL for ratio in ratios)
        cells = [f"{ratio:.2f}x" + (" (over)" if ratio > GOAL else "") for ratio in ratios]
        rows.append([name, f"{min(times):.0f} ms", *cells])
    print(tabulate(rows, ["model", "plain fp32 step", *MODES], tablefmt="github"))
    print(f"\n{misses} of {len(MODELS) * len(MODES)} over the goal of {GOAL}x.")
    print(f"torch {torch.__version__}, {torch.backends.cpu.get_cpu_capability()}, one thread")


if __name__ == "__main__":
    main()
