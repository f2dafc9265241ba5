"""The estimate's constants, as benchmarks/fit_estimate.py fits them to published measurements.

docs/method.md says which measurements decide each one. A cycle is one clock tick of one
streaming multiprocessor (SM).
"""

from typing import NamedTuple


class Calibration(NamedTuple):
    bandwidth_share: float = 0.798
    """Of the published bandwidth, for a kernel that only streams."""
    fp32_share: float = 0.889
    """Of the fp32 peak, for a large matmul."""
    shared_lane_share: float = 0.762
    """A further factor from compute capability 8.6, whose fp32 peak is twice that per SM."""
    tensor_core_share: float = 0.819
    fp8_share: float = 0.626
    rowwise_fp8_share: float = 0.543
    unaligned_flops_per_cycle: float = 380
    """The most that Tensor Cores are fed when rows cannot be loaded 16 bytes at a time."""
    matmul_edge: float = 6.81
    """What part-filled tiles and the pipeline's start add to each of a matmul's three sizes."""
    split_depth: float = 585
    """A deeper product is split among the SMs that would otherwise be idle."""
    convolution_edge: float = 15.8
    convolution_backward_share: float = 0.741
    """Of the forward pass's rate."""
    winograd_gain: float = 1.9
    """For a 3x3 convolution without Tensor Cores. In theory it is 2.25 to 4."""
    transpose_traffic: float = 0.753
    """What changing to cuDNN's layout and back moves, over the convolution's own traffic."""
    depthwise_cycles: float = 0.0997
    """For each multiplication."""
    depthwise_fp32_channels_last_cycles: float = 0.891
    attention_cycles: float = 0.295
    """For each score, beside the matmuls."""
    attention_fp32_cycles: float = 4.29
    strided_cycles: float = 0.983
    """For each value, in a strided or pooling kernel."""
    reduction_cycles: float = 0.707
    """For each value, in a reduction or a norm."""
    channels_first_batch_norm_cycles: float = 2.91
    kernel_us: float = 2.73
    """The GPU's time to start and drain a kernel."""
    rnn_kernel_us: float = 18.6
    """The same for each of an RNN's small kernels, which must wait for the one before."""
    op_us: float = 12.6
    """The host's time for any op that launches one."""
    layer_us: float = 77.3
    """Its further time for a matmul, convolution, attention, RNN or batch norm in eager mode.

    This stands for the module's call, autograd's work on the weights and the library's dispatch.
    """
    convolution_us: float = 50.5
    """Its further time to set cuDNN up."""
    host_op_us: float = 0.901
    """Its time for a view, or for each tensor of a list."""


FITTED = Calibration()

# Nine in ten measurements lay within these factors of an estimate fitted to the other sources.
STEP_MISS = 1.5
SPEEDUP_MISS = 1.4
