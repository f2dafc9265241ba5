"""Fit the estimate's constants, and find its misses with each source left out in turn.

    python benchmarks/fit_estimate.py CLONES [--cache FOLDER]

CLONES is a folder with the repositories that measured_kernels.py names. The results go into
autoprec/cost/calibration.py, gpus.csv and docs/benchmarks.md.
"""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from measured_kernels import measured_kernels
from published_speedups import Ratios, pooled, ratios_of, summary
from published_steps import Row, counts_of, published_rows
from scipy.optimize import least_squares

from autoprec.cost.calibration import Calibration
from autoprec.cost.kernel_time import Device
from autoprec.cost.prediction import estimate
from autoprec.hardware.catalogue import Gpu, all_gpus

# Round guesses. A constant stays near its own only where no measurement depends on it.
GUESS = Calibration(
    bandwidth_share=0.85,
    fp32_share=0.9,
    shared_lane_share=0.75,
    tensor_core_share=0.8,
    fp8_share=0.65,
    rowwise_fp8_share=0.65,
    unaligned_flops_per_cycle=700,
    matmul_edge=16,
    split_depth=500,
    convolution_edge=16,
    convolution_backward_share=0.85,
    winograd_gain=1.8,
    transpose_traffic=1.5,
    depthwise_cycles=0.1,
    depthwise_fp32_channels_last_cycles=0.5,
    attention_cycles=0.2,
    attention_fp32_cycles=1,
    strided_cycles=0.7,
    reduction_cycles=0.7,
    channels_first_batch_norm_cycles=1,
    kernel_us=3,
    rnn_kernel_us=10,
    op_us=15,
    layer_us=20,
    convolution_us=50,
    host_op_us=3,
)
SUSTAINED_GUESS = {"t4": 0.6, "l4": 0.5, "l40s": 0.75}
LOG_GUESS = np.log([*GUESS, *SUSTAINED_GUESS.values()])
# Beside a step time's 1. There are over ten times as many kernels as steps.
SPEEDUP_WEIGHT, KERNEL_WEIGHT, GUESS_WEIGHT = 1.5, 0.25, 0.1
# A larger miss counts in proportion to its size, not to its square.
OUTLIER = 0.15


class Measurements:
    """Each method takes the logarithms of the constants, and then of the sustained shares."""

    def __init__(self, clones: Path, cache: Path | None) -> None:
        self.rows, self.kernels = published_rows(), measured_kernels(clones)
        steps = dict.fromkeys(step for row in self.rows for step in row.steps)
        self._counts = {step: counts_of(step, cache) for step in steps}

    def step_ratios(self, logs: np.ndarray, rows: Sequence[Row]) -> Ratios:
        constants, gpus = _unpacked(logs)
        step_ms = {
            (gpu, step): estimate(self._counts[step], gpus[gpu], constants).step_ms
            for gpu, step in {(row.gpu, step) for row in rows for step in row.steps}
        }
        return ratios_of(rows, step_ms)

    def kernel_ratios(self, logs: np.ndarray) -> list[float]:
        constants, gpus = _unpacked(logs)
        devices = {name: Device(gpu, constants) for name, gpu in gpus.items()}
        return [1000 * devices[m.gpu].time(m.kernel).seconds / m.ms for m in self.kernels]

    def fit(self, rows: Sequence[Row], start: np.ndarray) -> np.ndarray:
        def residuals(logs: np.ndarray) -> np.ndarray:
            steps = self.step_ratios(logs, rows)
            return np.concatenate(
                [
                    _softened(steps.step_times),
                    SPEEDUP_WEIGHT * _softened(steps.speedups),
                    KERNEL_WEIGHT * _softened(self.kernel_ratios(logs)),
                    GUESS_WEIGHT * (logs - LOG_GUESS),
                ]
            )

        return least_squares(residuals, start, ftol=2e-3, x_scale=1.0).x


def _unpacked(logs: np.ndarray) -> tuple[Calibration, dict[str, Gpu]]:
    values, gpus = np.exp(logs).tolist(), {gpu.id: gpu for gpu in all_gpus()}
    for name, share in zip(SUSTAINED_GUESS, values[len(GUESS) :], strict=True):
        gpus[name] = gpus[name].replace(sustained_share=share)
    return Calibration(*values[: len(GUESS)]), gpus


def _softened(ratios: Sequence[float]) -> np.ndarray:
    """Residuals whose squares are the pseudo-Huber loss of the logarithms."""
    misses = np.log(ratios) / OUTLIER
    return OUTLIER * np.sign(misses) * np.sqrt(2 * (np.hypot(1, misses) - 1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clones", type=Path)
    parser.add_argument("--cache", type=Path, help="a folder to keep the counts in")
    arguments = parser.parse_args()
    measurements = Measurements(arguments.clones, arguments.cache)

    fitted = measurements.fit(measurements.rows, LOG_GUESS)
    for name, value in zip([*GUESS._fields, *SUSTAINED_GUESS], np.exp(fitted), strict=True):
        print(f"{name} = {value:.3g}")
    misses = np.abs(np.subtract(measurements.kernel_ratios(fitted), 1))
    median, high = np.quantile(misses, [0.5, 0.9])
    print(f"\n{len(misses)} kernels: median miss {median:.0%}, 90th {high:.0%}\n", flush=True)

    left_out = {}
    for source in dict.fromkeys(row.source for row in measurements.rows):
        own = [row for row in measurements.rows if row.source == source]
        others = [row for row in measurements.rows if row.source != source]
        print(f"fitting without {source}", file=sys.stderr)
        left_out[source] = measurements.step_ratios(measurements.fit(others, fitted), own)
    print(summary(left_out), end="\n\n")
    for name, ratios in zip(("SPEEDUP_MISS", "STEP_MISS"), pooled(left_out), strict=True):
        print(f"{name} = {np.exp(np.quantile(np.abs(np.log(ratios)), 0.9)):.2f}")


if __name__ == "__main__":
    main()
