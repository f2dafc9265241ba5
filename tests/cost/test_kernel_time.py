import pytest

from autoprec.cost.calibration import FITTED
from autoprec.cost.kernel_time import Device, host_seconds
from autoprec.cost.op_counts import Kernel, Matmul, Size
from autoprec.hardware.catalogue import all_gpus, find_gpu


def seconds(kernel, gpu="a100"):
    return Device(find_gpu(gpu), FITTED).time(kernel).seconds


def product(rows, columns, depth, arithmetic="fp16", **fields):
    matmul = Matmul(rows, columns, depth)
    fields = {"kind": "matmul", "flops": Size(matmul.flops), "matmuls": (matmul,)} | fields
    return Kernel("mm", arithmetic=arithmetic, **fields)


def tflops(kernel, gpu="a100"):
    return kernel.flops.total / seconds(kernel, gpu) / 1e12


@pytest.mark.parametrize("gpu", all_gpus(), ids=lambda gpu: gpu.id)
def test_a_large_kernel_comes_near_the_published_peak_but_never_beats_it(gpu):
    for arithmetic in ("fp32", "tf32", "fp16", "bf16", "fp8"):
        if peak := getattr(gpu, f"{arithmetic}_tflops"):
            assert 0.25 < tflops(product(8192, 8192, 8192, arithmetic), gpu.id) / peak < 1
    assert 1 < seconds(Kernel("add", Size(gpu.memory_gb_s * 1e9)), gpu.id) < 1.5


def test_a_card_with_halved_tensor_cores_reaches_more_of_its_peak_and_a_capped_one_less():
    large = product(8192, 8192, 8192)
    cards = ("rtx3090", "rtxa6000", "a10")  # one chip
    halved, whole, capped = (tflops(large, gpu) / find_gpu(gpu).fp16_tflops for gpu in cards)
    assert halved > 0.95 > 0.9 > whole > 0.7 > capped


def test_tf32_is_fp32_on_a_card_without_it():
    fp32, tf32 = (product(4096, 4096, 4096, arithmetic) for arithmetic in ("fp32", "tf32"))
    assert seconds(tf32, "t4") == seconds(fp32, "t4")


def test_small_narrow_and_unaligned_matmuls_waste_tensor_cores():
    large = product(8192, 8192, 8192)
    poor = product(256, 256, 256), product(2**20, 4, 1024), large._replace(aligned=False)
    assert all(tflops(kernel) < tflops(large) / 2 for kernel in poor)


def test_fp8_is_less_than_twice_as_fast_as_bf16_and_slower_with_rowwise_scales():
    bf16, fp8 = (product(8192, 8192, 8192, arithmetic) for arithmetic in ("bf16", "fp8"))
    rates = [tflops(k, "h100") for k in (bf16, fp8._replace(kind="rowwise_matmul"), fp8)]
    assert rates[0] < rates[1] < rates[2] < 2 * rates[0]


def convolution(arithmetic, **fields):
    return product(2**18, 256, 2304, arithmetic, kind="convolution", traffic=Size(3e8), **fields)


def test_channels_last_helps_tensor_cores_and_hinders_other_convolutions():
    def gain(arithmetic):
        first, last = (convolution(arithmetic, channels_last=last) for last in (False, True))
        return seconds(first, "v100") / seconds(last, "v100")

    assert gain("fp32") < 1 < gain("fp16")


def test_winograd_helps_fp32_but_not_tensor_cores():
    def gain(arithmetic):
        plain, winograd = (convolution(arithmetic, winograd=flag) for flag in (False, True))
        return seconds(plain, "t4") / seconds(winograd, "t4")

    assert gain("fp16") == 1 < 1.5 < gain("fp32")


def test_a_depthwise_convolution_gains_nothing_from_tensor_cores():
    fp32 = Kernel("convolution", flops=Size(1e10), kind="depthwise")
    assert seconds(fp32._replace(arithmetic="fp16")) == seconds(fp32)


def test_halving_the_bytes_halves_only_a_streaming_kernel():
    def gain(kind):
        wide, half = (Kernel("op", Size(n * 1e9), kind=kind, values=Size(1e9)) for n in (8, 4))
        return seconds(wide) / seconds(half)

    assert 1 < gain("batch_norm") < gain("strided") < 1.9 < gain("pointwise") < 2


def test_the_host_spends_longest_on_convolutions():
    kinds = ("pointwise", "matmul", "convolution")
    pointwise, matmul, convolved = (host_seconds(Kernel("op", kind=k), FITTED) for k in kinds)
    assert pointwise < matmul < convolved
