from contextlib import ExitStack
from functools import cache

import pytest
import torch
from torch import nn

import autoprec
from autoprec.cost.count_step import count_step
from autoprec.cost.op_counts import Kernel, OpCounts, Size
from autoprec.cost.prediction import BATCH_CAP, estimate, speedup_range
from autoprec.emulation.numerics import cuda_numerics
from autoprec.hardware.catalogue import all_gpus, find_gpu
from autoprec.recipes.modes import Mode

GIB = 2**30
T4 = find_gpu("t4")


@cache
def counted_mlp(mode, width, *, tf32):
    model = nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.Linear(width, width))
    optimizer = torch.optim.AdamW(model.parameters())
    precision = autoprec.apply(
        {"precision": "fp32" if mode == "tf32" else mode}, model, optimizer, guard=False
    )
    precision.load_state_dict(precision.state_dict())  # spares the first update its one-off check
    batch = torch.randn(4, width)

    def forward():
        with precision.autocast():
            return model(precision.cast(batch)).mean()

    def update():
        if precision.scaler:
            precision.read()
        precision.update()
        precision.clear()

    matmul = torch.backends.cuda.matmul
    with ExitStack() as undo, cuda_numerics(half=True, tf32=False):
        undo.callback(setattr, matmul, "allow_tf32", matmul.allow_tf32)
        matmul.allow_tf32 = mode == "tf32"
        step = model, [optimizer], [forward], precision.backward, update
        return count_step(*step, batch=batch, batch_size=4, tf32=tf32, like_cuda=True)


def mlp_on(gpu, mode, *, width, batch):
    counts = counted_mlp(mode, width, tf32=gpu.tf32_tflops is not None)
    return estimate(counts.at_batch_size(batch), gpu)


def census_of(*kernels, live=()):
    return OpCounts(batch_size=10, kernels=kernels, live_bytes=live)


@pytest.mark.parametrize(
    ("gpu", "mode", "lowest", "highest"),
    [
        ("t4", "fp16-mixed", 2, 8),
        ("t4", "bf16-mixed", 0.5, 0.9),
        ("a100", "bf16-mixed", 2, 16),
        ("a100", "tf32", 2, 8),
        ("rtx4090", "tf32", 1.1, 1.7),
        ("p100", "fp16-mixed", 0.9, 1.1),
        ("p100", "bf16-mixed", 0.5, 0.9),
    ],
)
def test_speed_up_of_a_compute_bound_model(gpu, mode, lowest, highest):
    fp32, other = (mlp_on(find_gpu(gpu), m, width=1024, batch=32768) for m in ("fp32", mode))
    assert fp32.bound == "compute"
    assert lowest <= fp32.step_ms / other.step_ms <= highest


@pytest.mark.parametrize("gpu", all_gpus(), ids=lambda gpu: gpu.id)
def test_no_mode_speeds_up_a_tiny_model(gpu):
    fp32 = mlp_on(gpu, "fp32", width=32, batch=32)
    for mode in (mode for mode in Mode if not mode.startswith("fp8")):
        other = mlp_on(gpu, mode, width=32, batch=32)
        assert other.bound == "launch"
        assert fp32.step_ms / other.step_ms < 1.05


def test_a_narrow_model_with_a_huge_batch_gains_from_moving_fewer_bytes():
    fp32, fp16 = (mlp_on(find_gpu("p100"), m, width=8, batch=2**23) for m in ("fp32", "fp16-true"))
    assert (fp32.bound, fp16.bound) == ("memory", "memory")
    assert 1.3 < fp32.step_ms / fp16.step_ms < 2


def test_waiting_for_a_result_stops_the_host_from_working_ahead():
    small, large = [Kernel("add")] * 1000, Kernel("mm", flops=Size(6e10))
    host, device = (estimate(census_of(*part), T4).step_ms for part in (small, [large]))
    overlapped = estimate(census_of(large, *small), T4)
    wait = Kernel("tolist", waits=True)
    waiting = estimate(census_of(large, wait, *small, wait), T4)
    assert overlapped.step_ms < 0.7 * (host + device)
    assert waiting.step_ms == pytest.approx(host + device, rel=0.01)
    assert waiting.device_ms == pytest.approx(overlapped.device_ms, rel=0.01)


def test_compiling_spares_the_host_but_costs_it_something_at_each_step():
    def gain(layers):
        eager = [Kernel("mm", kind="matmul")] * layers
        compiled = [kernel._replace(compiled=True) for kernel in eager]
        return estimate(census_of(*eager), T4).step_ms / estimate(census_of(*compiled), T4).step_ms

    assert gain(1) < 1 < 2 < gain(100)


def test_the_ranges_lie_around_the_estimates():
    found = mlp_on(T4, "fp32", width=32, batch=32)
    assert found.step_ms_range[0] < found.step_ms < found.step_ms_range[1]
    assert speedup_range(1.1)[0] < 1 < speedup_range(2)[0] < 2 < speedup_range(2)[1]


@pytest.mark.parametrize("live", [Size(GIB, 100), Size(GIB)])
def test_the_largest_batch_is_capped(live):
    found = estimate(census_of(live=(live,)), T4)
    assert found.largest_batch == BATCH_CAP


def test_the_largest_batch_fits_and_the_next_does_not():
    # The update is the peak at this batch size, but the activations set the limit.
    counts = census_of(live=(Size(8 * GIB, 0), Size(4 * GIB, GIB)))
    found = estimate(counts, T4)
    assert (found.fits, found.memory_bytes) == (True, 8 * GIB)
    assert 80 < found.largest_batch < 110
    assert found.largest_batch < BATCH_CAP
    assert estimate(counts.at_batch_size(found.largest_batch), T4).fits
    assert not estimate(counts.at_batch_size(found.largest_batch + 1), T4).fits


@pytest.mark.parametrize("live", [Size(16 * GIB, 1), Size(GIB, 200 * GIB)])
def test_a_model_of_which_not_one_sample_fits(live):
    found = estimate(census_of(live=(live,)), T4)
    assert (found.fits, found.largest_batch) == (False, 0)
