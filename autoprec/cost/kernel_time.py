"""How long one kernel keeps a GPU busy, and how long the host takes to launch it."""

import math
from typing import Literal, NamedTuple

from autoprec.cost.calibration import Calibration
from autoprec.cost.op_counts import Kernel
from autoprec.hardware.catalogue import Gpu

Bound = Literal["compute", "memory", "launch"]

# fp64 runs at half the fp32 rate on these chips, and at most 1/32 of it elsewhere.
_FP64_CHIPS = ((6, 0), (7, 0), (8, 0), (9, 0), (10, 0))
# An SM has 64 fp32 lanes on these, and 128 on the others.
_NARROW_CHIPS = ((6, 0), (7, 0), (7, 5), (8, 0))
# An SM's Tensor Cores do 1,024 fp16 FLOPs a cycle or more. GeForce cards, the A10G and the L40 are
# held to half of that, which is little enough for a kernel to reach it.
_HALF_RATE_FLOPS_PER_CYCLE = 512
# Boost clocks lie between 1.1 and 2.6 GHz. It only serves to tell roughly how many SMs there are.
_TYPICAL_CLOCK = 1.7e9
_TILE = 128 * 128
# Of the fp32 rate, for bf16 before Ampere: users report 0.60 on a T4 and 0.73 on a V100S.
_EMULATED_BF16 = 0.65
# Fused fp32 attention keeps fp32's accuracy with three TF32 products for each of its own.
_TF32_PRODUCTS = 3
# The host's time for each further launch from C++. An assumption.
_LAUNCH_US = 4
_CONVOLUTIONS = ("convolution", "depthwise")
_LAYERS = ("matmul", "rowwise_matmul", *_CONVOLUTIONS, "attention", "rnn", "batch_norm")


class DeviceTime(NamedTuple):
    seconds: float
    bound: Bound


def host_seconds(kernel: Kernel, constants: Calibration) -> float:
    time = constants.op_us + (kernel.launches - 1) * _LAUNCH_US
    time += kernel.host_ops * constants.host_op_us
    if kernel.kind in _LAYERS and not kernel.compiled:
        time += constants.layer_us
    if kernel.kind in _CONVOLUTIONS:
        time += constants.convolution_us
    return time * 1e-6


class Device:
    """The rates that a card keeps up."""

    def __init__(self, gpu: Gpu, constants: Calibration) -> None:
        self._constants = constants
        lanes = 64 if gpu.capability in _NARROW_CHIPS else 128
        boost_cycles = 1e12 * gpu.fp32_tflops / (2 * lanes)
        self._multiprocessors = boost_cycles / _TYPICAL_CLOCK
        self._cycles = boost_cycles * gpu.sustained_share
        self._bandwidth = 1e9 * gpu.memory_gb_s * constants.bandwidth_share

        fp32 = 2 * lanes * self._cycles * constants.fp32_share
        fp32 *= constants.shared_lane_share if gpu.capability >= (8, 6) else 1
        # Without Tensor Cores, PyTorch multiplies half-precision matrices in fp32 arithmetic.
        self._plain = dict.fromkeys(("fp32", "tf32", "fp16", "fp8"), fp32)
        self._plain["bf16"] = fp32 if gpu.bf16_tflops else fp32 * _EMULATED_BF16
        self._plain["fp64"] = fp32 / (2 if gpu.capability in _FP64_CHIPS else 32)

        is_half_rate = (
            1e12 * (gpu.fp16_tflops or 0) / boost_cycles < 1.5 * _HALF_RATE_FLOPS_PER_CYCLE
        )
        peaks = {
            "tf32": (gpu.tf32_tflops, constants.tensor_core_share),
            "fp16": (gpu.fp16_tflops, constants.tensor_core_share),
            "bf16": (gpu.bf16_tflops, constants.tensor_core_share),
            "fp8": (gpu.fp8_tflops, constants.fp8_share),
        }
        self._tensor_cores = {
            arithmetic: 1e12 * peak * gpu.sustained_share * (1 if is_half_rate else share)
            for arithmetic, (peak, share) in peaks.items()
            if peak
        }

    def time(self, kernel: Kernel) -> DeviceTime:
        memory = kernel.traffic.total / self._bandwidth
        each = self._constants.rnn_kernel_us if kernel.kind == "rnn" else self._constants.kernel_us
        start = kernel.launches * each * 1e-6
        if kernel.kind == "depthwise":
            compute = kernel.flops.total / 2 * self._depthwise_cycles(kernel) / self._cycles
            work = _overlapped(compute, memory)
        elif kernel.flops.total:
            work = self._product(kernel, memory)
        else:
            # Working out addresses is part of moving the data, whichever of the two takes longer.
            addressing = kernel.values.total * self._cycles_per_value(kernel) / self._cycles
            work = DeviceTime(math.hypot(addressing, memory), "memory")
        return DeviceTime(start + work.seconds, work.bound if work.seconds > start else "launch")

    def _product(self, kernel: Kernel, memory: float) -> DeviceTime:
        """With or without Tensor Cores, as the libraries would choose."""
        constants, flops = self._constants, self._occupied_flops(kernel)
        # cuDNN's Tensor Core kernels want the channels last, and its others want them first.
        transposes = memory * constants.transpose_traffic if kernel.kind == "convolution" else 0
        plain = self._plain[kernel.arithmetic] * (constants.winograd_gain if kernel.winograd else 1)
        best = _overlapped(flops / plain, memory, transposes * kernel.channels_last)
        if rate := self._tensor_core_rate(kernel):
            extra = transposes * (not kernel.channels_last)
            best = min(best, _overlapped(flops / rate, memory, extra))
        if kernel.kind != "attention":
            return best
        is_half = kernel.arithmetic in ("fp16", "bf16")
        cycles = constants.attention_cycles if is_half else constants.attention_fp32_cycles
        return best._replace(seconds=best.seconds + kernel.values.total * cycles / self._cycles)

    def _occupied_flops(self, kernel: Kernel) -> float:
        """The useful FLOPs, and those that the card could have done while it was held up."""
        constants, is_convolution = self._constants, kernel.kind == "convolution"
        edge = constants.convolution_edge if is_convolution else constants.matmul_edge
        flops = 0.0 if kernel.matmuls else kernel.flops.total
        for rows, columns, depth, copies, _ in kernel.matmuls:
            flops += 2 * copies * (rows + edge) * (columns + edge) * (depth + edge)
            # On average, half of the SMs have no tile in the last wave.
            flops += self._multiprocessors * _TILE * min(depth, constants.split_depth)
        is_backward = is_convolution and kernel.op.endswith("_backward")
        return flops / constants.convolution_backward_share if is_backward else flops

    def _tensor_core_rate(self, kernel: Kernel) -> float:
        """Zero where they cannot be used."""
        constants = self._constants
        if kernel.kind == "attention" and kernel.arithmetic == "fp32":
            return self._tensor_cores.get("tf32", 0) / _TF32_PRODUCTS
        rate = self._tensor_cores.get(kernel.arithmetic, 0)
        if kernel.kind == "rowwise_matmul":
            rate *= constants.rowwise_fp8_share / constants.fp8_share
        if kernel.aligned:
            return rate
        return min(rate, constants.unaligned_flops_per_cycle * self._cycles)

    def _depthwise_cycles(self, kernel: Kernel) -> float:
        if kernel.channels_last and kernel.arithmetic not in ("fp16", "bf16"):
            return self._constants.depthwise_fp32_channels_last_cycles
        return self._constants.depthwise_cycles

    def _cycles_per_value(self, kernel: Kernel) -> float:
        """These do not shrink with the format, so such kernels gain less than twofold from it."""
        if kernel.kind == "batch_norm" and not kernel.channels_last:
            return self._constants.channels_first_batch_norm_cycles
        if kernel.kind in ("reduction", "norm", "batch_norm"):
            return self._constants.reduction_cycles
        return self._constants.strided_cycles if kernel.kind in ("strided", "pooling") else 0


def _overlapped(compute: float, memory: float, transposes: float = 0) -> DeviceTime:
    """A roofline with a round corner, since the two never overlap perfectly."""
    bound: Bound = "compute" if compute > memory + transposes else "memory"
    return DeviceTime(math.hypot(compute, memory) + transposes, bound)
